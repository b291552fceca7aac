"""The `namespaces` runtime, as the supervisor sees it.

It is opened before the policy is read, so it leaves its other imports to the steps that need them.
"""

from __future__ import annotations

import os
import socket
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from sandbox_runner.runtimes.namespaces.handle import Ids, Keeper, Namespaces

if TYPE_CHECKING:
    from sandbox_gateway.link.client import Listener
    from sandbox_gateway.link.events import Event
    from sandbox_gateway.link.wire import Message
    from sandbox_policy.sealed import Limits
    from sandbox_runner.host import limits
    from sandbox_runner.inside.confine import Controls
    from sandbox_runner.runtimes.namespaces.root import Root
    from sandbox_runner.runtimes.plan import Plan

HOSTNAME = "sandbox"


class NamespaceBoundary:
    """Also the outer sandbox of a guest, with another pid 1.

    A step that fails raises SandboxError.
    """

    runtime = "namespaces"

    def __init__(self, start: Callable[[], Keeper] | None = None) -> None:
        self.namespaces = Namespaces(self.runtime, start)
        self.opened = ExitStack()  # Closed last.
        self._caps: limits.Caps | None = None
        self.root: Root | None = None

    def allow_root(self) -> None:
        """For `process.user: root`. Call it before `listen`."""
        from sandbox_runner.runtimes.namespaces.root import Root  # noqa: PLC0415

        self.root = root = Root()
        self.namespaces.take_range(Ids(*root.ids[:2]), root.ids.map)

    def listen(self, listeners: Sequence[Listener]) -> list[socket.socket]:
        """Make the link, and one bound socket for each listener. The caller closes them."""
        return self.namespaces.listen(listeners)

    def boot(self, plan: Plan) -> socket.socket:
        """Put every control in place. Return a Unix stream socket on which init is serving."""
        from sandbox_runner.host.filter import compile_filter  # noqa: PLC0415

        namespaces, process = self.namespaces, plan.policy.process
        renames = plan.tree.renames
        # As the filter hands us what it does not allow, they come to the referee.
        held = (*process.deny_syscalls, *(renames.calls if renames else ()))
        program = compile_filter(process._replace(deny_syscalls=held))
        with ExitStack() as given:
            caps, tree, fds = self.start(plan, process.limits, given)
            self.referee.renames = renames
            controls: Controls = {"rlimits": caps.rlimits, "seccomp": program.hex(), "notify": True}
            controls["capabilities"] = self.root.capabilities if self.root else []
            message = {"hostname": HOSTNAME, "tree": tree, "daemons": process.may_detach}
            namespaces.tell({**message, "controls": controls}, fds)
        files = self.root.files(plan) if self.root else plan.files
        namespaces.tell({path: data.hex() for path, data in files.items()})
        (self._seccomp_fd,) = namespaces.expect("confined")[1]
        self.opened.callback(os.close, self._seccomp_fd)
        return namespaces.channel.dup()

    def start(
        self, plan: Plan, most: Limits, given: ExitStack
    ) -> tuple[limits.Caps, Message, list[int]]:
        """Put pid 1 under its caps. Return those, its tree, and what `given` will close."""
        from sandbox_runner.host import limits, refusals  # noqa: PLC0415

        self.referee = refusals.Referee(plan.policy.process)
        pid = self.namespaces.forked()
        self._caps = caps = limits.Caps(most, plan.run.id, plan.run.path)
        caps.add(pid, joins=True)
        self.namespaces.join(caps.entrances)
        if caps.freezer_state:
            self.namespaces.thaw_if_orphaned(caps.freezer_state)
        plan.tree.show_caps(caps.lent)
        if self.root:
            self.referee = self.root.start(plan, caps, self.opened)
        tree, fds = plan.tree.handoff(self.namespaces.outside if os.geteuid() == 0 else None)
        for fd in fds:
            given.callback(os.close, fd)
        return caps, tree, fds

    def weaker(self) -> Sequence[str]:
        """What this host enforces less well than usual, a sentence each."""
        return self._caps.weaker if self._caps else []

    def watch(self) -> Mapping[int, Callable[[], Iterable[Event]]]:
        """Descriptors, each with what to call when it is readable.

        A call must not block. It raises EOFError to be dropped, or SandboxError to end the run.
        """
        return {self._seccomp_fd: partial(self.referee.serve, self._seccomp_fd)}

    def hand_over(self) -> None:
        self.referee.probing = False

    def caps_hit(self) -> Mapping[str, int]:
        """A sentence naming each limit that the sandbox has run into, with a count."""
        return self._caps.hit() if self._caps else {}

    def freeze(self) -> None:
        """Stop every process in the sandbox, and return once they have stopped."""
        if self._caps:
            self._caps.freeze()

    def thaw(self) -> None:
        if self._caps:
            self._caps.thaw()

    def processes(self) -> list[dict[str, Any]]:
        """The process tree of a frozen sandbox, for evidence."""
        return self._caps.processes() if self._caps else []

    def destroy(self) -> None:
        """End every process, wait for that, and free all else. A second call does nothing."""
        caps, self._caps = self._caps, None
        with self.opened:
            self.namespaces.kill()
            if caps:
                caps.remove()  # Before the wait: under cgroup v1, a frozen process dies only here.
            self.namespaces.destroy()
