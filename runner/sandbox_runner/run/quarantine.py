"""Freeze a sandbox whose network has been cut, save the evidence, and destroy it."""

from collections.abc import Iterable
from contextlib import suppress

from sandbox_gateway.link.events import Event
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import evidence, store
from sandbox_runner.host.changed import changed_files
from sandbox_runner.runtimes.interface import Boundary, Plan


def quarantine(
    plan: Plan, boundary: Boundary, cause: Event, events: Iterable[Event], *, started: float
) -> evidence.Evidence:
    """`started` is the time of the hand-over. The boundary is destroyed whatever else fails."""
    try:
        # A sandbox that has just ended, or will not stop, still leaves evidence.
        with suppress(OSError, SandboxError):
            boundary.freeze()
        processes = boundary.processes()
    finally:
        # Before the files are read: then nothing can change them, and a slow walk delays nothing.
        boundary.destroy()
    parent = store.directory("evidence")
    try:
        changes = changed_files(plan.policy, plan.tree.mounts, plan.tree.guards.hidden, started)
        return evidence.save(parent, plan.run.id, plan.policy, cause, events, processes, changes)
    except OSError as error:
        raise SandboxError(
            f"the sandbox was destroyed, but its evidence could not be saved in {parent}: "
            f"{error.strerror}",
            "set XDG_STATE_HOME to a directory that you can write",
        ) from None
