"""Which parts of the sandbox's root a guest must mount apart, and how.

The outer sandbox's mounts already enforce the policy. The guest repeats their outline so that it
can cache what will not change, and so that a read-only path also says that it is.
"""

import os
import re
from collections.abc import Collection
from typing import Literal, NamedTuple

from sandbox_policy.paths import nearest, within

# Read through the guest's cache: a package upgrade on the host may not show until the next run.
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc", "/opt")
ROOT = "/guest"  # Where a boot module finds the sandbox's files.
GUESTS_OWN = ("/proc", "/sys", "/dev")


class Part(NamedTuple):
    path: str
    kind: Literal["cached", "live", "scratch"]
    writable: bool


def layout(root: str, scratch: Collection[str], *, every: bool = False) -> list[Part]:
    """The parts of the tree at `root`, parents first. The first is `/`.

    With `every`, a mount that is just like its parent is listed too, and so is a mask.
    """
    with open("/proc/self/mountinfo", "rb") as file:
        points = {_unescape(line.split(b" ")[4]) for line in file}
    parts: dict[str, Part] = {}
    for point in sorted(each for each in points if within(each, root)):
        path = point.removeprefix(root) or "/"
        if path not in scratch and nearest(path, GUESTS_OWN):
            continue
        if not os.path.lexists(point) or (os.path.islink(point) and not every):
            continue  # Covered by a later mount, or a mask that the share itself upholds.
        writable = not (os.path.islink(point) or os.statvfs(point).f_flag & os.ST_RDONLY)
        settled = path == "/" or nearest(path, _SYSTEM)
        part = Part(path, "cached" if settled and not writable else "live", writable)
        if path in scratch and writable:
            part = Part(path, "scratch", True)
        above = nearest(path, parts)
        if every or not above or part[1:] != parts[above][1:] or part.kind == "scratch":
            parts[path] = part
    return list(parts.values())


def _unescape(field: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), field))
