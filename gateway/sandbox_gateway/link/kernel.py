"""How a process confines itself: raw calls, Landlock and seccomp. Init and the gateway share it."""

import ctypes
import os
import stat
import struct
from collections.abc import Iterable

EXECUTE, WRITE_FILE, READ_FILE, READ_DIR = 1, 2, 4, 8
MAKE_DEVICE, TRUNCATE, IOCTL_DEV, RESOLVE_UNIX = 1 << 6 | 1 << 11, 1 << 14, 1 << 15, 1 << 16
GUARDS_SOCKETS = 9

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_SINCE = {1: (1 << 13) - 1, 2: 1 << 13, 3: TRUNCATE, 5: IOCTL_DEV, GUARDS_SOCKETS: RESOLVE_UNIX}
_ON_FILES = EXECUTE | WRITE_FILE | READ_FILE | TRUNCATE | IOCTL_DEV
_SCOPES, _SCOPES_SINCE = 3, 6  # Abstract sockets and signals.

_SECCOMP_CALL = {"x86_64": 317, "aarch64": 277}
_SET_MODE_FILTER, _NEW_LISTENER = 1, 1 << 3
# Without it, kernels before 5.16 turn on speculation barriers that slow every command. The command
# has no secret of ours in its address space for them to protect.
_SPEC_ALLOW = 1 << 2

libc = ctypes.CDLL(None, use_errno=True)
# A pointer takes a number, bytes or None, and fills its register. A sandbox makes 800 such calls.
_syscall = libc["syscall"]
_syscall.restype, _syscall.argtypes = ctypes.c_long, [ctypes.c_void_p] * 7


def call(name: str, *args: object) -> int:
    """Call the C library's function `name`. Text goes as a C string, and None as NULL."""
    return _checked(getattr(libc, name)(*map(_argument, args)))


def syscall(number: int, *args: object) -> int:
    """For calls that an older C library does not wrap. From 424 up, all CPUs share numbers."""
    words = [os.fsencode(each) if isinstance(each, str) else each for each in args]
    return _checked(_syscall(number, *words, *[0] * (6 - len(args))))


def landlock_abi() -> int:
    """The kernel's Landlock version, or 0 if it has none."""
    try:
        return syscall(_CREATE_RULESET, None, 0, 1)
    except OSError:
        return 0


def landlock(version: int, rules: Iterable[tuple[int, int]]) -> None:
    """Leave this thread and its children these rights under these descriptors, which it closes."""
    handled = sum(rights for since, rights in _SINCE.items() if since <= version)
    attributes = struct.pack("QQQ", handled, 0, _SCOPES if version >= _SCOPES_SINCE else 0)
    ruleset = syscall(_CREATE_RULESET, attributes, len(attributes), 0)
    for fd, rights in rules:
        if not stat.S_ISDIR(os.fstat(fd).st_mode):
            rights &= _ON_FILES
        syscall(_ADD_RULE, ruleset, 1, struct.pack("=Qi", rights & handled, fd), 0)
        os.close(fd)
    syscall(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def install_filter(program: bytes, *, notify: bool = True) -> int:
    """Put this thread under `program`. Return the listener, or 0 with `notify` off."""
    code = ctypes.create_string_buffer(program, len(program))
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(code))
    flags = _SPEC_ALLOW | _NEW_LISTENER if notify else 0
    return syscall(_SECCOMP_CALL[os.uname().machine], _SET_MODE_FILTER, flags, header)


def _checked(result: int) -> int:
    if result == -1:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


def _argument(value: object) -> object:
    if isinstance(value, int):
        return ctypes.c_long(value)  # A bare int would leave half of the register undefined.
    if isinstance(value, str):
        return os.fsencode(value)
    return value
