"""Find and kill daemons. Runs in init, to which every orphan in the sandbox falls.

No system call marks a daemon. Here it is an orphan in a session that no command leads, still alive
after a grace time. A tool that calls setsid and is waited for is no orphan.
"""

import os
import time
from collections.abc import Iterable

from sandbox_runner.inside.processes import Task, command_line, kill, live_tasks, with_descendants

INTERVAL = 0.5  # Seconds between calls of `Watch.scan`.
GRACE = 2.0

# The sandbox's git settings keep these in the foreground, but a repository can overrule them.
_HOUSEKEEPING = ("gc", "maintenance", "fsmonitor--daemon", "credential-cache--daemon")
_HOUSEKEEPING_GRACE = 60.0
_INTERPRETERS = ("bash", "dash", "java", "node", "perl", "python", "ruby", "sh")


class Watch:
    def __init__(self, allowed: Iterable[str] = ()) -> None:
        self._allowed = {name.lower() for name in allowed}
        self._commands = {os.getsid(0)}
        # By session, so that a daemon gains no time by forking again.
        self._since: dict[int, float] = {}

    def started(self, pid: int) -> None:
        """Note a command that init has started, as the leader of a new session."""
        self._commands.add(pid)

    def scan(self, grace: float = GRACE) -> list[dict[str, object]]:
        """Kill each daemon whose grace time is over, with all it started; return their events."""
        tasks = live_tasks()
        self._commands &= {number for task in tasks for number in (task.session, task.pid)}
        me, now = os.getpid(), time.monotonic()
        orphans = [
            task
            for task in tasks
            if task.parent == me and not self._commands.intersection((task.session, task.pid))
        ]
        if any(task.name.startswith("fakeroot") for task in tasks):  # It ends its own server.
            orphans = [task for task in orphans if not task.name.startswith("faked")]
        self._since = {task.session: self._since.get(task.session, now) for task in orphans}
        events: list[dict[str, object]] = []
        for orphan in orphans:
            age = now - self._since.get(orphan.session, float("inf"))
            if age < grace:
                continue
            argv = command_line(orphan.pid)
            housekeeping = _is_housekeeping(orphan, argv)
            if self._allowed & _names(orphan, argv) or (housekeeping and age < _HOUSEKEEPING_GRACE):
                continue
            del self._since[orphan.session]
            session = [task for task in tasks if task.session == orphan.session]
            kill(with_descendants(session, tasks))
            events.append(_event(orphan, housekeeping))
        return events


def _names(task: Task, argv: list[str]) -> set[str]:
    """What a person might call it: `tmux` for "tmux: server", `gradle` for a JVM that runs it."""
    program = os.path.basename(argv[0])
    names = {task.name, task.name.partition(":")[0], program}
    if program.rstrip("0123456789.") in _INTERPRETERS:
        for argument in argv[1:]:
            base = os.path.basename(argument)
            names.update((base, *base.split(".")))
    return {name.lower() for name in names}


def _is_housekeeping(task: Task, argv: list[str]) -> bool:
    return task.name == "git" and any(word in _HOUSEKEEPING for word in argv[1:])


def _event(task: Task, housekeeping: bool) -> dict[str, object]:
    name = task.name.partition(":")[0]
    event: dict[str, object] = {
        "domain": "process",
        "decision": "deny",
        "kind": "daemon",
        "program": name,
        "reason": f"{name} detached as a daemon and was killed",
        "hint": f"process.daemons: {{allow: [{name}]}}",
    }
    return event if housekeeping else {**event, "violation": True}
