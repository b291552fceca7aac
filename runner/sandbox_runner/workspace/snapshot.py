"""A copy of what one sandbox has written, for other sandboxes to start from."""

import os

from sandbox_runner.errors import SandboxError
from sandbox_runner.host import store, tools


class Snapshot:
    """What a sandbox had written in its private places. Other sandboxes can start from it."""

    def __init__(self, base: str, started: int) -> None:
        self.base = base  # The unpacked image, if there was one.
        self.started = started  # When the host's files were first seen.
        self.above: tuple[str, ...] = ()  # The image's layers, oldest first.
        self.workspace: dict[str, str] = {}  # Grant: its changes.
        self.scratch: dict[str, str] = {}
        self.leases = [store.Lease()]

    def view(self, part: str) -> str:
        """The folder that holds the copies of one `part`, each at the path that it has inside."""
        return f"{self.leases[0].path}/{part}"

    def keep(self, source: str, part: str, at: str = "", fd: int | None = None) -> str:
        """Copy `source`, which may be relative to `fd`, and return the copy's path."""
        target = self.view(part) + at
        os.makedirs(os.path.dirname(target), exist_ok=True)
        copy(source if fd is None else f"/proc/self/fd/{fd}/{source}", target, fd)
        return target

    def close(self) -> None:
        """Free its disk space, once the sandboxes that started from it have ended too."""
        while self.leases:
            self.leases.pop().release()

    def __enter__(self) -> "Snapshot":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def copy(source: str, target: str, fd: int | None = None) -> None:
    """cp follows no link, and keeps holes, whiteouts and the marks of opaque directories."""
    argv = ["cp", "-dRT", "--reflink=auto", "--preserve=mode,timestamps,links,xattr", "--"]
    try:
        tools.run([*argv, source, target], "copy a layer", fds=() if fd is None else (fd,))
    except SandboxError as error:
        fix = "make that file readable by its owner, or free space in the state directory"
        raise SandboxError(error.cause, error.fix or fix) from None
