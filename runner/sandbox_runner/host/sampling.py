"""What stands in for a cgroup: a thread that samples the tree, and signals that stop it."""

import contextlib
import os
import signal
import threading
import time

from sandbox_policy.sealed import Limits
from sandbox_runner import linux
from sandbox_runner.inside.processes import Task, read, read_task
from sandbox_runner.plan.limits import SAMPLE_SECONDS


def descendants(root: int) -> list[Task]:
    """`root` and every process below it, parents first."""
    pids, tasks = [root], []
    for pid in pids:
        if task := read_task(pid):
            tasks.append(task)
            with contextlib.suppress(OSError):
                for thread in os.listdir(f"/proc/{pid}/task"):
                    pids += map(int, read(pid, f"task/{thread}/children", -1).split())
    return tasks


def stop_tree(root: int) -> bool:
    """Send SIGSTOP. Return whether every process in it was stopped already."""
    tasks = descendants(root)
    for task in tasks:
        _signal(task, signal.SIGSTOP)
    # A parent that waits in vfork for a stopped child shows as D, and runs no more than it does.
    # One that waits for its tracer shows as t, and that tracer is among these.
    return all(task.state in "TtZD" for task in tasks)


def continue_tree(root: int) -> None:
    for task in reversed(descendants(root)):  # Children first, so that no parent sees one stopped.
        _signal(task, signal.SIGCONT)


class Sampler:
    """Notes when the tree is at its pids cap, and kills its largest process past the memory cap."""

    def __init__(self, root: int, limits: Limits, caps: set[str]) -> None:
        # Not a subclass: Thread's private names change between Pythons, and 3.13 has `_handle`.
        self._thread = threading.Thread(target=self._run, name="sandbox-limits", daemon=True)
        self.hit: dict[str, int] = {}
        self._root, self._limits, self._caps = root, limits, caps
        self.failure = ""
        self._handle = linux.pidfd_open(root)  # Now: later there may be no descriptor to spare.
        self._done = threading.Event()
        self._thread.start()

    def _run(self) -> None:
        pause = SAMPLE_SECONDS
        try:
            while not self._done.wait(pause):
                began = time.thread_time()
                if read(self._root, f"task/{self._root}/children", 1):  # Idle, it costs little.
                    self.sample()
                # A fifth of a core at most.
                pause = max(SAMPLE_SECONDS, 4 * (time.thread_time() - began))
        except Exception as error:  # Nothing may run uncapped.
            self.failure = f"the sandbox was ended, as its memory could not be sampled: {error!r}"
            with contextlib.suppress(ProcessLookupError):
                linux.pidfd_send_signal(self._handle, signal.SIGKILL)

    def stop(self) -> None:
        self._done.set()
        self._thread.join()
        os.close(self._handle)

    def sample(self) -> None:
        tasks = descendants(self._root)
        # The rlimit also counts init's keeper, and the command that was refused may have exited.
        if "pids" in self._caps and sum(task.threads for task in tasks) >= self._limits.pids - 2:
            self.hit["pids"] = 1
        if "memory" not in self._caps or len(tasks) < 2:
            return
        memfds = {task: _memfds(task.pid) for task in tasks[1:]}
        unmapped = sum({k: v for own in memfds.values() for k, v in own.items()}.values())
        # The cheap figure counts a page once for each process that shares it, so it only screens.
        for entry, fields in (
            ("status", (b"RssAnon:", b"RssShmem:", b"VmSwap:")),
            ("smaps_rollup", (b"Pss_Anon:", b"Pss_Shmem:", b"SwapPss:")),
        ):
            sizes = {task: _bytes(task.pid, entry, fields) for task in memfds}
            if sum(sizes.values()) + unmapped <= self._limits.memory:
                return
        self.hit["memory"] = self.hit.get("memory", 0) + 1
        _signal(max(sizes, key=lambda t: sizes[t] + sum(memfds[t].values())), signal.SIGKILL)


def _bytes(pid: int, entry: str, fields: tuple[bytes, ...]) -> int:
    # Through a live thread: the entries of a leader that has exited are empty.
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            # Only at \n: a process can put \r in its name, and a made-up field after that.
            lines = read(pid, f"task/{thread}/{entry}").split(b"\n")
            if sizes := [int(line.split()[1]) for line in lines if line.startswith(fields)]:
                return sum(sizes) << 10
    # A process can make its smaps unreadable, and then it is charged in full.
    return 0 if entry == "status" else _bytes(pid, "status", (b"VmRSS:", b"VmSwap:"))


def _memfds(pid: int) -> dict[int, int]:
    """The bytes in each memfd that a process has open, by inode. No mount's size caps these."""
    found = {}
    with contextlib.suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                if os.readlink(link := f"/proc/{pid}/fd/{fd}").startswith("/memfd:"):
                    status = os.stat(link)
                    found[status.st_ino] = status.st_blocks * 512
    return found


def _signal(task: Task, number: int) -> None:
    with (
        contextlib.suppress(ProcessLookupError),
        linux.closing(linux.pidfd_open(task.pid)) as handle,
    ):
        if (now := read_task(task.pid)) and now.started == task.started:  # Not a stranger.
            linux.pidfd_send_signal(handle, number)
