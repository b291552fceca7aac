"""A file that lives in memory alone."""

import os


def memfd_create(name: str, sealable: bool = False) -> int:
    """As in `os`, which lacks it in a Python built for an old C library, such as conda's."""
    flags = 3 if sealable else 1  # MFD_CLOEXEC, and MFD_ALLOW_SEALING.
    if builtin := getattr(os, "memfd_create", None):
        return int(builtin(name, flags))
    import ctypes  # noqa: PLC0415

    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), flags)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd
