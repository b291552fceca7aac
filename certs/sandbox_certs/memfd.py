"""A file that lives in memory alone."""

import os


def memfd_create(name: str) -> int:
    """As in `os`, which lacks it in a Python built for an old C library, such as conda's."""
    if builtin := getattr(os, "memfd_create", None):
        return int(builtin(name))
    import ctypes  # noqa: PLC0415

    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), 1)  # MFD_CLOEXEC
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd
