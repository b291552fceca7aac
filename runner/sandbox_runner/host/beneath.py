"""What to mask in the trees that show at / besides the grants: an image, a rootfs, a snapshot."""

import os
from collections.abc import Iterable, Sequence

from sandbox_policy.paths import Pattern, within
from sandbox_policy.sealed import Filesystem
from sandbox_runner.host import paths, sockets


def hidden(wanted: Filesystem, roots: Sequence[str], private: Iterable[str]) -> set[str]:
    """What `absent` names, folders that it cannot search, and a rootfs's sockets and keys."""
    patterns = [Pattern(entry) for entry in wanted.absent]
    literal = [pattern.base for pattern in patterns if not pattern.parts]
    wild = [pattern for pattern in patterns if pattern.parts]
    found: set[str] = set()
    for root in roots:
        for path in literal + paths.search(wild, ["/"], found.add, root):
            parent, name = os.path.split(path)
            itself = os.path.join(paths.resolve(parent, root).path, name)
            ends = {itself, paths.resolve(path, root).path} - {"/"}
            found.update(end for end in ends if _may_exist(root + end))
    if rootfs := wanted.rootfs and os.path.realpath(wanted.rootfs):
        bound = sockets.Table(lambda path: within(path, rootfs)).new()
        own = [path for path in private if within(path, rootfs) and _may_exist(path)]
        found.update(path[len(rootfs.rstrip("/")) :] for path in (*bound, *own))
    return found


def _may_exist(path: str) -> bool:
    """Root inside can enter a folder of another user's that is closed to us."""
    try:
        os.lstat(path)
    except OSError as error:
        return isinstance(error, PermissionError)
    return paths.status(path) is not None
