"""Install a compiled seccomp filter."""

import ctypes
import os
import struct

from sandbox_runner import linux

_SECCOMP_CALL = {"x86_64": 317, "aarch64": 277}
_SET_MODE_FILTER, _NEW_LISTENER = 1, 1 << 3
# Without it, kernels before 5.16 turn on speculation barriers that slow every command. The command
# has no secret of ours in its address space for them to protect.
_SPEC_ALLOW = 1 << 2


def install(program: bytes, *, notify: bool = True) -> int:
    """Put this process under `program`. Return the listener, or 0 with `notify` off."""
    code = ctypes.create_string_buffer(program, len(program))
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(code))
    flags = _SPEC_ALLOW | _NEW_LISTENER if notify else 0
    return linux.syscall(_SECCOMP_CALL[os.uname().machine], _SET_MODE_FILTER, flags, header)
