"""A private directory for each run, locked while the run lives.

A run that is killed cannot clean up, so the next one sweeps every directory whose lock is free.
"""

import fcntl
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from sandbox_runner.errors import SandboxError

_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def state_directory() -> str:
    """Where things that outlive a run are kept: logs, evidence, homes. It may not exist yet."""
    base = os.environ.get("XDG_STATE_HOME", "")
    if not os.path.isabs(base):
        base = os.path.expanduser("~/.local/state")
    return os.path.join(base, "sandbox-gateway")


def runs_directory() -> str:
    """The parent of this user's run directories. The name carries the layout's version."""
    base = os.path.realpath(os.environ.get("TMPDIR") or "/tmp")
    return os.path.join(base, f"sandbox-gateway-runs-v1-{os.geteuid()}")


class RunDir:
    def __init__(self) -> None:
        self.id = os.urandom(6).hex()
        self.path = os.path.join(runs_directory(), self.id)
        with _open_runs() as parent:
            # No sweep may see the directory between its creation and its lock.
            fcntl.flock(parent, fcntl.LOCK_SH)
            os.mkdir(self.id, 0o700, dir_fd=parent)
            self._lock = os.open(self.id, _DIRECTORY, dir_fd=parent)
            fcntl.flock(self._lock, fcntl.LOCK_EX)

    def remove(self) -> None:
        try:
            remove_tree(self.path)
        finally:
            os.close(self._lock)


def sweep(release: Callable[[str], None]) -> None:
    """Remove the directories of dead runs, after `release(path)` frees what else each one owned.

    If `release` raises OSError, that directory stays for a later sweep.
    """
    dead: dict[str, int] = {}
    with _open_runs() as parent:
        fcntl.flock(parent, fcntl.LOCK_EX)
        for name in os.listdir(parent):
            try:
                lock = os.open(name, _DIRECTORY, dir_fd=parent)
            except OSError:
                continue
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                dead[os.path.join(runs_directory(), name)] = lock
            except BlockingIOError:
                os.close(lock)
    for path, lock in dead.items():
        try:
            release(path)
            remove_tree(path)
        except OSError:
            pass
        finally:
            os.close(lock)


def remove_tree(path: str) -> None:
    """Remove a tree that a sandbox wrote: any modes, any depth, and no link followed."""
    top = os.open(path, _DIRECTORY)
    try:
        pending = os.listdir(top)
        while pending:
            name = pending.pop()
            if _unlink(name, top):
                continue
            directory = os.open(name, _DIRECTORY, dir_fd=top)
            try:
                for child in os.listdir(directory):
                    if not _unlink(child, directory):
                        # Hoisting keeps the walk one level deep, however deep the tree is.
                        pending.append(os.urandom(12).hex())
                        os.rename(child, pending[-1], src_dir_fd=directory, dst_dir_fd=top)
            finally:
                os.close(directory)
            os.rmdir(name, dir_fd=top)
    finally:
        os.close(top)
    os.rmdir(path)


def _unlink(name: str, parent: int) -> bool:
    """Remove `name` and return True, or if it is a directory, make it ours to empty."""
    if stat.S_ISDIR(os.stat(name, dir_fd=parent, follow_symlinks=False).st_mode):
        os.chmod(name, 0o700, dir_fd=parent)
        return False
    os.unlink(name, dir_fd=parent)
    return True


@contextmanager
def _open_runs() -> Iterator[int]:
    path = runs_directory()
    fix = "set TMPDIR to a directory that you can write"
    try:
        with suppress(FileExistsError):
            os.mkdir(path, 0o700)
        fd = os.open(path, _DIRECTORY)
    except OSError as error:
        raise SandboxError(f"cannot use {path}: {error.strerror}", fix) from None
    try:
        status = os.fstat(fd)
        if status.st_uid != os.geteuid() or status.st_mode & 0o077:
            raise SandboxError(f"{path} is not private to this user", f"remove it, or {fix}")
        yield fd
    finally:
        fcntl.flock(fd, fcntl.LOCK_UN)  # A fork may have a copy of the descriptor.
        os.close(fd)
