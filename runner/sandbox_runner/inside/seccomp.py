"""The seccomp allowlist: compiled by libseccomp on the host, installed by init."""

import ctypes
import errno
import os
import struct
from collections.abc import Iterable, Iterator, Sequence

from sandbox_runner import linux

TYPE_CHECKING = False  # Init imports this module, and pays for nothing that only the host needs.
if TYPE_CHECKING:
    from sandbox_policy.sealed import Process

_Match = tuple[int, int, int]  # Argument, mask, value.

_SECCOMP_CALL = {"x86_64": 317, "aarch64": 277}
_SET_MODE_FILTER, _NEW_LISTENER = 1, 1 << 3
# Without it, kernels before 5.16 turn on speculation barriers that slow every command. The command
# has no secret of ours in its address space for them to protect.
_SPEC_ALLOW = 1 << 2
_INT = 0xFFFFFFFF  # The kernel reads an `int` argument from the low half of its register.
_CREATES = 0o100 | 0o20000000  # O_CREAT and O_TMPFILE's own bit.
_CLONE_NEWTIME = 0x80  # Only for unshare: in clone, this bit is part of the exit signal.
_UNIX, _INET, _INET6, _NETLINK = 1, 2, 10, 16
_STREAM, _DGRAM, _TCP, _UDP = 1, 2, 6, 17
# PER_LINUX, PER_LINUX32, UNAME26, ADDR_NO_RANDOMIZE (sanitizers ask for it), and the query.
_PERSONALITIES = (0, 0x8, 0x20000, 0x20008, 0x40000, _INT)


def compile_filter(process: "Process", *, notify: bool = True) -> bytes:
    """The BPF program for a policy's process domain.

    A refused call waits for the holder of the listener, or with `notify` off fails with EPERM.
    """
    from sandbox_policy import syscalls
    from sandbox_runner.host.syscall_names import libseccomp, number

    lib = libseccomp()
    refuse = lib.NOTIFY if notify else lib.ERRNO(errno.EPERM)
    program = lib.SyscallFilter(refuse)
    program.set_attr(lib.Attr.ACT_BADARCH, refuse)
    program.set_attr(lib.Attr.CTL_OPTIMIZE, 2)  # A binary search, not a list.

    # Checked again, as a sealed policy need not have come from the loader.
    allowed = syscalls.ALLOWED.union(map(syscalls.allowable, process.allow_syscalls))
    denied = set(map(syscalls.deniable, process.deny_syscalls))
    rules: list[tuple[int, str, list[_Match]]] = [
        *((lib.ALLOW, name, []) for name in sorted(allowed)),
        *((lib.ERRNO(errno.ENOSYS), name, []) for name in sorted(syscalls.PROBED - allowed)),
        *((lib.ALLOW, name, matches) for name, matches in _checked()),
    ]
    for action, name, matches in rules:
        if name not in denied and (call := number(name)) is not None:
            arguments = (lib.Arg(index, lib.MASKED_EQ, *bits) for index, *bits in matches)
            program.add_rule(action, call, *arguments)
    with open(linux.memfd_create("seccomp"), "rb", buffering=0) as file:
        program.export_bpf(file)
        file.seek(0)
        return file.read()


def allows_arguments(name: str, arguments: Sequence[int]) -> bool:
    """Whether the built-in filter lets a call with checked arguments through."""
    return any(
        checked == name and all(arguments[index] & mask == value for index, mask, value in matches)
        for checked, matches in _checked()
    )


def _checked() -> Iterator[tuple[str, list[_Match]]]:
    """Each way in which a call with checked arguments is allowed."""
    from sandbox_policy import syscalls

    for name, (mode, flags) in syscalls.FILE_MODES.items():
        yield name, [(mode, 0o6000, 0)]
        if flags is not None:
            yield name, [(flags, _CREATES, 0)]
    yield "clone", [(0, syscalls.NEW_NAMESPACES, 0)]
    yield "unshare", [(0, syscalls.NEW_NAMESPACES | _CLONE_NEWTIME, 0)]
    # A command may narrow its own filter. With a listener it could overrule ours once the
    # supervisor is gone.
    yield "seccomp", [(1, _NEW_LISTENER, 0)]
    for persona in _PERSONALITIES:
        yield "personality", [(0, _INT, persona)]
    for mask, value in all_but(syscalls.TERMINAL_IOCTLS):
        yield "ioctl", [(1, mask, value)]
    yield "socketpair", [(0, _INT, _UNIX)]
    yield "socket", [(0, _INT, _UNIX)]
    yield "socket", [(0, _INT, _NETLINK), (2, _INT, 0)]
    for family in (_INET, _INET6):
        for kind, protocol in ((_STREAM, 0), (_STREAM, _TCP), (_DGRAM, 0), (_DGRAM, _UDP)):
            yield "socket", [(0, _INT, family), (1, 0xF, kind), (2, _INT, protocol)]


def all_but(values: Iterable[int]) -> list[tuple[int, int]]:
    """(mask, value) pairs that together match every 32-bit number but `values`.

    libseccomp has "masked equal" and no "masked not equal", and a plain "not equal" would read the
    upper half of the register, which the kernel ignores.
    """
    pairs: list[tuple[int, int]] = []
    for bit in range(32):
        mask = _INT >> bit << bit
        taken = {value & mask for value in values}
        pairs += [(mask, other) for other in sorted({t ^ 1 << bit for t in taken} - taken)]
    return pairs


def install(program: bytes, *, notify: bool = True) -> int:
    """Put this process under `program`. Return the listener, or 0 with `notify` off.

    The caller sends the listener to the supervisor and closes its own copy before any command runs.
    """
    code = ctypes.create_string_buffer(program, len(program))
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(code))
    flags = _SPEC_ALLOW | _NEW_LISTENER if notify else 0
    return linux.syscall(_SECCOMP_CALL[os.uname().machine], _SET_MODE_FILTER, flags, header)
