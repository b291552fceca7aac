"""`chmod` of a directory to a setgid mode, which the supervisor does for the caller.

In a setgid workspace every new directory has that bit, and chmod, cp and git keep it. There it only
passes a group on. But a filter cannot tell a directory from a program, and a call that we looked at
and let go ahead could have its target swapped. So we change the very directory that we looked at.
"""

import ctypes
import errno
import os
import re
import stat
import struct
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from sandbox_policy import syscalls
from sandbox_runner import linux

_OPENAT2, _RESOLVE_IN_ROOT = 437, 0x10
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _AT_EMPTY_PATH = -100, 0x100, 0x1000
_PATH_MAX = 4096


def chmod(name: str, arguments: Sequence[int], pid: int, waits: Callable[[], bool]) -> int | None:
    """Make the call, and return its errno or 0. None if it is not one for us to make."""
    with ExitStack() as opened:

        def own_fd(fd: int) -> int:
            opened.callback(os.close, fd)
            return fd

        try:
            task = own_fd(os.open(f"/proc/{pid}", os.O_PATH))
            if not waits():
                return None
            target = own_fd(open_target(name, arguments, task, own_fd))
            found = os.fstat(target)
            status = os.read(own_fd(os.open("status", os.O_RDONLY, dir_fd=task)), 4096)
        except (OSError, OverflowError):
            return None
        if not stat.S_ISDIR(found.st_mode):
            return None
        # We may be root, so the kernel's checks of owner and group are ours to make.
        uid, gid = map(int, re.findall(rb"\n[UG]id:.*\t(\d+)(?=\n)", status))
        mode = arguments[syscalls.FILE_MODES[name][0]] & 0o7777
        if found.st_uid != uid:
            return errno.EPERM
        if os.geteuid() == 0 and found.st_gid != gid and not found.st_mode & stat.S_ISGID:
            mode &= ~stat.S_ISGID
        try:
            os.chmod(f"/proc/self/fd/{target}", mode)  # A read-only mount refuses us too.
        except OSError as error:
            return error.errno
        return 0


def open_target(
    name: str, arguments: Sequence[int], task: int, own_fd: Callable[[int], int]
) -> int:
    """Open what the call names. No link leads out of the caller's root."""
    at = _AT_FDCWD if name == "chmod" else ctypes.c_int(arguments[0]).value
    flags = arguments[3] if name == "fchmodat2" else 0
    start = "cwd" if at == _AT_FDCWD else f"fd/{at}"
    if name == "fchmod":
        return os.open(f"fd/{at}", os.O_PATH, dir_fd=task)
    memory = own_fd(os.open("mem", os.O_RDONLY, dir_fd=task))
    path = os.fsdecode(os.pread(memory, _PATH_MAX, arguments[name != "chmod"]).partition(b"\0")[0])
    if own := re.fullmatch(r"/proc/self/(fd/[0-9]+)", path):  # How the C library spells lchmod.
        return os.open(own[1], os.O_PATH, dir_fd=task)
    if not path:
        if not flags & _AT_EMPTY_PATH:
            raise FileNotFoundError
        return os.open(start, os.O_PATH, dir_fd=task)
    if not path.startswith("/"):
        path = f"{os.readlink(start, dir_fd=task)}/{path}"
    follow = os.O_NOFOLLOW if flags & _AT_SYMLINK_NOFOLLOW else 0
    how = struct.pack("QQQ", os.O_PATH | os.O_CLOEXEC | follow, 0, _RESOLVE_IN_ROOT)
    root = own_fd(os.open("root", os.O_PATH, dir_fd=task))
    return linux.syscall(_OPENAT2, root, path, how, len(how))
