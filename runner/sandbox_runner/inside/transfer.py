"""Reading and writing one file for the host, as a process in the sandbox.

These run under every control, so a link planted by a command leads only where it could go itself,
and they need no program in the sandbox's root.
"""

import errno
import os
import stat

_CHUNK = 1 << 16


def read(path: str) -> None:
    _copy(_open(path, os.O_RDONLY), 1)


def write(path: str) -> None:
    try:
        fd = _open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        fd = _open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    _copy(0, fd)
    os.close(fd)


def _open(path: str, flags: int) -> int:
    # A FIFO left at the path would otherwise hold the caller for ever.
    fd = os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY, 0o666)
    mode = os.fstat(fd).st_mode
    if not stat.S_ISREG(mode):
        code = errno.EISDIR if stat.S_ISDIR(mode) else errno.EINVAL
        raise OSError(code, os.strerror(code))
    return fd


def _copy(source: int, target: int) -> None:
    while data := os.read(source, _CHUNK):
        while data:
            data = data[os.write(target, data) :]
