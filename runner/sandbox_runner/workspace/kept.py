"""The copies in the state directory: make one, find those that wait, and let go of one."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import NamedTuple

from sandbox_runner.errors import SandboxError
from sandbox_runner.host import paths, rundir, store
from sandbox_runner.workspace.changes import compare
from sandbox_runner.workspace.record import Record, Workspace, read

QUARANTINED = "this copy's run was quarantined: read its evidence before you trust these changes"
_NAMED = 3  # Copies that a run's start names. It counts the rest.


class Entry(NamedTuple):
    path: str
    record: Record | None  # None if it cannot be read.
    in_use: bool


def create(name: str) -> Workspace:
    with rundir.locked(store.directory(store.WORKSPACES), fcntl.LOCK_SH):  # Against `entries`.
        try:
            return Workspace(store.directory(store.WORKSPACES, name))
        except BlockingIOError:
            fix = f"wait for its run to end, or look inside: `sandbox-gateway exec {name} -- bash`"
            raise SandboxError(f"the workspace {name} is in use", fix) from None


def take(name: str) -> Workspace:
    """Lock the workspace of that name. Its record is not read yet."""
    if name not in store.names(store.WORKSPACES):
        raise SandboxError(f"there is no workspace {name}", "see `sandbox-gateway workspaces list`")
    return create(name)


def release(workspace: Workspace) -> bool:
    """Let go of it, and say whether it is kept. It is, unless nothing was ever written to it."""
    with closing(workspace):
        with suppress(OSError, SandboxError):  # What cannot be read may be work.
            if not workspace.exists() or _is_untouched(workspace):
                workspace.drop()
        return workspace.exists()


def entries() -> list[Entry]:
    """Every workspace, the newest first. On the way, those that hold nothing are removed."""
    if not store.names(store.WORKSPACES):
        return []
    found = []
    with rundir.locked(top := store.directory(store.WORKSPACES), fcntl.LOCK_EX):
        for path in [f"{top}/{name}" for name in store.names(store.WORKSPACES)]:
            try:
                if release(Workspace(path)):
                    found.append(Entry(path, _record(path), in_use=False))
            except BlockingIOError:
                found.append(Entry(path, _record(path), in_use=True))
            except OSError:
                continue  # It has just been dropped, or is no folder.
    return sorted(found, key=lambda entry: -entry.record.started if entry.record else 0)


def notices(workdir: str) -> Iterator[str]:
    """What earlier runs left unapplied, this project's first."""
    idle = [entry for entry in entries() if not entry.in_use]
    waiting = [entry for entry in idle if not entry.record or entry.record.kind == "copy"]
    waiting.sort(key=lambda entry: not entry.record or entry.record.workdir != workdir)
    for path, record, _ in waiting[:_NAMED]:
        place = f" in {record.workdir}" if record else ""
        yield f"an earlier run{place} left changes that were not applied. They are {where(path)}"
    if len(waiting) > _NAMED:
        yield f"and {len(waiting) - _NAMED} more: see `sandbox-gateway workspaces list`"


def where(path: str) -> str:
    name = os.path.basename(path)
    return f"kept under {path}: see `sandbox-gateway workspaces diff {name}`, then apply or drop"


def _record(path: str) -> Record | None:
    with suppress(SandboxError):
        return read(path)
    return None


def _is_untouched(workspace: Workspace) -> bool:
    """Not merely the same as the host's files, which may be otherwise tomorrow."""
    workspace.load()
    if workspace.record.kind != "copy":
        return False
    for upper in filter(paths.is_directory, workspace.uppers.values()):
        with os.scandir(upper) as inside:
            if any(inside):
                return False
    return not any(compare(workspace))
