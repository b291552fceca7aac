"""Copy-on-write layers: the command writes to them, and the host's files stay as they are."""

import os
import stat
from collections.abc import Mapping

from sandbox_runner.errors import SandboxError
from sandbox_runner.host import paths, store
from sandbox_runner.plan.mounts import Mount
from sandbox_runner.workspace.snapshot import Snapshot, copy


class Layers:
    """The writable layers of one sandbox."""

    def __init__(self, copy_on_write: bool, snapshot: Snapshot | None) -> None:
        if snapshot and not snapshot.leases:
            raise SandboxError("that snapshot is closed", "close it after the last start from it")
        self.uppers: dict[str, str] = {}  # Host path: the directory, or file, that holds changes.
        self.shared = [store.Lease(lease.path) for lease in snapshot.leases] if snapshot else []
        self.seeds: Mapping[str, str] = snapshot.workspace if snapshot else {}
        self._copy_on_write = copy_on_write
        self._lease: store.Lease | None = None
        self._count = 0

    def mount(self, path: str, writable: bool) -> Mount | None:
        """The copy-on-write mount of a grant, or None if it is shared with the host."""
        if not (self._copy_on_write and writable) and path not in self.seeds:
            return None
        return self.overlay(path, path, writable)

    def overlay(self, source: str, path: str, writable: bool = True) -> Mount:
        layer = self.new()
        upper = self.uppers[source] = f"{layer}/upper"
        if not paths.is_directory(source):
            copy(self.seeds.get(source, source), upper)
            return Mount("bind", path, upper, writable)
        if source in self.seeds:
            copy(self.seeds[source], upper)
        else:
            os.mkdir(upper)
            os.chmod(upper, stat.S_IMODE(os.stat(source).st_mode) & 0o2777 | 0o700)
        return Mount("overlay", path, source, writable, layer=layer)

    def new(self) -> str:
        self._lease = self._lease or store.Lease()
        self._count += 1
        layer = f"{self._lease.path}/{self._count}"
        os.makedirs(f"{layer}/work", 0o700)
        try:
            os.setxattr(layer, "user.sandbox", b"")
        except OSError:
            raise SandboxError(
                f"{layer} cannot hold a copy-on-write layer: its filesystem has no user attributes",
                "set XDG_STATE_HOME to a directory on a local disk",
            ) from None
        return layer

    def close(self) -> None:
        for lease in filter(None, [self._lease, *self.shared]):
            lease.release()
        self.uppers.clear()
