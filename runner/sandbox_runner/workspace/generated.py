"""What building a sandbox puts in its image's layer: mount points, names and trust files.

Each sandbox makes its own, so a snapshot leaves out those that the command has not touched.
"""

import os
import stat
from contextlib import suppress

from sandbox_runner import linux
from sandbox_runner.host import paths
from sandbox_runner.inside.mounts import open_path

Marks = dict[str, tuple[int, ...]]  # By the path in the layer, parents first.


def marks(layer: str, fd: int | None) -> Marks:
    """`layer` may be relative to `fd`. No command has run yet."""
    top = layer if fd is None else f"/proc/self/fd/{fd}/{layer}"
    return {
        prefix[len(top) :] + entry.name: _mark(entry.stat(follow_symlinks=False))
        for prefix, _, entries in paths.walk(top, lambda _: None)
        for entry in entries
    }


def leave_out(before: Marks, layer: str, fd: int | None, copy: str) -> None:
    """`copy` is that of the frozen `layer`, so a path has a link in both or in neither."""
    for path, mark in reversed(before.items()):
        with suppress(OSError):  # It has been replaced, or has the command's files in it.
            found = open_path(layer + path) if fd is None else open_path(layer + path, at=fd)
            with linux.closing(found):
                status = os.fstat(found)
            if _mark(status) == mark:
                (os.rmdir if stat.S_ISDIR(status.st_mode) else os.unlink)(copy + path)


def _mark(status: os.stat_result) -> tuple[int, ...]:
    """A command can set every other time, but not that of the last change."""
    changed = 0 if stat.S_ISDIR(status.st_mode) else status.st_ctime_ns
    return status.st_ino, status.st_mode, status.st_uid, status.st_gid, changed
