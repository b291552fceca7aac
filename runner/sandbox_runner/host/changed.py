"""Which files a frozen sandbox has changed. All of it is hostile, so no link is followed."""

import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from sandbox_policy.sealed import Policy
from sandbox_runner.host import paths
from sandbox_runner.plan.mounts import Mount

_CLOCK_TICK = 0.01  # Files are stamped by a coarser clock than time.time().
_KINDS = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "link"}


class Change(NamedTuple):
    path: str  # As the sandbox saw it.
    kind: str  # "file", "directory", "link", "special", "deleted" or "unreadable".
    source: str  # On the host.
    size: int = 0
    mode: int = 0


def changed_files(
    policy: Policy, mounts: Sequence[Mount], masked: Iterable[str], since: float
) -> Iterator[Change]:
    """On a copy, exactly what the sandbox changed. In a shared directory, whatever anyone did.

    There, the ctime tells: a command can set every other time, but not that one.
    """
    shared = [mount for mount in mounts if mount.kind == "bind" and mount.writable]
    # The user may have edited a hidden file meanwhile, and evidence must not pick it up.
    hidden = set(masked)
    absent = [paths.Pattern(entry, policy.workdir) for entry in policy.filesystem.absent]
    hidden.update(paths.resolve(pattern.base).path for pattern in absent if not pattern.parts)
    wild = [pattern for pattern in absent if pattern.parts]
    hidden.update(paths.search(wild, [mount.source for mount in shared], lambda _: None))
    # What is mounted below a directory is walked in its own turn, or was never writable.
    closed = hidden | {mount.path for mount in mounts if mount.kind in ("bind", "overlay")}
    for mount in shared:
        yield from _walk(mount.source, mount.path, closed, since - _CLOCK_TICK)
    for mount in mounts:
        if mount.kind == "overlay" and mount.layer:
            yield from _walk(f"{mount.layer}/upper", mount.path, hidden, 0)


def _walk(top: str, seen_at: str, closed: set[str], since: float) -> Iterator[Change]:
    if (status := paths.status(top)) and not stat.S_ISDIR(status.st_mode):
        if status.st_ctime >= since:
            yield _change(seen_at, top, status)
        return
    unreadable: list[str] = []
    for prefix, _, entries in paths.walk(top, unreadable.append):
        inside = seen_at.rstrip("/") + prefix[len(top) :]
        entries[:] = [entry for entry in entries if inside + entry.name not in closed]
        for entry in entries:
            try:
                status = entry.stat(follow_symlinks=False)
            except OSError:
                continue
            if status.st_ctime >= since:
                yield _change(inside + entry.name, prefix + entry.name, status)
    for path in unreadable:
        yield Change(seen_at + path[len(top) :], "unreadable", path)


def _change(path: str, source: str, status: os.stat_result) -> Change:
    whiteout = stat.S_ISCHR(status.st_mode) and status.st_rdev == 0
    kind = "deleted" if whiteout else _KINDS.get(stat.S_IFMT(status.st_mode), "special")
    return Change(path, kind, source, status.st_size, stat.S_IMODE(status.st_mode))
