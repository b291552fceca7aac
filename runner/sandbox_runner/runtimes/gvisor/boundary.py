"""The `gvisor` runtime, as the supervisor sees it."""

import contextlib
import marshal
import os
import re
import socket
import subprocess
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack

from sandbox_gateway.link import wire
from sandbox_gateway.link.events import Event
from sandbox_policy.sealed import MIB, Limits
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import streams
from sandbox_runner.host.syscall_names import libseccomp
from sandbox_runner.host.verdicts import judge
from sandbox_runner.runtimes.guest.boundary import GuestBoundary, find_program, memory_file
from sandbox_runner.runtimes.plan import Plan

_OWN_MEMORY = 128 * MIB  # For runsc's kernel and file server, and our own processes.
_OWN_TASKS, _TASKS_EACH = 1024, 16  # On the host, a guest's thread can take many.

_FLAGS = (
    "--network=sandbox",
    "--ignore-cgroups",  # We are in one already.
    "--file-access-mounts=shared",
    "--host-uds=none",
    "--overlay2=none",
    # gVisor has no seccomp listener. Its kernel's debug log is the one place that names a refusal.
    "--debug",
    "--debug-command=boot",
    "--debug-log-format=json",
)
_IF_KNOWN = {"directfs": "--directfs=false"}  # Or its kernel would open the host's files itself.
# Each starts a line of JSON, so no text that a command chose can pass for one.
_REFUSED = re.compile(
    rb'^\{"msg":"(?:\w+\.go:\d+\] )?\[[\d :()]*\] Syscall (\d+): denied by seccomp', re.M
)
_NO_PIDS = re.compile(
    rb'^\{"msg":"(?:\w+\.go:\d+\] )?cgroupfs: pids controller charge denied', re.M
)
_LINE_START = 256  # All of a line that those two need.


class GvisorBoundary(GuestBoundary):
    runtime = "gvisor"
    notifies = False

    def prepare(self, plan: Plan, given: ExitStack) -> tuple[Limits, wire.Message, dict[str, int]]:
        if not (runsc := find_program("runsc", plan.policy)):
            raise SandboxError(
                "runtime: gvisor needs runsc, and there is none on PATH outside the writable paths",
                "install it: sudo apt-get install runsc",
            )
        listed = subprocess.run([runsc, "flags"], capture_output=True, stdin=subprocess.DEVNULL)
        known = re.findall(r"^\s+--?([\w-]+)", os.fsdecode(listed.stdout + listed.stderr), re.M)
        if missing := [flag for flag in _FLAGS if flag[2:].partition("=")[0] not in known]:
            raise SandboxError(f"{runsc} lacks {missing[0]}", "install a build of 2022-12 or later")

        self._log, writer = streams.pipe()
        self._unfinished, self._heard, self._ended = b"", False, False
        os.set_blocking(self._log, False)
        self.opened.callback(os.close, self._log)
        given.callback(os.close, writer)
        packed = memory_file(given)
        marshal.dump(self.boot_files(), packed)
        packed.seek(0)

        caps = plan.policy.process.limits
        roomier = caps._replace(
            memory=caps.memory + _OWN_MEMORY, pids=caps.pids * _TASKS_EACH + _OWN_TASKS
        )
        particulars = {
            "runsc": runsc,
            "programs": [os.path.dirname(runsc)],
            "flags": [*_FLAGS, *(flag for name, flag in _IF_KNOWN.items() if name in known)],
        }
        return roomier, particulars, {"log": writer, "boot": packed.fileno()}

    def boot(self, plan: Plan) -> socket.socket:
        channel = super().boot(plan)
        self._old = bool(self.ask("faults").get("old"))
        return channel

    def weaker(self) -> Sequence[str]:
        note = (
            "this runsc is old: ls and stat from coreutils 9 fail, and so does Ctrl-C on a "
            "terminal; use a build from 2023-11 or later"
        )
        return [*super().weaker(), *([note] if self._old else [])]

    def drains(self) -> Mapping[int, Callable[[], None]]:
        return {self._log: self._read_log}

    def watch(self) -> Mapping[int, Callable[[], Iterable[Event]]]:
        def refusals() -> list[Event]:
            self._read_log()
            if self._ended and not self.referee.events:
                raise EOFError
            return self.referee.take_events()

        return {self._log: refusals}

    def hand_over(self) -> None:
        super().hand_over()
        if not self._heard:  # The checklist has just made calls that the filter refused.
            raise SandboxError(
                "this build of runsc does not log the system calls that it refuses",
                "use another build, or runtime: microvm",
            )

    def _read_log(self) -> None:
        with contextlib.suppress(BlockingIOError):
            data = os.read(self._log, 1 << 20)
            lines, _, rest = (self._unfinished + data).rpartition(b"\n")
            self._unfinished, self._ended = rest[:_LINE_START], not data
            if _NO_PIDS.search(lines):
                self.guest_caps.add("pids")
            for call in _REFUSED.findall(lines):
                self._heard = True
                verdict = judge(self.policy.process, libseccomp().system_arch(), int(call), ())
                if self.handed_over and verdict:
                    self.referee.report(verdict, None)
