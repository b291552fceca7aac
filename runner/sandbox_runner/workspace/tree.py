"""One sandbox's files: the host's confinement of them, over any copies, image or snapshot."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import ExitStack
from typing import TYPE_CHECKING

from sandbox_policy.sealed import Policy
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import rundir, store
from sandbox_runner.host.files import Files
from sandbox_runner.plan import layout
from sandbox_runner.plan.mounts import Mount

if TYPE_CHECKING:
    from sandbox_runner.workspace.layers import Layers
    from sandbox_runner.workspace.snapshot import Snapshot


class Tree(Files):
    def __init__(
        self,
        policy: Policy,
        *,
        protect: Iterable[str] = (),
        copy_on_write: bool = False,
        run_dir: str,
        snapshot: Snapshot | None = None,
        keep_in: str = "",
    ) -> None:
        """Plan the root for `policy`. The sandbox never sees the files in `protect`."""
        rundir.sweep_in(os.path.join(rundir.state_directory(), store.LAYERS))
        self._snapshot, self._keep_in = snapshot, keep_in
        self._made: Layers | None = None
        self._used = ExitStack()
        with ExitStack() as undo:
            try:
                super().__init__(policy, run_dir)
                undo.callback(self.close)
                self._build(protect, copy_on_write, snapshot)
            except OSError as error:
                raise SandboxError(f"cannot plan the sandbox's files: {error}") from None
            undo.pop_all()

    def snapshot(self) -> Snapshot:
        """Copy the private and copy-on-write places. The sandbox must be frozen."""
        from sandbox_runner.workspace.snapshot import take  # noqa: PLC0415

        return take(self, self._layers().shared)

    def close(self) -> None:
        """Free everything, and so drop every layer that is not in `keep_in`."""
        super().close()
        if self._made:
            self._made.close()
        self._used.close()

    def _build(self, protect: Iterable[str], copy_on_write: bool, start: Snapshot | None) -> None:
        wanted = self.policy.filesystem
        if start:
            self._layers()  # It keeps the snapshot's files from being swept.
            self.started = start.started
        if wanted.image or wanted.rootfs:
            from sandbox_runner.workspace.base import root  # noqa: PLC0415

            self.root = root(self, self._layers(), start.above if start else (), self._used)
        self.guard(protect, [start.view("workspace"), start.view("scratch")] if start else [])
        steps = layout.private(self.grants, wanted, self.home, start.scratch if start else {})
        if wanted.home:
            from sandbox_runner.host import uses  # noqa: PLC0415

            source = self._used.enter_context(uses.home(wanted.home, self.grants.workdir))
            # A rebuilt sandbox must start again from the first files.
            rebuilt = "rebuild" in self.policy.on_violation
            steps.append(Mount("overlay" if rebuilt else "bind", self.home, source, writable=True))
        copied = {path for path, write in self.grants.rights.items() if write and copy_on_write}
        steps += self.granted(copied.union(start.workspace if start else ()))
        self.arrange([self._layers().overlay(s) if s.kind == "overlay" else s for s in steps])
        if start:
            start.check(self)

    def _layers(self) -> Layers:
        from sandbox_runner.workspace.layers import Layers  # noqa: PLC0415

        self._made = self._made or Layers(self.uppers, self._snapshot, self._keep_in)
        return self._made
