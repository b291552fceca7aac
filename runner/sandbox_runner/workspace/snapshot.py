"""A copy of what one sandbox has written, for other sandboxes to start from."""

import os
import posixpath
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import TYPE_CHECKING

from sandbox_policy.paths import within
from sandbox_policy.sealed import GIB, MIB
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import ranges, tools
from sandbox_runner.host.files import Files
from sandbox_runner.host.rundir import Lease
from sandbox_runner.plan.mounts import Mount
from sandbox_runner.workspace import generated, image
from sandbox_runner.workspace.contents import Contents

if TYPE_CHECKING:
    from sandbox_runner.workspace.since import Changed

_DEEPEST = 16  # Each layer costs a mount at every start, and a lookup for every file.


class Snapshot(Contents, AbstractContextManager["Snapshot"]):
    """What a sandbox had written in its private places. Other sandboxes can start from it."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it to one file, for `load`. The image is named there, and is not included."""
        from sandbox_runner.workspace import saved  # noqa: PLC0415

        saved.save(self._open(), os.fspath(path))

    @staticmethod
    def load(path: str | os.PathLike[str], *, max_bytes: int = 64 * GIB) -> "Snapshot":
        """Read what `save` wrote, into at most `max_bytes` of the state directory."""
        from sandbox_runner.workspace import saved  # noqa: PLC0415

        with _new(time.time_ns(), owners=False) as snapshot:
            saved.load(snapshot, os.fspath(path), max_bytes)
        return snapshot

    def changes(self, under: str = "/") -> "list[Changed]":
        """Each path that differs from the image's, in its content, mode or owner."""
        from sandbox_runner.workspace import since  # noqa: PLC0415

        return since.listed(self._open(), _folder(under))

    def diff(self, under: str = "/", *, max_bytes: int = 100 * MIB) -> bytes:
        """The files and links among those, as a patch for `git apply` in the folder `under`."""
        from sandbox_runner.workspace import since  # noqa: PLC0415

        return since.as_patch(self._open(), _folder(under), max_bytes)

    def close(self) -> None:
        """Free its disk space, once the sandboxes that started from it have ended too."""
        while self.leases:
            self.leases.pop().release()

    def __exit__(self, *_: object) -> None:
        self.close()

    def share(self) -> list[Lease]:
        """These keep its files for a sandbox, though it is closed."""
        return [Lease(lease.path) for lease in self._open().leases]

    def check(self, files: Files) -> None:
        """Raise unless `files` can show all that this has."""
        if self.image_id != _image_id(files):
            taken = f"the image {self.image} ({self.image_id})" if self.image_id else "no image"
            raise SandboxError(
                f"the snapshot was taken on {taken}, and this policy starts from another",
                "use the same image",
            )
        if self.owners != files.policy.process.root:
            raise SandboxError(
                f"the snapshot was taken with{'' if self.owners else 'out'} `process.user: root`",
                "use the same process.user",
            )
        for path in self.workspace.keys() - files.uppers.keys():
            if any(within(grant, path) or within(path, grant) for grant in files.grants.rights):
                raise SandboxError(
                    f"the snapshot has changes to {path}, which this policy does not grant whole",
                    "list it under read or write, and hide parts of it with absent",
                )

    def _open(self) -> "Snapshot":
        if not self.leases:
            raise SandboxError("that snapshot is closed", "close it after its last use")
        return self


def take(
    files: Files,
    shared: list[Lease],
    written: Callable[[Mount], tuple[str, int | None]],
    ours: generated.Marks,
) -> Snapshot:
    """`shared` has the layers that the sandbox started from, and `written` finds its own."""
    if files.policy.runtime == "microvm":
        raise SandboxError(
            "runtime: microvm cannot take a snapshot: /tmp and the home are in the guest",
            "use runtime: namespaces or gvisor",
        )
    if files.scratch() is None:
        raise SandboxError("there is no sandbox to take a snapshot of")

    def keep(source: str, fd: int | None, target: str) -> str:
        copy(source if fd is None else f"/proc/self/fd/{fd}/{source}", target, fd, new.owners)
        return target

    with _new(files.started, files.policy.process.root) as new:
        new.image, new.image_id = files.policy.filesystem.image or "", _image_id(files)
        new.home = files.home
        if any(step.above for step in files.mounts):
            new.leases += [Lease(lease.path) for lease in shared]
        if files.root and new.image_id:
            new.above = (*files.root.above, keep(*written(files.root), new.place("image")))
            generated.leave_out(ours, *written(files.root), new.above[-1])
        for step in (step for step in files.mounts if step.kind == "scratch"):
            layers = (*step.above, keep(*written(step), new.place("scratch", step.path)))
            with suppress(OSError):
                os.rmdir(layers[-1])
                layers = step.above
            if layers:
                new.scratch["~" if step.path == files.home else step.path] = layers
        below = {step.source: step.above for step in files.mounts if step.kind == "overlay"}
        for path, upper in files.uppers.items():
            newest = keep(upper, None, new.place("workspace", path))
            new.workspace[path] = (*below.get(path, ()), newest)
    return _flattened(new) if len(new.leases) > _DEEPEST else new


def _flattened(deep: Snapshot) -> Snapshot:
    with deep:
        deep.save(path := deep.place("saved"))
        flat = Snapshot.load(path, max_bytes=1 << 62)
    flat.started = deep.started
    return flat


@contextmanager
def _new(started: int, owners: bool) -> Iterator[Snapshot]:
    """It is closed if the block fails."""
    snapshot = Snapshot(started, owners)
    try:
        yield snapshot
    except BaseException:
        snapshot.close()
        raise


def _image_id(files: Files) -> str:
    return image.identity(files.root.source) if files.root and files.policy.filesystem.image else ""


def _folder(path: str) -> str:
    return "/" + posixpath.normpath(f"/{path}").lstrip("/")


def copy(source: str, target: str, fd: int | None = None, owners: bool = False) -> None:
    """cp follows no link, and keeps holes, whiteouts and the marks of opaque directories."""
    kept = "mode,timestamps,links,xattr" + (",ownership" if owners else "")
    argv = ["cp", "-dRT", "--reflink=auto", f"--preserve={kept}", "--"]
    run = ranges.run_over if owners else tools.run
    try:
        run([*argv, source, target], "copy a layer", fds=() if fd is None else (fd,))
    except SandboxError as error:
        fix = "make that file readable by its owner, or free space in the state directory"
        raise SandboxError(error.cause, error.fix or fix) from None
