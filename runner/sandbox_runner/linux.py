"""The system calls that Python's `os` lacks. Each raises OSError, as `os` would.

A Python that was built for an old C library, such as conda's, also lacks pidfds.
"""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

CLONE_NEWNS = 0x00020000
CLONE_NEWCGROUP = 0x02000000
CLONE_NEWUTS = 0x04000000
CLONE_NEWIPC = 0x08000000
CLONE_NEWUSER = 0x10000000
CLONE_NEWPID = 0x20000000
CLONE_NEWNET = 0x40000000

PR_SET_PDEATHSIG = 1
PR_SET_DUMPABLE = 4
PR_SET_NAME = 15

libc = ctypes.CDLL(None, use_errno=True)
libc.syscall.restype = ctypes.c_long


def call(name: str, *args: object) -> int:
    """Call the C library's function `name`. Text goes as a C string, and None as NULL."""
    result: int = getattr(libc, name)(*map(_argument, args))
    if result == -1:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


def syscall(number: int, *args: object) -> int:
    """For calls that an older C library does not wrap. From 424 up, all CPUs share numbers."""
    return call("syscall", number, *args)


def unshare(flags: int) -> None:
    call("unshare", flags)


def prctl(option: int, value: int | str) -> int:
    return call("prctl", option, value, 0, 0, 0)


def close_range(first: int, last: int = 0xFFFFFFFF) -> None:
    """Such a Python's `os.closerange` tries every number in turn."""
    if first <= last:
        syscall(436, first, last, 0)


def pidfd_open(pid: int) -> int:
    return syscall(434, pid, 0)


def pidfd_send_signal(fd: int, number: int) -> None:
    syscall(424, fd, number, None, 0)


@contextmanager
def closing(fd: int) -> Iterator[int]:
    try:
        yield fd
    finally:
        os.close(fd)


def read(path: str) -> str:
    """One of the kernel's files, or nothing if it has no such file."""
    try:
        with open(path, errors="surrogateescape") as file:
            return file.read().strip("\n\0")
    except OSError:
        return ""


def write(path: str, value: object) -> None:
    """Set one of the kernel's files, which wants a single write and may refuse that."""
    with closing(os.open(path, os.O_WRONLY)) as fd:
        try:
            os.write(fd, str(value).encode())
        except OSError as error:
            raise OSError(error.errno, error.strerror, path) from None


def _argument(value: object) -> object:
    if isinstance(value, int):
        return ctypes.c_long(value)  # A bare int would leave half of the register undefined.
    if isinstance(value, str):
        return os.fsencode(value)
    return value
