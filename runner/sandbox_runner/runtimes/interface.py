"""What every runtime gives the supervisor.

A runtime builds a `Boundary`, with init (`sandbox_runner.inside.init`) running in it. The
supervisor does the rest in the same way for every runtime, by talking to that init: the checklist,
commands, signals, terminals and published ports. The order of calls is

    open_boundary(runtime)  starts what it can before the policy is known
    listen(listeners)       the network link, and the sockets that the gateway accepts on
    boot(plan)              the files, the limits and the process controls; returns init's end
    watch()                 served on the supervisor's thread from then on
    hand_over()             the checklist has passed; whatever follows is the command's doing
    destroy()               always, also after a failure of any step above
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from sandbox_gateway.link.events import Event
from sandbox_runner.runtimes.plan import Plan as Plan

if TYPE_CHECKING:
    import socket

    from sandbox_gateway.link.client import Listener


class Boundary(Protocol):
    """A step that fails raises SandboxError."""

    def listen(self, listeners: Sequence[Listener]) -> list[socket.socket]:
        """Make the link, and one bound socket for each listener. The caller closes them."""

    def boot(self, plan: Plan) -> socket.socket:
        """Put every control in place. Return a Unix stream socket on which init is serving."""

    def weaker(self) -> Sequence[str]:
        """What this host enforces less well than usual, a sentence each."""

    def watch(self) -> Mapping[int, Callable[[], Iterable[Event]]]:
        """Descriptors, each with what to call when it is readable.

        A call must not block. It raises EOFError to be dropped, or SandboxError to end the run.
        """

    def hand_over(self) -> None: ...

    def caps_hit(self) -> Sequence[str]:
        """A sentence naming each limit that the sandbox has run into."""

    def freeze(self) -> None:
        """Stop every process in the sandbox, and return once they have stopped."""

    def thaw(self) -> None: ...

    def processes(self) -> list[dict[str, Any]]:
        """The process tree of a frozen sandbox, for evidence."""

    def destroy(self) -> None:
        """End every process, wait for that, and free all else. A second call does nothing."""


def open_boundary(runtime: str) -> Boundary:
    if runtime == "gvisor":
        from sandbox_runner.runtimes.gvisor.boundary import GvisorBoundary  # noqa: PLC0415

        return GvisorBoundary()
    if runtime == "microvm":
        from sandbox_runner.runtimes.microvm.boundary import MicrovmBoundary  # noqa: PLC0415

        return MicrovmBoundary()
    if runtime == "namespaces":
        from sandbox_runner.runtimes.namespaces.boundary import NamespaceBoundary  # noqa: PLC0415

        return NamespaceBoundary()
    raise ValueError(f"there is no runtime {runtime!r}")
