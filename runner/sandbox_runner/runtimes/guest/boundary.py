"""A runtime with a guest kernel, as the supervisor sees it."""

from __future__ import annotations

import itertools
import marshal
import os
import select
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import IO, TYPE_CHECKING, Any

from sandbox_certs.memfd import memfd_create
from sandbox_gateway.link import wire
from sandbox_policy.sealed import Limits, Policy, Process
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import history, limits, paths, tools
from sandbox_runner.host.filter import compile_filter
from sandbox_runner.host.streams import ready
from sandbox_runner.inside.confine import Controls
from sandbox_runner.plan.root import NO_AUDIT, set_id_rules
from sandbox_runner.runtimes.namespaces.boundary import HOSTNAME, NamespaceBoundary
from sandbox_runner.runtimes.namespaces.program import module_directories

if TYPE_CHECKING:
    from sandbox_gateway.link.client import Listener
    from sandbox_runner.runtimes.plan import Plan

_BOOT_SECONDS = 1800  # A block image of a large tree takes minutes.
_PACK = (
    "import sys; sys.path += sys.argv[2:]; from sandbox_runner.runtimes.guest.program import main; "
    "main(sys.argv[1])"
)


class GuestBoundary(NamespaceBoundary):
    """A subclass gives `prepare`, and `runtime` names the package that has its `boot` module."""

    notifies: bool  # Whether the guest's kernel has seccomp listeners.

    def __init__(self) -> None:
        super().__init__()
        boot = f"sandbox_runner.runtimes.{self.runtime}.boot"
        self._packer = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _PACK, boot, *module_directories()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={},
            start_new_session=True,
        )
        self.opened.enter_context(self._packer)
        self.opened.callback(self._packer.kill)
        self.guest_caps: set[str] = set()
        self.frozen = self.handed_over = False
        self._processes: list[dict[str, Any]] = []
        self._questions = itertools.count()

    def prepare(self, plan: Plan, given: ExitStack) -> tuple[Limits, wire.Message, dict[str, int]]:
        """The caps for the host's cgroup, and what the outer sandbox needs besides the usual.

        `given` is closed once the outer sandbox has its own copies of the descriptors.
        """
        raise NotImplementedError

    def drains(self) -> Mapping[int, Callable[[], None]]:
        """Descriptors that must be read even while we wait, each with what reads it."""
        return {}

    def listen(self, listeners: Sequence[Listener]) -> list[socket.socket]:
        self._ports = [each.port for each in listeners if each.kind == "loopback"]
        return self.namespaces.listen(listeners)

    def boot(self, plan: Plan) -> socket.socket:
        namespaces, process = self.namespaces, plan.policy.process
        if plan.policy.filesystem.devices:
            raise SandboxError(
                f"runtime: {plan.policy.runtime} cannot pass filesystem.devices to its guest",
                "remove that key, or use runtime: namespaces",
            )
        if process.debug:
            raise SandboxError(
                f"runtime: {plan.policy.runtime} does not support process.debug",
                "remove that key, or use runtime: namespaces",
            )
        if "chroot" in process.allow_syscalls:  # Init's own root is one, which root could leave.
            raise SandboxError(
                f"runtime: {plan.policy.runtime} cannot allow chroot",
                "remove it from process.syscalls.allow, or use runtime: namespaces",
            )
        set_id = set_id_rules(plan.policy)
        extra = [*set_id, NO_AUDIT] if process.root and not self.notifies else set_id
        self.policy = plan.policy
        with ExitStack() as given:
            self._host_limits, particulars, fds = self.prepare(plan, given)
            self._control, fds["control"] = self._lane(given)
            self.refusals, fds["refusals"] = self._lane(given)
            _, tree, more = self.start(plan, self._host_limits, given)
            outer_filter = compile_filter(Process(), notify=False, more=set_id).hex()
            kept = self.root.capabilities if self.root else []
            files = self.root.files(plan) if self.root else plan.files
            for_outer = {
                "descriptors": list(fds),
                "tree": tree,
                "files": {path: data.hex() for path, data in files.items()},
                "scratch": [each.path for each in plan.tree.mounts if each.kind == "scratch"],
                "ports": self._ports,
                "controls": Controls(
                    rlimits={}, seccomp=outer_filter, notify=False, capabilities=kept
                ),
            }
            namespaces.tell({**for_outer, **particulars}, [*fds.values(), *more])
        for_guest = {
            "hostname": HOSTNAME,
            **namespaces.inside._asdict(),
            **{name: getattr(process.limits, name) for name in ("memory", "pids", "scratch")},
            "ports": self._ports,
            "controls": Controls(
                rlimits={"open_files": process.limits.open_files},
                seccomp=compile_filter(process, notify=self.notifies, more=extra).hex(),
                notify=self.notifies,
                capabilities=kept,
            ),
            "daemons": process.may_detach,
        }
        tell(self._control, for_guest)
        if not self._await(namespaces.channel, time.monotonic() + _BOOT_SECONDS):
            raise SandboxError(f"the guest did not start within {_BOOT_SECONDS} s")
        namespaces.expect("confined")
        return namespaces.channel.dup()

    def boot_files(self) -> dict[str, bytes]:
        packed, complaint = self._packer.communicate()
        if self._packer.returncode:
            last = complaint.decode(errors="replace").strip().rpartition("\n")[2]
            raise SandboxError(
                f"cannot pack the guest's boot module: {last}", "install this package again"
            )
        files: dict[str, bytes] = marshal.loads(packed)
        return files

    def hand_over(self) -> None:
        for drain in self.drains().values():
            drain()
        self.referee.probing, self.handed_over = False, True

    def caps_hit(self) -> Mapping[str, int]:
        if not self._caps:
            return {}
        if not self.frozen:
            self.ask("caps")
        on_host = self._caps.hit()
        # The host's caps leave room for the runtime, but the user knows the policy's values.
        return {
            limits.describe(name, self.policy.process.limits): 1
            for name in ("memory", "pids", "cpu")
            if name in self.guest_caps or limits.describe(name, self._host_limits) in on_host
        }

    def freeze(self) -> None:
        """The host's freezer has the last word, whether or not the guest does as it is asked."""
        if self._caps and not self.frozen:
            listed = self.ask("freeze").get("processes")
            self._processes = listed if isinstance(listed, list) else []
            self._caps.freeze()
            self.frozen = True

    def thaw(self) -> None:
        if self._caps and self.frozen:
            self._caps.thaw()
            self.frozen = False
            self.ask("thaw")

    def processes(self) -> list[dict[str, Any]]:
        """As the guest tells it, or if it does not, the runtime's own processes on the host."""
        listed = [each for each in self._processes if isinstance(each, dict)]
        return listed or super().processes()

    def ask(self, op: str, seconds: float = 10.0) -> wire.Message:
        """The guest's answer, or an empty one if it gives none in time."""
        number, deadline = next(self._questions), time.monotonic() + seconds
        tell(self._control, {"op": op, "id": number})
        with suppress(EOFError):
            while self._await(self._control, deadline):
                if (answer := hear(self._control)).get("id") == number:
                    self.guest_caps.update(
                        name for name in ("memory", "pids") if answer.get(name) is True
                    )
                    return answer
        return {}

    def _await(self, sock: socket.socket, deadline: float) -> bool:
        drains = dict(self.drains())
        while (left := deadline - time.monotonic()) > 0:
            found = ready(dict.fromkeys((sock.fileno(), *drains), select.POLLIN), left)
            if sock.fileno() in found:
                return True
            for fd, events in found.items():
                (drains[fd] if events & select.POLLIN else drains.pop(fd))()
        return False

    def _lane(self, given: ExitStack) -> tuple[socket.socket, int]:
        ours, theirs = socket.socketpair()
        ours.settimeout(10)  # Nothing that a guest does may stop the supervisor's clock.
        return self.opened.enter_context(ours), given.enter_context(theirs).fileno()


def tell(lane: socket.socket, message: wire.Message) -> None:
    try:
        wire.send(lane, message)
    except ConnectionError:
        pass  # Init's lane says why.
    except TimeoutError:
        raise SandboxError("the guest has stopped listening") from None


def hear(lane: socket.socket) -> wire.Message:
    message, fds = wire.receive(lane)
    for fd in fds:
        os.close(fd)
    return message


def find_program(name: str, policy: Policy, also: Iterable[str] = ()) -> str | None:
    """The real path of `name` on PATH, never from where a sandbox can write."""
    for directory in (*os.get_exec_path(), *also):
        if (found := tools.find(name, [directory])) and not is_writable(found, policy):
            return os.path.realpath(found)
    return None


def is_writable(path: str, policy: Policy) -> bool:
    """Whether this run or an earlier one could have chosen what `path` is."""
    found, tops = paths.resolve(path), history.writable_tops(policy)
    names = (*found.links, found.path)
    return any(paths.nearest(name, tops) or history.could_have_made(name) for name in names)


def memory_file(given: ExitStack) -> IO[bytes]:
    return given.enter_context(open(memfd_create("guest"), "w+b"))
