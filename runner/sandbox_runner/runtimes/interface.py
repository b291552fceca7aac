"""What a runtime is given, and what it gives back.

A runtime builds a `Box`: a boundary with init (`sandbox_runner.inside.init`) running in it. The
supervisor does the rest in the same way for every runtime, by talking to that init: the checklist,
commands, signals, terminals and published ports. The order of calls is

    box = open_box(runtime)     starts what it can before the policy is known
    box.listen(listeners)       the network link, and the sockets that the gateway accepts on
    box.boot(plan)              the files, the limits and the process controls; returns init's end
    box.watch()                 served on the supervisor's thread from then on
    box.hand_over()             the checklist has passed; whatever follows is the command's doing
    box.destroy()               always, also after a failure of any step above
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    import socket

    from sandbox_gateway.link.client import Listener
    from sandbox_policy.sealed import Policy
    from sandbox_runner.host.rundir import RunDir
    from sandbox_runner.workspace.tree import Tree

# An audit event, less the fields that the supervisor adds: v, time, sandbox, policy and probe.
Event = dict[str, Any]

_MODULES = {
    "namespaces": "sandbox_runner.runtimes.namespaces.boundary",
    "gvisor": "sandbox_runner.runtimes.gvisor.boundary",
    "microvm": "sandbox_runner.runtimes.microvm.boundary",
}


class Plan(NamedTuple):
    policy: Policy  # For the host's side only: it never enters the sandbox.
    run: RunDir
    tree: Tree
    files: Mapping[str, bytes]  # Trust and name files by path. Reading it waits for the gateway.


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
    """Call `open_box()` in the runtime's own module, which is imported only if it is used."""
    boundary: Boundary = importlib.import_module(_MODULES[runtime]).open_boundary()
    return boundary
