"""Hold a whole process tree to the policy's caps, and say which of them it ran into."""

import os
from typing import Any

from sandbox_policy.sealed import GIB, MIB, Limits
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import cgroups, sampling
from sandbox_runner.inside.processes import command_line, read_task

CGROUP_FIX = (
    "run under a systemd user manager (`loginctl enable-linger`, and Delegate=cpu memory pids in "
    "user@.service), in a cgroup that you own, or as root"
)
_STAND_INS = {
    "memory": f"memory is sampled every {sampling.INTERVAL:g} s, so a burst can pass the cap, "
    "and kernel memory and scratch files are not counted",
    "cpu": "CPU is not capped",
}

_LEAST = {"pids": 8, "open-files": 16}  # What init and the probes need for themselves.

release = cgroups.release


class Caps:
    """Call `add` on the root of the tree before it forks. The attributes are set from then on."""

    def __init__(self, limits: Limits, run_id: str, run_dir: str) -> None:
        self.kind = "rlimits and supervision"
        self.weaker: list[str] = []
        self.rlimits = {"open_files": limits.open_files}  # For `apply_rlimits`, in init.
        self.freezer_state: str | None = None  # Under v1, a frozen tree dies only once thawed.
        self._limits, self._id, self._dir = limits, run_id, run_dir
        self._root = 0
        self._cgroup: cgroups.Cgroup | None = None
        self._sampler: sampling.Sampler | None = None

    def add(self, pid: int) -> None:
        limits, self._root = self._limits, pid
        for cap, least in _LEAST.items():
            if getattr(limits, cap.replace("-", "_")) < least:
                cause = f"process.limits.{cap} is too low for a sandbox to start"
                raise SandboxError(cause, f"give at least {least}")
        # A CPU cap of the whole machine or more cannot bind.
        needed = {"memory", "pids"} | ({"cpu"} if limits.cpu < (os.cpu_count() or 1) else set())
        try:
            if cgroup := cgroups.create(self._id, self._dir, pid, needed):
                self._cgroup, self.kind = cgroup, cgroup.kind
                cgroup.limit(limits)
                cgroup.add(pid)
                if cgroup.v1 and "freezer" in cgroup.paths:
                    self.freezer_state = f"{cgroup.paths['freezer']}/freezer.state"
        except OSError as error:
            raise SandboxError(f"cannot set up the sandbox's cgroup: {error}", CGROUP_FIX) from None
        missing = needed.difference(cgroup.paths if cgroup else ())
        if "cpu" in missing and "cpu" in limits.written:
            raise SandboxError(
                f"the policy sets cpu: {limits.cpu:g}, and there is no cpu cgroup to enforce it",
                f"remove that limit, or {CGROUP_FIX}",
            )
        if "pids" in missing:  # Never beside a cgroup, which would not see the refusal to count it.
            self.rlimits["pids"] = limits.pids
        if missing - {"cpu"}:
            if not os.path.exists(f"/proc/self/task/{os.getpid()}/children"):
                raise SandboxError(
                    "no cgroup, and no CONFIG_PROC_CHILDREN to do without", CGROUP_FIX
                )
            self._sampler = sampling.Sampler(pid, limits, missing)
            self._sampler.start()
        if notes := [note for name, note in _STAND_INS.items() if name in missing]:
            self.weaker = [f"no cgroup for {', '.join(sorted(missing))}: {'; '.join(notes)}"]

    def hit(self) -> list[str]:
        """A sentence for each cap that the tree has run into. Ask before the tree is destroyed."""
        names = self._cgroup.hit() if self._cgroup else []
        if self._sampler:
            if self._sampler.failure:
                raise SandboxError(self._sampler.failure, CGROUP_FIX)
            self._sampler.sample()
            names += sorted(self._sampler.hit)
        return [describe(name, self._limits) for name in names]

    def freeze(self) -> None:
        if self._cgroup and "freezer" in self._cgroup.paths:
            self._cgroup.freeze()
        # Not for long: processes that keep continuing each other can put this off for ever.
        elif not cgroups.wait_until(lambda: sampling.stop_tree(self._root), 5):
            raise SandboxError("the sandbox's processes did not stop")

    def thaw(self) -> None:
        if self._cgroup and "freezer" in self._cgroup.paths:
            self._cgroup.thaw()
        else:
            sampling.continue_tree(self._root)

    def processes(self) -> list[dict[str, Any]]:
        """The tree, for evidence. It has no environments, and pids are the host's."""
        if self._cgroup:
            tasks = [task for task in map(read_task, self._cgroup.pids()) if task]
        else:
            tasks = sampling.descendants(self._root)
        return [{**task._asdict(), "argv": command_line(task.pid)} for task in tasks]

    def remove(self) -> None:
        """Kill what is in the cgroup, frozen or not, and remove it.

        Kill the root first and wait for it afterwards: under cgroup v1 it cannot die while frozen.
        """
        if self._sampler:
            self._sampler.stop()
        self._cgroup = self._sampler = None
        release(self._dir)


def describe(cap: str, limits: Limits) -> str:
    """What to tell the user about a cap that was reached. `cap` is spelt as in a policy."""
    value, effect = {
        "cpu": (f"{limits.cpu:g}", "the command was slowed"),
        "memory": (_size(limits.memory), "a process was killed"),
        "pids": (str(limits.pids), "no more processes or threads could start"),
        "scratch": (_size(limits.scratch), "the private temporary space is full"),
        "time": (f"{limits.time:g}s", "the command was killed"),
    }[cap]
    return f"the {cap} cap was reached (process.limits.{cap}: {value}): {effect}"


def _size(count: int) -> str:
    return f"{count / GIB:g}GiB" if count >= GIB else f"{count / MIB:g}MiB"
