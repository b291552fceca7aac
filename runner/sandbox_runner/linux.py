"""The system calls that Python's `os` lacks. Each raises OSError, as `os` would.

A Python that was built for an old C library, such as conda's, also lacks pidfds.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from sandbox_gateway.link import kernel

call, syscall, libc = kernel.call, kernel.syscall, kernel.libc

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
    data = bytearray()
    try:
        with closing(os.open(path, os.O_RDONLY)) as fd:  # `open` would take three times as long.
            while more := os.read(fd, 1 << 14):
                data += more
    except OSError:
        return ""
    return os.fsdecode(bytes(data)).strip("\n\0")


def write(path: str, value: object) -> None:
    """Set one of the kernel's files, which wants a single write and may refuse that."""
    with closing(os.open(path, os.O_WRONLY)) as fd:
        try:
            os.write(fd, str(value).encode())
        except OSError as error:
            raise OSError(error.errno, error.strerror, path) from None
