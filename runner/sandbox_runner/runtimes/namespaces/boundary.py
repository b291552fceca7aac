"""The `namespaces` runtime, as the supervisor sees it.

It is opened before the policy is read, so it leaves its other imports to the steps that need them.
"""

from __future__ import annotations

import os
import socket
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from sandbox_runner.runtimes.namespaces.handle import Namespaces

if TYPE_CHECKING:
    from sandbox_gateway.link.client import Listener
    from sandbox_runner.host import limits, refusals
    from sandbox_runner.runtimes.interface import Event, Plan

HOSTNAME = "sandbox"


class NamespaceBoundary:
    def __init__(self) -> None:
        self._namespaces = Namespaces("sandbox_runner.runtimes.namespaces.confine")
        self._caps: limits.Caps | None = None
        self._seccomp_fd = -1
        self._refusals: refusals.Listener

    def listen(self, listeners: Sequence[Listener]) -> list[socket.socket]:
        return self._namespaces.listen(listeners)

    def boot(self, plan: Plan) -> socket.socket:
        from sandbox_runner.host import limits, refusals
        from sandbox_runner.inside import seccomp

        namespaces, process = self._namespaces, plan.policy.process
        program = seccomp.compile_filter(process)
        pid = namespaces.fork()
        self._caps = caps = limits.Caps(process.limits, plan.run.id, plan.run.path)
        caps.add(pid)
        if caps.freezer_state:
            namespaces.thaw_if_orphaned(caps.freezer_state)
        tree, fds = plan.tree.handoff(namespaces.outside if os.geteuid() == 0 else None)
        try:
            message = {
                "hostname": HOSTNAME,
                "tree": tree,
                "rlimits": caps.rlimits,
                "seccomp": program.hex(),
                "daemons": process.daemons,
            }
            namespaces.tell(message, fds)
        finally:
            for fd in fds:
                os.close(fd)
        namespaces.tell({path: data.hex() for path, data in plan.files.items()})
        (self._seccomp_fd,) = namespaces.expect("confined")[1]
        self._refusals = refusals.Listener(self._seccomp_fd, process)
        return namespaces.channel.dup()

    def weaker(self) -> Sequence[str]:
        return self._caps.weaker if self._caps else []

    def watch(self) -> Mapping[int, Callable[[], Iterable[Event]]]:
        return {self._seccomp_fd: self._refusals.serve}

    def hand_over(self) -> None:
        self._refusals.hand_over()

    def caps_hit(self) -> Sequence[str]:
        return self._caps.hit() if self._caps else []

    def freeze(self) -> None:
        if self._caps:
            self._caps.freeze()

    def thaw(self) -> None:
        if self._caps:
            self._caps.thaw()

    def processes(self) -> list[dict[str, Any]]:
        return self._caps.processes() if self._caps else []

    def destroy(self) -> None:
        caps, self._caps = self._caps, None
        self._namespaces.kill()
        if caps:
            caps.remove()  # Before the wait: under cgroup v1, a frozen process dies only here.
        self._namespaces.destroy()
        if self._seccomp_fd >= 0:
            os.close(self._seccomp_fd)
            self._seccomp_fd = -1


def open_boundary() -> NamespaceBoundary:
    return NamespaceBoundary()
