"""Read a stack of overlay layers as the one layer that would have the same effect."""

import errno
import os
import stat
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sandbox_runner.host import paths

OPAQUE = "user.overlay.opaque"


class Entry(NamedTuple):
    path: str  # From the layers' top, which is "". The others start with a slash.
    source: str  # In the newest layer that has it.
    status: os.stat_result
    opaque: bool  # A directory through which nothing below the stack shows.

    @property
    def is_whiteout(self) -> bool:
        """It removes what is below. So does a socket, which is of no use without its process."""
        return stat.S_ISCHR(self.status.st_mode) or stat.S_ISSOCK(self.status.st_mode)


def entries(layers: Sequence[str]) -> Iterator[Entry]:
    """Each directory comes before all that it holds. `layers` are oldest first, and at rest."""
    todo = [("", list(reversed(layers)))]
    while todo:
        path, sources = todo.pop()
        if len(os.fsencode(sources[0])) > paths.LONGEST:
            raise OSError(errno.ENAMETOOLONG, "a path is too long", path[:200])
        merged, opaque = _merged(sources)
        yield Entry(path, sources[0], os.lstat(sources[0]), opaque and bool(path))
        below: dict[str, list[str]] = {}
        for directory in merged:
            for name in os.listdir(directory):
                below.setdefault(name, []).append(f"{directory}/{name}")
        todo += [(f"{path}/{name}", below[name]) for name in sorted(below, reverse=True)]


def _merged(sources: list[str]) -> tuple[list[str], bool]:
    """The directories whose entries show, and whether they end at something that hides the rest."""
    merged: list[str] = []
    for source in sources:
        if not stat.S_ISDIR(os.lstat(source).st_mode):
            return merged, bool(merged)
        merged.append(source)
        if OPAQUE in os.listxattr(source) and os.getxattr(source, OPAQUE) == b"y":
            return merged, True
    return merged, False
