"""A pod's evidence. Its volumes die with it, so this is one audit event and no copy of any file."""

import hashlib
import itertools
import os
import signal
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress

from sandbox_gateway.link.events import Event
from sandbox_runner.inside import processes

_MAX_ENTRIES = 1000
_MAX_HASHED = 16 << 20
_FREEZE_ROUNDS = 50


def quarantine(cause: Event, writable: Sequence[str], since: float) -> Event:
    """Stop every other process of this container, and describe them and what they wrote."""
    for _ in range(_FREEZE_ROUNDS):
        tasks = [task for task in processes.all_tasks() if task.pid != os.getpid()]
        if not (running := [task for task in tasks if task.state not in "TZ"]):
            break
        processes.kill(running, signal.SIGSTOP)
    changed = (entry for top in writable for entry in _changed(top, since - 0.01))
    files = list(itertools.islice(changed, _MAX_ENTRIES + 1))
    return {
        "domain": cause["domain"],
        "decision": "deny",
        "kind": "quarantine",
        "reason": f"quarantined: {cause['reason']}",
        "url": cause.get("url", ""),
        "processes": [[task.pid, task.parent, task.name] for task in tasks[:_MAX_ENTRIES]],
        "changed": files[:_MAX_ENTRIES],
        "truncated": max(len(files), len(tasks)) > _MAX_ENTRIES,
    }


def _changed(top: str, since: float) -> Iterator[dict[str, object]]:
    """What cannot be read is listed as such, so that it hides nothing else and is itself seen."""
    pending = [top]
    while pending:
        path = pending.pop()
        try:
            status = os.lstat(path)
            if stat.S_ISDIR(status.st_mode):
                pending += [os.path.join(path, name) for name in os.listdir(path)]
            elif status.st_ctime >= since:
                yield {"path": path[:256], "size": status.st_size, "sha256": _hash(path, status)}
        except OSError as error:
            yield {"path": path[:256], "error": error.strerror}


def _hash(path: str, status: os.stat_result) -> str | None:
    if stat.S_ISREG(status.st_mode) and status.st_size <= _MAX_HASHED:
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        with suppress(OSError), open(os.open(path, flags), "rb") as file:
            return hashlib.sha256(file.read(_MAX_HASHED)).hexdigest()
    return None
