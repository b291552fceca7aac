"""Keep a whole process tree within the policy's caps, and say which of them it ran into."""

import os
from typing import TYPE_CHECKING, Any

from sandbox_policy.sealed import Limits
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import cgroups
from sandbox_runner.inside.processes import command_line, read_task
from sandbox_runner.inside.steps import step
from sandbox_runner.plan.limits import CGROUP_FIX as CGROUP_FIX
from sandbox_runner.plan.limits import controllers, rlimits, weaker
from sandbox_runner.plan.limits import describe as describe

if TYPE_CHECKING:
    from sandbox_runner.host.sampling import Sampler

release = cgroups.release


class Caps:
    """Call `add` on the root of the tree before it forks. The attributes are set from then on."""

    def __init__(self, limits: Limits, run_id: str, run_dir: str) -> None:
        self.kind = "rlimits and supervision"
        self.weaker: list[str] = []
        self.lent: set[str] = set()  # The controllers in which the tree has a cgroup.
        self.rlimits = rlimits(limits, set())  # For `apply_rlimits`, in init.
        self.freezer_state: str | None = None  # Under v1, a frozen tree dies only once thawed.
        self.entrances: list[str] = []
        self._limits, self._id, self._dir = limits, run_id, run_dir
        self._root = 0
        self._cgroup: cgroups.Cgroup | None = None
        self._sampler: Sampler | None = None

    def add(self, pid: int, joins: bool = False) -> None:
        """With `joins`, the process has one thread, and will itself go through `entrances`."""
        limits, self._root = self._limits, pid
        needed = controllers(limits, os.cpu_count() or 1)
        with step("set up the sandbox's cgroup", CGROUP_FIX):
            if cgroup := cgroups.create(self._id, self._dir, pid, needed):
                self._cgroup, self.kind = cgroup, cgroup.kind
                cgroup.limit(limits)
                self.entrances = cgroup.entrances() if joins else []
                if not self.entrances:
                    cgroup.add(pid)
                if cgroup.v1 and "freezer" in cgroup.paths:
                    self.freezer_state = f"{cgroup.paths['freezer']}/freezer.state"
        self.lent = set(cgroup.paths if cgroup else ())
        missing = needed - self.lent
        self.weaker, self.rlimits = weaker(limits, missing), rlimits(limits, missing)
        if missing - {"cpu"}:
            if not os.path.exists(f"/proc/self/task/{os.getpid()}/children"):
                raise SandboxError(
                    "no cgroup, and no CONFIG_PROC_CHILDREN to do without", CGROUP_FIX
                )
            from sandbox_runner.host import sampling  # noqa: PLC0415

            self._sampler = sampling.Sampler(pid, limits, missing)

    def hit(self) -> dict[str, int]:
        """A sentence for each cap that was reached, with 1, or with the kills for memory."""
        names = self._cgroup.hit() if self._cgroup else {}
        if self._sampler:
            if self._sampler.failure:
                raise SandboxError(self._sampler.failure, CGROUP_FIX)
            self._sampler.sample()
            names |= self._sampler.hit
        return {describe(it, self._limits): names[it] if it == "memory" else 1 for it in names}

    def freeze(self) -> None:
        if self._cgroup and "freezer" in self._cgroup.paths:
            self._cgroup.freeze()
            return
        from sandbox_runner.host import sampling  # noqa: PLC0415

        # Not for long: processes that keep continuing each other can put this off for ever.
        if not cgroups.wait_until(lambda: sampling.stop_tree(self._root), 5):
            raise SandboxError("the sandbox's processes did not stop")

    def thaw(self) -> None:
        if self._cgroup and "freezer" in self._cgroup.paths:
            self._cgroup.thaw()
        else:
            from sandbox_runner.host import sampling  # noqa: PLC0415

            sampling.continue_tree(self._root)

    def processes(self) -> list[dict[str, Any]]:
        """The tree, for evidence. It has no environments, and pids are the host's."""
        if self._cgroup:
            tasks = [task for task in map(read_task, self._cgroup.pids()) if task]
        else:
            from sandbox_runner.host import sampling  # noqa: PLC0415

            tasks = sampling.descendants(self._root)
        return [{**task._asdict(), "argv": command_line(task.pid)} for task in tasks]

    def remove(self) -> None:
        """Kill what is in the cgroup, frozen or not, and remove it.

        Kill the root first and wait for it afterwards: under cgroup v1 it cannot die while frozen.
        """
        if self._sampler:
            self._sampler.stop()
        if self._cgroup:
            self._cgroup.close()
        self._cgroup = self._sampler = None
        release(self._dir)
