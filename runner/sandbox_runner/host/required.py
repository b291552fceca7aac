"""`require`: what a run must have, where it would otherwise go on with a warning, or without."""

import os
import stat
import time

from sandbox_policy.sealed import Policy
from sandbox_runner.errors import ASK_DOCTOR, SandboxError
from sandbox_runner.host import store
from sandbox_runner.inside import landlock
from sandbox_runner.plan.limits import CGROUP_FIX, controllers


def required_log(path: str | None) -> str:
    """A file from the start, so that even a run that is killed leaves it."""
    if path is None:
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(6).hex()}.jsonl"
        return os.path.join(store.directory("logs"), name)
    if os.path.exists(path) and not stat.S_ISREG(os.stat(path).st_mode):
        cause = f"`require: [log]` binds this run, and {path} would not keep one"
        raise SandboxError(cause, "give --audit-log a file, or leave it out")
    return path


def check_host(policy: Policy, lent: set[str]) -> None:
    """`lent` are the controllers in which the run has a cgroup of its own."""
    missing = sorted(controllers(policy.process.limits, os.cpu_count() or 1) - lent)
    if "cgroup" in policy.require and missing:
        cause = f"`require: [cgroup]` binds this run, and it has none for {', '.join(missing)}"
        raise SandboxError(cause, CGROUP_FIX)
    if "landlock" in policy.require and landlock.abi() < landlock.OLDEST:
        cause = "`require: [landlock]` binds this run, and this kernel has no usable Landlock"
        raise SandboxError(cause, ASK_DOCTOR)
