"""One sandbox's files: the host's confinement of them, over any copies, image or snapshot."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from sandbox_policy.sealed import Policy
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import rundir, store
from sandbox_runner.host.files import Files
from sandbox_runner.plan import layout
from sandbox_runner.plan.mounts import Mount

if TYPE_CHECKING:
    from sandbox_gateway.link.events import Event
    from sandbox_runner.host.renames import Renames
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
        self.renames: Renames | None = None
        self._used = ExitStack()
        with ExitStack() as undo:
            try:
                super().__init__(policy, run_dir)
                undo.callback(self.close)
                self._build(protect, copy_on_write, snapshot)
            except OSError as error:
                raise SandboxError(f"cannot plan the sandbox's files: {error}") from None
            undo.pop_all()

    def handoff(self, host_ids: tuple[int, int] | None = None) -> tuple[dict[str, Any], list[int]]:
        message, fds = super().handoff(host_ids)
        if self._made and self._made.disk:
            self.weaker += self._made.disk.hand_off(message, fds, host_ids)
        return message, fds

    def watch(self) -> Mapping[int, Callable[[], Iterable[Event]]]:
        return {**super().watch(), **(self._made.built() if self._made else {})}

    def disk_is_full(self) -> bool:
        return bool(self._made and self._made.disk and self._made.disk.is_full())

    def snapshot(self) -> Snapshot:
        """Copy the private and copy-on-write places. The sandbox must be frozen."""
        return self._layers().snapshot()

    def close(self) -> None:
        """Free everything, and so drop every layer that is not in `keep_in`."""
        if self._made:
            self._made.stop()
        super().close()
        if self._made:
            self._made.close()
        self._used.close()

    def _build(self, protect: Iterable[str], copy_on_write: bool, start: Snapshot | None) -> None:
        wanted = self.policy.filesystem
        if start:
            self._layers()  # It keeps the snapshot's files from being swept.
        if self.policy.process.limits.disk:
            self._layers().add_disk()
        if wanted.image or wanted.rootfs:
            from sandbox_runner.workspace.base import root  # noqa: PLC0415

            self.root = root(self, self._layers(), start.above if start else (), self._used)
        self.guard(protect, start.views() if start else [])
        steps = layout.private(self.grants, wanted, self.home)
        if wanted.home:
            source = self._lasting_home(wanted.home)
            # A rebuilt sandbox must start again from the first files.
            rebuilt = "rebuild" in self.policy.on_violation
            steps.append(Mount("overlay" if rebuilt else "bind", self.home, source, writable=True))
        copied = {path for path, write in self.grants.rights.items() if write and copy_on_write}
        steps += self.granted(copied.union(start.workspace if start else ()))
        self.arrange([self._layers().overlay(s) if s.kind == "overlay" else s for s in steps])
        if self._made:
            self.renames = self._made.arranged()

    def _lasting_home(self, name: str) -> str:
        from sandbox_runner.host import uses  # noqa: PLC0415

        return self._used.enter_context(uses.home(name, self.grants.workdir))

    def _layers(self) -> Layers:
        from sandbox_runner.workspace.layers import Layers  # noqa: PLC0415

        self._made = self._made or Layers(self, self._snapshot, self._keep_in)
        return self._made
