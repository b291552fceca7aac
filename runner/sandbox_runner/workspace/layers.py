"""Copy-on-write layers: the command writes to them, and the host's files stay as they are."""

import os
import stat
from collections.abc import Mapping

from sandbox_runner.errors import SandboxError
from sandbox_runner.host import paths, store
from sandbox_runner.host.rundir import Lease
from sandbox_runner.plan.mounts import Mount
from sandbox_runner.workspace.snapshot import Snapshot, copy


class Layers:
    """The writable layers of one sandbox."""

    def __init__(self, uppers: dict[str, str], snapshot: Snapshot | None, keep_in: str) -> None:
        """The copies of host paths go in `keep_in`, or without one, end with the sandbox."""
        if snapshot and not snapshot.leases:
            raise SandboxError("that snapshot is closed", "close it after the last start from it")
        self.uppers, self._keep_in = uppers, keep_in
        self.shared = [Lease(lease.path) for lease in snapshot.leases] if snapshot else []
        self.seeds: Mapping[str, str] = snapshot.workspace if snapshot else {}
        self._owners = bool(snapshot and snapshot.owners)
        self._lease: Lease | None = None
        self._count = 0

    def overlay(self, step: Mount) -> Mount:
        """Give a planned overlay its layer. A single file is copied instead."""
        source = step.source
        layer = self.new(self._keep_in)
        upper = self.uppers[source] = f"{layer}/upper"
        if not paths.is_directory(source):
            copy(self.seeds.get(source, source), upper, owners=self._owners)
            return step._replace(kind="bind", source=upper)
        if source in self.seeds:
            copy(self.seeds[source], upper, owners=self._owners)
        else:
            os.mkdir(upper)
            os.chmod(upper, stat.S_IMODE(os.stat(source).st_mode) & 0o2777 | 0o700)
        return step._replace(layer=layer)

    def new(self, parent: str = "") -> str:
        if not parent:
            self._lease = self._lease or store.new_layers()
            parent = self._lease.path
        self._count += 1
        layer = f"{parent}/{self._count}"
        os.makedirs(f"{layer}/work", 0o700)
        try:
            os.setxattr(layer, "user.sandbox", b"")
        except OSError:
            raise SandboxError(
                f"{layer} cannot take a copy-on-write layer: its filesystem has no user attributes",
                "set XDG_STATE_HOME to a directory on a local disk",
            ) from None
        return layer

    def close(self) -> None:
        for lease in filter(None, [self._lease, *self.shared]):
            lease.release()
        self.uppers.clear()
