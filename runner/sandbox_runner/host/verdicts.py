"""Why the seccomp filter refused a call. Imported at the first refusal that needs a reason."""

import errno
import socket
from collections.abc import Sequence
from typing import NamedTuple

from sandbox_policy import syscalls
from sandbox_policy.sealed import Process
from sandbox_runner.host.syscall_names import libseccomp, name_of
from sandbox_runner.plan.filter import CHMODS, allows_arguments, asks_for_setgid

_X32 = 0x40000000
_OPTIONAL_PROTOCOLS: dict[int, tuple[int, ...]] = {
    # sock_diag, audit and uevent: ss, shells, login tools and browsers carry on without them.
    socket.AF_NETLINK: (4, 9, 15),
    # MPTCP: from 1.24 on, Go tries it for every listener, and then takes TCP.
    socket.AF_INET: (262,),
    socket.AF_INET6: (262,),
}


class Verdict(NamedTuple):
    name: str
    reason: str
    error: int = errno.EPERM
    hint: str | None = None
    violation: bool = True
    by_policy: bool = False  # Nothing but process.syscalls.deny stands in its way.


def judge(process: Process, arch: int, call: int, arguments: Sequence[int]) -> Verdict | None:
    """Why the filter refused a call. None for one that a runtime is only probing for."""
    if arch != libseccomp().system_arch() or (call > 0 and call & _X32):
        name = name_of(call, arch) or "unknown"
        return Verdict(name, f"{name} through a foreign ABI (32-bit or x32) is refused")
    known = name_of(call)
    # By our tables, so that the answer does not change with the host's libseccomp.
    if known is None or (call >= min(syscalls.NUMBERS.values()) and known not in syscalls.NUMBERS):
        return None
    name, arguments = known, [argument & 0xFFFFFFFF for argument in arguments]
    if name in syscalls.PROBED and name not in process.deny_syscalls:
        return None
    if name == "keyctl" and process.root and name not in process.deny_syscalls:
        return None
    if name in syscalls.TRACING and not process.debug:
        reason = f"{name} is refused: {syscalls.NEVER[name]} needs process.debug"
        return Verdict(name, reason, hint="process.debug: true")
    if name in syscalls.NEVER and name not in syscalls.TRACING:
        return Verdict(name, f"{name} is refused: {syscalls.NEVER[name]} is never allowed")
    if name in syscalls.CHECKED and arguments and not allows_arguments(name, arguments):
        return _judge_arguments(name, arguments)
    if name in process.deny_syscalls:
        reason = f"{name} is refused by process.syscalls.deny"
        hint = f"remove {name} from process.syscalls.deny"
        return Verdict(
            name, reason, hint=hint, by_policy=name in syscalls.ALLOWED | syscalls.CHECKED
        )
    if name in syscalls.CHECKED:  # A runtime that cannot tell us the arguments.
        # Shells open sockets that they can do without, and cp keeps a setgid bit.
        reason = f"{name} is refused with these arguments"
        return Verdict(name, reason, violation=name not in ("socket", *CHMODS))
    if name == "chroot" and not process.root:
        return Verdict(name, "chroot is refused: it needs process.user: root")
    hint = f"process.syscalls: {{allow: [{name}]}}"
    return Verdict(name, f"{name} is not on the allowlist", hint=hint)


def _judge_arguments(name: str, arguments: Sequence[int]) -> Verdict:
    if asks_for_setgid(name, arguments):  # Tools keep this bit without meaning anything by it.
        reason = f"{name} is refused: this path cannot be made setgid"
        return Verdict(name, reason, violation=False)
    if name in syscalls.FILE_MODES:
        return Verdict(name, f"{name} is refused: a file mode cannot be setuid or setgid")
    if name in ("clone", "unshare"):
        return Verdict(
            name,
            f"{name} is refused: new namespaces are never allowed. "
            "If this is a tool's own sandbox, turn that one off",
        )
    if name == "ioctl":
        request = syscalls.TERMINAL_IOCTLS.get(arguments[1], hex(arguments[1]))
        return Verdict(name, f"ioctl {request} is refused: it can take over a terminal")
    if name in ("socket", "socketpair"):
        family, kind, protocol = arguments[:3]
        label = {int(known): known.name for known in socket.AddressFamily}.get(family, family)
        optional = _OPTIONAL_PROTOCOLS.get(family, ())
        return Verdict(
            name,
            f"{name}({label}, type {kind & 0xF}, protocol {protocol}) is refused: "
            "only Unix, TCP, UDP and route netlink sockets are allowed",
            # Callers read these two as "this kernel lacks it", and fall back.
            errno.EPROTONOSUPPORT if family in (2, 10, 16) else errno.EAFNOSUPPORT,
            violation=protocol not in optional,
        )
    return Verdict(name, f"{name} is refused with these arguments")
