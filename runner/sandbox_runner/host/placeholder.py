"""An empty file or folder to mount over, made on the host for as long as some run needs it.

Its time of 1970 marks it, so that runs can share one, and the next removes a killed run's.
"""

import fcntl
import os
import stat
from contextlib import ExitStack, suppress

from sandbox_runner import linux
from sandbox_runner.inside.mounts import open_path

_MARK = 4711_000_000_000  # Nanoseconds. Builds that fix their dates use 0 or 1 s.
_OPEN = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


def hold(path: str, directory: bool, undo: ExitStack) -> None:
    """See that something is at `path` until `undo` closes. What the user has there is left."""
    above, name = os.path.split(path)
    parent = undo.enter_context(linux.closing(open_path(above)))
    with suppress(FileExistsError):
        if directory:
            os.mkdir(name, dir_fd=parent)
        else:
            os.mknod(name, stat.S_IFREG | 0o600, dir_fd=parent)
        os.utime(name, ns=(_MARK, _MARK), dir_fd=parent, follow_symlinks=False)
        if os.geteuid() == 0:
            owner = os.fstat(parent)
            os.chown(name, owner.st_uid, owner.st_gid, dir_fd=parent, follow_symlinks=False)
    if _is_unused(os.lstat(name, dir_fd=parent)):
        fd = undo.enter_context(linux.closing(os.open(name, _OPEN, dir_fd=parent)))
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        undo.callback(_release, fd, name, parent)


def _release(fd: int, name: str, parent: int) -> None:
    with suppress(OSError):
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Fails while another run has it.
        found = os.lstat(name, dir_fd=parent)
        if _is_unused(found) and os.path.samestat(found, os.fstat(fd)):
            (os.rmdir if stat.S_ISDIR(found.st_mode) else os.unlink)(name, dir_fd=parent)


def _is_unused(found: os.stat_result) -> bool:
    empty = stat.S_ISREG(found.st_mode) and not found.st_size
    return found.st_mtime_ns == _MARK and (empty or stat.S_ISDIR(found.st_mode))
