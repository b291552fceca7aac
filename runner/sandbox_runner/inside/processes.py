"""Read processes from /proc. Any of them may exit at any moment, and each chooses its own name."""

import collections
import os
from contextlib import suppress

Task = collections.namedtuple("Task", "pid name state parent session threads started")


def read(pid: int, entry: str, size: int = 1 << 16) -> bytes:
    """An entry of /proc/PID, or nothing if the process is gone."""
    try:
        with open(f"/proc/{pid}/{entry}", "rb") as file:
            return file.read(size)
    except OSError:
        return b""


def read_task(pid: int) -> Task | None:
    head, _, tail = read(pid, "stat").rpartition(b") ")
    if not tail:
        return None
    name, field = head.partition(b"(")[2].decode(errors="replace"), tail.split()
    return Task(pid, name, field[0].decode(), *(int(field[index]) for index in (1, 3, 17, 19)))


def command_line(pid: int) -> list[str]:
    return read(pid, "cmdline", 4096).decode(errors="replace").rstrip("\0").split("\0")


def all_tasks() -> list[Task]:
    pids = (int(name) for name in os.listdir("/proc") if name.isdigit())
    return [task for task in map(read_task, pids) if task]


def live_tasks() -> list[Task]:
    # A leader that has exited shows as a zombie while its other threads run on.
    return [task for task in all_tasks() if task.state != "Z" or task.threads > 1]


def kill(tasks: list[Task], number: int = 9) -> None:
    for task in tasks:
        with suppress(ProcessLookupError):
            os.kill(task.pid, number)


def with_descendants(roots: list[Task], tasks: list[Task]) -> list[Task]:
    """`roots` and all of `tasks` below them, parents first."""
    children = collections.defaultdict(list)
    for task in tasks:
        children[task.parent].append(task)
    found = {task.pid: task for task in roots}
    queue = list(roots)
    for task in queue:
        new = [child for child in children[task.pid] if child.pid not in found]
        found.update((child.pid, child) for child in new)
        queue += new
    return queue
