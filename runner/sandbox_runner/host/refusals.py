"""The host's end of the seccomp filter: record each refused call, and fail it."""

import collections
import errno
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, cast

from sandbox_gateway.link.events import Event
from sandbox_policy.sealed import Process
from sandbox_runner.host.syscall_names import libseccomp, name_of
from sandbox_runner.inside import notifications
from sandbox_runner.inside.processes import read_task
from sandbox_runner.plan.filter import asks_for_setgid

if TYPE_CHECKING:
    from sandbox_runner.host.renames import Renames
    from sandbox_runner.host.verdicts import Verdict

_EVERY_ONE_UP_TO = 100  # Then at each doubling, so that a loop cannot fill the host's disk.
_PROBED = ("ptrace", "mount", "ioctl", "chmod", "fchmodat", "unshare")  # By the checklist.


class Referee:
    """Rules on the refused calls of one sandbox, however its runtime learns of them."""

    def __init__(self, process: Process) -> None:
        self.probing = True  # Until the hand-over, only init and the probes are running.
        self.events: list[Event] = []
        self.renames: Renames | None = None
        self._process = process
        self._counts: collections.Counter[tuple[str, bool]] = collections.Counter()

    def rule(
        self, arch: int, call: int, arguments: Sequence[int], program: str | None
    ) -> tuple[int, int]:
        """Record the refusal, and return the error and the flags to answer with."""
        if self.probing and (name := name_of(call)) in _PROBED:
            if name not in self._process.deny_syscalls:
                return errno.EPERM, 0  # Nothing is recorded yet, so no reason is needed.
        from sandbox_runner.host.verdicts import judge  # noqa: PLC0415

        verdict = judge(self._process, arch, call, arguments)
        if verdict is None:
            return errno.ENOSYS, 0
        if not self.probing:
            self.report(verdict, program)
        elif verdict.by_policy:
            return 0, notifications.CONTINUE  # The policy's own denials must not blind the probes.
        return verdict.error, 0

    def report(self, verdict: "Verdict", program: str | None) -> None:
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
        event: Event = {"domain": "process", "decision": "deny", "kind": "syscall"}
        event |= {"syscall": verdict.name, "reason": verdict.reason}
        self.events.append(event | cast(Event, {name: it for name, it in optional.items() if it}))

    def take_events(self) -> list[Event]:
        events, self.events = self.events, []
        return events

    def stand_in(
        self, name: str, arguments: Sequence[int], pid: int, waits: Callable[[], bool]
    ) -> int | None:
        """Make a call for the caller, and return its errno or 0. None leaves it refused."""
        if not asks_for_setgid(name, arguments):
            return None
        from sandbox_runner.host import setgid  # noqa: PLC0415

        return setgid.chmod(name, arguments, pid, waits)

    def serve(self, fd: int) -> Iterator[Event]:
        """Answer a call on the listener `fd`, and yield its event. EOFError if nothing is left.

        The call is answered only after the event has been taken, so the network can be cut before
        the caller learns that it was refused.
        """
        if (waiting := notifications.receive(fd)) is None:
            return
        cookie, pid, arch, call, arguments = waiting
        name = name_of(call) if arch == libseccomp().system_arch() else None
        if name and name not in self._process.deny_syscalls:
            if self.renames and name in self.renames.calls:
                self.renames.serve(fd, cookie, pid, name, arguments)
                return
            error = self.stand_in(name, arguments, pid, partial(notifications.waits, fd, cookie))
            if error is not None:
                notifications.answer(fd, cookie, error)
                return
        task = read_task(pid)
        reply = self.rule(arch, call, arguments, task.name if task else None)
        yield from self.take_events()
        notifications.answer(fd, cookie, *reply)
