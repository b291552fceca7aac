"""Copy-on-write layers: the command writes to them, and the host's files stay as they are."""

import os
import stat
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import TYPE_CHECKING

from sandbox_gateway.link.events import Event
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import paths, store
from sandbox_runner.host.files import Files
from sandbox_runner.host.rundir import Lease
from sandbox_runner.plan.mounts import Mount
from sandbox_runner.workspace import generated
from sandbox_runner.workspace.snapshot import Snapshot, copy, take

if TYPE_CHECKING:
    from sandbox_runner.host.renames import Renames
    from sandbox_runner.workspace.disk import Disk

_TMPFS_HAS_ATTRIBUTES = (6, 6)


class Layers:
    """The writable layers of one sandbox, over those of the snapshot that it starts from."""

    def __init__(self, files: Files, start: Snapshot | None, keep_in: str) -> None:
        """The copies of host paths go in `keep_in`, or without one, end with the sandbox."""
        self._files, self._start, self._keep_in = files, start, keep_in
        self._lease: Lease | None = None
        self._count = 0
        self._renames: Renames | None = None
        self._generated: generated.Marks = {}
        # A guest's renames do not come to us, so it gets a copy of what it can.
        self._in_guest = files.policy.runtime != "namespaces"
        self._shared = start.share() if start else []
        files.started = start.started if start else files.started
        self.disk: Disk | None = None

    def add_disk(self) -> None:
        from sandbox_runner.workspace import disk  # noqa: PLC0415

        self.disk = disk.Disk(self._files.policy, self.new())

    def overlay(self, step: Mount) -> Mount:
        """Give a planned overlay its layer. A single file is copied instead."""
        source, start = step.source, self._start
        seeds = start.workspace.get(source, ()) if start else ()
        newest, owners = seeds[-1] if seeds else source, bool(start and start.owners)
        layer = self.new(self._keep_in)
        upper = self._files.uppers[source] = f"{layer}/upper"
        if not paths.is_directory(source):
            copy(newest, upper, owners=owners)
            return step._replace(kind="bind", source=upper)
        if seeds and self._in_guest:
            copy(newest, upper, owners=owners)
            return step._replace(layer=layer, above=seeds[:-1])
        os.mkdir(upper)
        os.chmod(upper, stat.S_IMODE(os.lstat(newest).st_mode) & 0o2777 | 0o700)
        return step._replace(layer=layer, above=seeds)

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

    def arranged(self) -> "Renames | None":
        """Settle the private places. Return what the filter's renames must go to, if anything."""
        files = self._files
        if self._start:
            self._start.check(files)
        files.mounts = [self._private(s) if s.kind == "scratch" else s for s in files.mounts]
        layered = [s for s in files.mounts if s.writable and (s.above or s is files.root)]
        if layered and not self._in_guest:
            from sandbox_runner.host import renames  # noqa: PLC0415

            self._renames = renames.Renames(layered, files.inside)
        return self._renames

    def built(self) -> dict[int, Callable[[], Iterable[Event]]]:
        """Call this before any command runs. It returns what `Files.watch` does."""
        if (root := self._files.root) and root.kind == "overlay":
            self._generated = generated.marks(*self._written(root))
        return self.disk.watch(self._files.inside()) if self.disk else {}

    def snapshot(self) -> Snapshot:
        with self._renames.lifting if self._renames else nullcontext():
            return take(self._files, self._shared, self._written, self._generated)

    def stop(self) -> None:
        """End all that uses the sandbox's namespaces."""
        if self._renames:
            self._renames.close()
        if self.disk:
            self.disk.close()

    def close(self) -> None:
        for lease in filter(None, [self._lease, *self._shared]):
            lease.release()
        self._files.uppers.clear()

    def _private(self, step: Mount) -> Mount:
        name = "~" if step.path == self._files.home else step.path
        seeds = self._start.scratch.get(name, ()) if self._start else ()
        on_disk = bool(self.disk) and step.path != "/dev/shm"
        if len(seeds) == 1 and not on_disk and (self._in_guest or not tmpfs_takes_layers()):
            return step._replace(source=seeds[0])
        return step._replace(above=seeds, on_disk=on_disk)

    def _written(self, step: Mount) -> tuple[str, int | None]:
        """Where `enter` has put the writes to a private place: a path, and what it starts from."""
        if step.layer:
            return f"{step.layer}/upper", None
        is_layer = step.kind == "overlay" or step.above or step.on_disk
        place = step.path.replace("/", "-") + ("/upper" if is_layer else "")
        return place, self.disk.fd if self.disk and step.on_disk else self._files.scratch()


def tmpfs_takes_layers() -> bool:
    major, minor = os.uname().release.replace("-", ".").split(".")[:2]
    return (int(major), int(minor.rstrip("+"))) >= _TMPFS_HAS_ATTRIBUTES
