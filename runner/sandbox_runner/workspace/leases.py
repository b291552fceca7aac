"""Layers in the state directory, which last for as long as something uses them."""

import contextlib
import fcntl
import os

from sandbox_runner.host import rundir
from sandbox_runner.host.store import LAYERS, directory

_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class Lease:
    """A share in a directory, which goes when its last user releases it or has died."""

    def __init__(self, path: str | None = None) -> None:
        """Make a new directory, or share the one at `path`."""
        parent = os.open(directory(LAYERS), _DIRECTORY)
        try:
            fcntl.flock(parent, fcntl.LOCK_SH)  # No sweep may see it before it is locked.
            self.path = path or directory(LAYERS, os.urandom(8).hex())
            self._lock = os.open(self.path, _DIRECTORY)
            fcntl.flock(self._lock, fcntl.LOCK_SH)
        finally:
            _unlock(parent)

    def release(self) -> None:
        if self._lock >= 0:
            _unlock(self._lock)
            self._lock = -1
            sweep()


def sweep() -> None:
    """Remove the layers that nothing uses."""
    top = os.path.join(rundir.state_directory(), LAYERS)
    try:
        parent = os.open(top, _DIRECTORY)
    except OSError:
        return
    dead = {}
    try:
        fcntl.flock(parent, fcntl.LOCK_EX)
        for name in os.listdir(parent):
            with contextlib.suppress(OSError):
                lock = os.open(name, _DIRECTORY, dir_fd=parent)
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    dead[name] = lock
                except BlockingIOError:
                    os.close(lock)
    finally:
        _unlock(parent)
    for name, lock in dead.items():
        with contextlib.suppress(OSError):  # It stays for a later sweep.
            rundir.remove_tree(os.path.join(top, name))
        _unlock(lock)


def _unlock(fd: int) -> None:
    fcntl.flock(fd, fcntl.LOCK_UN)  # Another thread's child may have a copy of the descriptor.
    os.close(fd)
