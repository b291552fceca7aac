"""How each of a policy's caps is enforced, given the cgroups that the host lends."""

from sandbox_policy.sealed import GIB, MIB, Limits
from sandbox_runner.errors import SandboxError

CGROUP_FIX = (
    "run under a systemd user manager (`loginctl enable-linger`, and Delegate=cpu memory pids in "
    "user@.service), in a cgroup that you own, or as root"
)
SAMPLE_SECONDS = 0.1
_STAND_INS = {
    "memory": f"memory is sampled every {SAMPLE_SECONDS:g} s, so a burst can pass the cap, "
    "and kernel memory and scratch files are not counted",
    "cpu": "CPU is not capped",
}

_LEAST = {"pids": 8, "open-files": 16}  # What init and the probes need for themselves.


def controllers(limits: Limits, cpus: int) -> set[str]:
    """The cgroup controllers to ask for. A CPU cap of the whole machine or more cannot bind."""
    for cap, least in _LEAST.items():
        if getattr(limits, cap.replace("-", "_")) < least:
            cause = f"process.limits.{cap} is too low for a sandbox to start"
            raise SandboxError(cause, f"give at least {least}")
    return {"memory", "pids"} | ({"cpu"} if limits.cpu < cpus else set())


def rlimits(limits: Limits, missing: set[str]) -> dict[str, int]:
    """The pids rlimit is never set beside a cgroup, which would not see the refusal to count it."""
    return {"open_files": limits.open_files} | ({"pids": limits.pids} if "pids" in missing else {})


def weaker(limits: Limits, missing: set[str]) -> list[str]:
    """What to tell the user of the `missing` controllers. A CPU cap that they wrote must bind."""
    if "cpu" in missing and "cpu" in limits.written:
        raise SandboxError(
            f"the policy sets cpu: {limits.cpu:g}, and there is no cpu cgroup to enforce it",
            f"remove that limit, or {CGROUP_FIX}",
        )
    notes = [note for name, note in _STAND_INS.items() if name in missing]
    return [f"no cgroup for {', '.join(sorted(missing))}: {'; '.join(notes)}"] if notes else []


def describe(cap: str, limits: Limits) -> str:
    """What to tell the user about a cap that was reached. `cap` is spelt as in a policy."""
    value, effect = {
        "cpu": (f"{limits.cpu:g}", "the command was slowed"),
        "disk": (_size(limits.disk), "the private disk is full"),
        "memory": (_size(limits.memory), "a process was killed"),
        "pids": (str(limits.pids), "no more processes or threads could start"),
        "scratch": (_size(limits.scratch), "the private temporary space is full"),
        "time": (f"{limits.time:g}s", "the command was killed"),
    }[cap]
    return f"the {cap} cap was reached (process.limits.{cap}: {value}): {effect}"


def _size(count: int) -> str:
    return f"{count / GIB:g}GiB" if count >= GIB else f"{count / MIB:g}MiB"
