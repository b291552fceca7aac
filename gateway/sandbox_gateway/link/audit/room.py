"""Disk space set aside past a log's end, so that a record still fits once the disk is full.

All the writers of a file share it. Each sees to it that there is enough for its own records under
way and a cushion for the others', and stops adding records that can wait when there is not.
"""

import ctypes
import errno
import os
import stat

CUSHION = 2 << 20
_STEP = 1 << 20
_KEEP_SIZE = 1  # FALLOC_FL_KEEP_SIZE, which `os.posix_fallocate` cannot pass.

_fallocate = ctypes.CDLL(None, use_errno=True).fallocate
_fallocate.argtypes = ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64


def shortage(fd: int, size: int = 0) -> OSError | None:
    """Set aside the cushion and `size` bytes. Returns why that failed, if it did."""
    status, size = os.fstat(fd), size + CUSHION
    # A pipe does not fill up: its writer waits.
    if not stat.S_ISREG(status.st_mode) or status.st_blocks * 512 >= status.st_size + size:
        return None
    while _fallocate(fd, _KEEP_SIZE, status.st_size, size + _STEP):
        code = ctypes.get_errno()
        if code in (errno.EOPNOTSUPP, errno.ENOSYS):  # The next best is to stop early.
            disk = os.fstatvfs(fd)
            if not disk.f_blocks or disk.f_bavail * disk.f_frsize >= size + _STEP:
                return None
            code = errno.ENOSPC
        if code != errno.EINTR:
            return OSError(code, os.strerror(code))
    return None
