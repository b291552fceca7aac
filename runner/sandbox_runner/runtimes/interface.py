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

from sandbox_runner.runtimes.namespaces.boundary import NamespaceBoundary
from sandbox_runner.runtimes.plan import Plan as Plan

Boundary = NamespaceBoundary  # The others put a guest in one.


def open_boundary(runtime: str, template: bool = False) -> Boundary:
    """`template` is for a process that may make many."""
    if runtime == "gvisor":
        from sandbox_runner.runtimes.gvisor.boundary import GvisorBoundary  # noqa: PLC0415

        return GvisorBoundary()
    if runtime == "microvm":
        from sandbox_runner.runtimes.microvm.boundary import MicrovmBoundary  # noqa: PLC0415

        return MicrovmBoundary()
    if runtime == "namespaces" and template:
        from sandbox_runner.runtimes.namespaces import forked  # noqa: PLC0415

        return NamespaceBoundary(forked.keeper)
    if runtime == "namespaces":
        return NamespaceBoundary()
    raise ValueError(f"there is no runtime {runtime!r}")
