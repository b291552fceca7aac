"""Put back a guard that a save on the host has detached, or end the run."""

import contextlib
import os
from collections.abc import Callable, Sequence

from sandbox_runner import linux
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import git
from sandbox_runner.host.guards import Guards
from sandbox_runner.inside.enter import guard
from sandbox_runner.plan.mounts import Mount


def restore(
    steps: list[Mount], guards: Guards, way_in: Callable[[], tuple[list[int], int]] | None
) -> None:
    """`way_in` gives descriptors of the namespaces to join, and of the pins."""
    for step in steps:
        if step.path in guards.secret or not way_in:
            raise _ended(step.path, "the sandbox could have reached the new one")
    assert way_in
    if not _play(steps, *way_in()):
        raise _ended(steps[0].path, "its guard could not be put back")
    for step in steps:
        if step.path in guards.configs and git.examine(step.path).scrubbed is not None:
            raise _ended(step.path, "it now holds a token or a password")


def _play(steps: Sequence[Mount], namespaces: list[int], pins: int) -> bool:
    """Only a process with one thread can join a namespace, and a fork is the quickest to get."""
    pid = os.fork()
    if pid == 0:
        code = 1
        try:
            for fd in namespaces:
                linux.call("setns", fd, 0)
            owner = os.fstat(pins)  # The host's root cannot own a file in there.
            linux.call("setfsgid", owner.st_gid)
            linux.call("setfsuid", owner.st_uid)
            for step in steps:
                with contextlib.suppress(FileNotFoundError):
                    guard(step, pins)
            code = 0
        finally:
            os._exit(code)
    return os.waitpid(pid, 0)[1] == 0


def _ended(path: str, why: str) -> SandboxError:
    return SandboxError(
        f"{path} was replaced on the host during the run, and {why}",
        "run again; to change that file during a run, write to it in place",
    )
