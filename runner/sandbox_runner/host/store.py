"""What is kept in the state directory: persistent homes, and layers while something holds them."""

import contextlib
import fcntl
import hashlib
import os
import re

from sandbox_runner.errors import SandboxError
from sandbox_runner.host import rundir

_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_LAYERS = "layers-v1"


def directory(*names: str) -> str:
    """A directory of the state directory, made if need be. Its name carries its version."""
    path = rundir.state_directory()
    try:
        os.makedirs(path, 0o700, exist_ok=True)
        path = os.path.realpath(path)
        for name in names:
            path = os.path.join(path, name)
            os.makedirs(path, 0o700, exist_ok=True)
    except OSError as error:
        raise SandboxError(
            f"cannot make {path}: {error.strerror}", "set XDG_STATE_HOME to a directory of yours"
        ) from None
    return path


def persistent_home(name: str, workdir: str) -> str:
    """One for each project and name, so that no project's agent reaches another's."""
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise SandboxError(f"filesystem.home is {name!r}", "use a plain name, such as `agent`")
    digest = hashlib.sha256(os.fsencode(workdir)).hexdigest()[:16]
    return directory("homes-v1", f"{os.path.basename(workdir)[:40]}-{digest}", name)


class Lease:
    """A share in a directory, which goes when its last holder releases it or has died."""

    def __init__(self, path: str | None = None) -> None:
        """Make a new directory, or share the one at `path`."""
        parent = os.open(directory(_LAYERS), _DIRECTORY)
        try:
            fcntl.flock(parent, fcntl.LOCK_SH)  # No sweep may see it before it is locked.
            self.path = path or directory(_LAYERS, os.urandom(8).hex())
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
    """Remove the layers that nothing holds."""
    top = os.path.join(rundir.state_directory(), _LAYERS)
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
    fcntl.flock(fd, fcntl.LOCK_UN)  # Another thread's child may hold a copy of the descriptor.
    os.close(fd)
