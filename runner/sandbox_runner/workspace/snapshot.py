"""A copy of what one sandbox has written, for other sandboxes to start from."""

import os
from contextlib import AbstractContextManager

from sandbox_policy.paths import within
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import ranges, store, tools
from sandbox_runner.host.files import Files
from sandbox_runner.host.rundir import Lease


class Snapshot(AbstractContextManager["Snapshot"]):
    """What a sandbox had written in its private places. Other sandboxes can start from it."""

    def __init__(self, base: str, started: int, owners: bool = False) -> None:
        self.owners = owners  # Whether its files keep them, as under `process.user: root`.
        self.base = base  # The unpacked image, if there was one.
        self.started = started  # When the host's files were first seen.
        self.above: tuple[str, ...] = ()  # The image's layers, oldest first.
        self.workspace: dict[str, str] = {}  # Grant: its changes.
        self.scratch: dict[str, str] = {}  # The home is `~`, as its path depends on the policy.
        self.leases = [store.new_layers()]

    def view(self, part: str) -> str:
        """The folder that holds the copies of one `part`, each at the path that it has inside."""
        return f"{self.leases[0].path}/{part}"

    def keep(self, source: str, part: str, at: str = "", fd: int | None = None) -> str:
        """Copy `source`, which may be relative to `fd`, and return the copy's path."""
        target = self.view(part) + at
        os.makedirs(os.path.dirname(target), exist_ok=True)
        copy(source if fd is None else f"/proc/self/fd/{fd}/{source}", target, fd, self.owners)
        return target

    def check(self, files: Files) -> None:
        """Raise unless `files` can show all that this has."""
        image = files.root.source if files.root and files.policy.filesystem.image else ""
        if self.base != image:
            raise SandboxError("the snapshot was taken on another image", "use the same image")
        for path in self.workspace.keys() - files.uppers.keys():
            if any(within(grant, path) or within(path, grant) for grant in files.grants.rights):
                raise SandboxError(
                    f"the snapshot has changes to {path}, which this policy does not grant whole",
                    "list it under read or write, and hide parts of it with absent",
                )

    def close(self) -> None:
        """Free its disk space, once the sandboxes that started from it have ended too."""
        while self.leases:
            self.leases.pop().release()

    def __exit__(self, *_: object) -> None:
        self.close()


def take(files: Files, shared: list[Lease]) -> Snapshot:
    if files.policy.runtime == "microvm":
        raise SandboxError(
            "runtime: microvm cannot take a snapshot: /tmp and the home are in the guest",
            "use runtime: namespaces or gvisor",
        )
    if (scratch := files.scratch()) is None:
        raise SandboxError("there is no sandbox to take a snapshot of")
    root = files.root if files.root and files.root.kind == "overlay" else None
    snapshot = Snapshot(root.source if root else "", files.started, files.policy.process.root)
    try:
        if root:
            snapshot.leases += [Lease(lease.path) for lease in shared]
            source, fd = (root.layer, None) if root.layer else ("image", scratch)
            snapshot.above = (*root.above, snapshot.keep(f"{source}/upper", "image", fd=fd))
        for step in files.mounts:
            if step.kind == "scratch":
                copy = snapshot.keep(step.path.replace("/", "-"), "scratch", step.path, scratch)
                snapshot.scratch["~" if step.path == files.home else step.path] = copy
        for path, upper in files.uppers.items():
            snapshot.workspace[path] = snapshot.keep(upper, "workspace", path)
    except BaseException:
        snapshot.close()
        raise
    return snapshot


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
