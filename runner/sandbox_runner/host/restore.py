"""Put back a guard that a save on the host has detached, or end the run."""

import contextlib
import os
import stat
from collections.abc import Callable, Sequence

from sandbox_runner import linux
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import git, paths
from sandbox_runner.host.guards import Guards
from sandbox_runner.inside.enter import guard
from sandbox_runner.plan.mounts import Mount

_HELD = 2


def restore(
    steps: list[Mount], guards: Guards, way_in: Callable[[], tuple[list[int], int]] | None
) -> None:
    """`way_in` gives descriptors of the namespaces to join, and of the pins."""
    files = {}
    for step in steps:
        found = paths.status(step.path) if step.path in guards.secret else None
        # We hear of no open below a new directory, or through a link.
        if not way_in or step.kind == "file" or (found and not stat.S_ISREG(found.st_mode)):
            raise ended(step.path, "the sandbox could have reached the new one")
        if found:
            files[step.path] = found
    assert way_in
    code = _play(steps, list(files.values()), *way_in())
    for path in files:
        if code == _HELD or ((found := paths.status(path)) and found.st_nlink > 1):
            raise ended(path, "the sandbox may have got hold of the new one")
    if code:
        raise ended(steps[0].path, "its guard could not be put back")
    for path in {step.path for step in steps} & guards.configs.keys() - guards.secret:
        if git.examine(path).scrubbed is not None:
            raise ended(path, "it now holds a token or a password")


def _play(
    steps: Sequence[Mount], secrets: list[os.stat_result], namespaces: list[int], pins: int
) -> int:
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
            code = _HELD if secrets and _is_held(secrets) else 0
        finally:
            os._exit(code)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _is_held(files: list[os.stat_result]) -> bool:
    """By a process in the sandbox's /proc. inotify says nothing of an open with O_PATH."""
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            for fd in os.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError):
                    found = os.stat(f"/proc/{pid}/fd/{fd}")
                    if any(os.path.samestat(found, file) for file in files):
                        return True
    return False


def ended(path: str, why: str) -> SandboxError:
    return SandboxError(
        f"{path} was replaced on the host during the run, and {why}",
        "run again; to change that file during a run, write to it in place",
    )
