"""The host's end of the seccomp filter: say why a call was refused, record that, and fail it."""

import collections
import errno
import socket
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from sandbox_policy import syscalls
from sandbox_policy.sealed import Process
from sandbox_runner.host import setgid
from sandbox_runner.host.syscall_names import libseccomp, name_of
from sandbox_runner.inside import notifications
from sandbox_runner.inside.processes import read_task
from sandbox_runner.inside.seccomp import allows_arguments

_X32 = 0x40000000
_EVERY_ONE_UP_TO = 100  # Then at each doubling, so that a loop cannot fill the host's disk.
# sock_diag, audit and uevent: ss, shells, login tools and browsers open them and carry on without.
_OPTIONAL_NETLINK = (4, 9, 15)


class Verdict(NamedTuple):
    name: str
    reason: str
    error: int = errno.EPERM
    hint: str | None = None
    violation: bool = True
    by_policy: bool = False  # Nothing but process.syscalls.deny stands in its way.


class Referee:
    """Rules on the refused calls of one sandbox, however its runtime learns of them."""

    def __init__(self, process: Process, record: Callable[[dict[str, Any]], None]) -> None:
        self.probing = True  # Until the hand-over, only init and the probes are running.
        self._process, self._record = process, record
        self._counts: collections.Counter[tuple[str, bool]] = collections.Counter()

    def rule(
        self, arch: int, call: int, arguments: Sequence[int], program: str | None
    ) -> tuple[int, int]:
        """Record the refusal, and return the error and the flags to answer with."""
        verdict = judge(self._process, arch, call, arguments)
        if verdict is None:
            return errno.ENOSYS, 0
        if not self.probing:
            self.report(verdict, program)
        elif verdict.by_policy:
            return 0, notifications.CONTINUE  # The policy's own denials must not blind the probes.
        return verdict.error, 0

    def report(self, verdict: Verdict, program: str | None) -> None:
        self._counts[key := (verdict.name, verdict.violation)] += 1
        count = self._counts[key]
        if count > _EVERY_ONE_UP_TO and count & (count - 1):
            return
        optional = {
            "program": program,
            "hint": verdict.hint,
            "violation": verdict.violation,
            "count": count > _EVERY_ONE_UP_TO and count,
        }
        event = {"domain": "process", "decision": "deny", "kind": "syscall"}
        event |= {"syscall": verdict.name, "reason": verdict.reason}
        self._record({**event, **{name: value for name, value in optional.items() if value}})


class Listener:
    """Serves the descriptor that `seccomp.install` returned. The caller closes that."""

    def __init__(self, fd: int, process: Process) -> None:
        self._fd, self._denied = fd, process.deny_syscalls
        self._events: list[dict[str, Any]] = []
        self._referee = Referee(process, self._events.append)

    def hand_over(self) -> None:
        self._referee.probing = False

    def serve(self) -> Iterator[dict[str, Any]]:
        """Answer one waiting call, and yield its event. Raises EOFError once the sandbox is empty.

        The call is answered only after the event has been taken, so the network can be cut before
        the caller learns that it was refused.
        """
        if (waiting := notifications.receive(self._fd)) is None:
            return
        cookie, pid, arch, call, arguments = waiting
        if arch == libseccomp().system_arch() and (name := name_of(call)) not in self._denied:
            error = setgid.chmod(
                name, arguments, pid, lambda: notifications.waits(self._fd, cookie)
            )
            if error is not None:
                notifications.answer(self._fd, cookie, error)
                return
        task = read_task(pid)
        reply = self._referee.rule(arch, call, arguments, task.name if task else None)
        while self._events:
            yield self._events.pop()
        notifications.answer(self._fd, cookie, *reply)


def judge(process: Process, arch: int, call: int, arguments: Sequence[int]) -> Verdict | None:
    """Why the filter refused a call. None for one so new that a runtime is only probing for it."""
    if arch != libseccomp().system_arch() or (call > 0 and call & _X32):
        name = name_of(call, arch) or "unknown"
        return Verdict(name, f"{name} through a foreign ABI (32-bit or x32) is refused")
    known = name_of(call)
    # By our tables, so that the answer does not change with the host's libseccomp.
    if known is None or (call >= min(syscalls.NUMBERS.values()) and known not in syscalls.NUMBERS):
        return None
    name, arguments = known, [argument & 0xFFFFFFFF for argument in arguments]
    if name in syscalls.NEVER:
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
        return Verdict(name, f"{name} is refused with these arguments")
    hint = f"process.syscalls: {{allow: [{name}]}}"
    return Verdict(name, f"{name} is not on the allowlist", hint=hint)


def _judge_arguments(name: str, arguments: Sequence[int]) -> Verdict:
    if setgid.is_asked(name, arguments):  # Tools keep this bit without meaning anything by it.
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
        return Verdict(
            name,
            f"{name}({label}, type {kind & 0xF}, protocol {protocol}) is refused: "
            "only Unix, TCP, UDP and route netlink sockets are allowed",
            # Callers read these two as "this kernel lacks it", and fall back.
            errno.EPROTONOSUPPORT if family in (2, 10, 16) else errno.EAFNOSUPPORT,
            violation=not (family == socket.AF_NETLINK and protocol in _OPTIONAL_NETLINK),
        )
    return Verdict(name, f"{name} is refused with these arguments")
