"""A copy of what one sandbox has written, for other sandboxes to start from."""

import os

from sandbox_runner.filesystem import store, tools


class Snapshot:
    """What a sandbox had written in its private places. Other sandboxes can start from it."""

    def __init__(self, base: str, started: int) -> None:
        self.base = base  # The unpacked image, if there was one.
        self.started = started  # When the host's files were first seen.
        self.above: tuple[str, ...] = ()  # The image's layers, oldest first.
        self.workspace: dict[str, str] = {}  # Grant: its changes.
        self.scratch: dict[str, str] = {}
        self.leases = [store.Lease()]
        self._count = 0

    @property
    def view(self) -> str:
        """Holds the changes to each grant at that grant's own path."""
        return f"{self.leases[0].path}/view"

    def keep(self, source: str, fd: int | None = None, at: str = "") -> str:
        """Copy `source` into the snapshot, and return the copy's path."""
        self._count += 1
        target = self.view + at if at else f"{self.leases[0].path}/{self._count}"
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
    tools.run([*argv, source, target], "copy a layer", fds=() if fd is None else (fd,))
