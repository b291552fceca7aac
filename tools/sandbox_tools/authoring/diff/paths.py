"""Filesystem grants, compared over every tree of files that could exist.

Both policies' entries are walked down together, one path segment at a time. The walk ends because
it visits each combination of half-matched entries once. It reads names only: no link is followed.
"""

import glob
from collections.abc import Iterator
from typing import NamedTuple

from sandbox_policy.paths import Pattern
from sandbox_policy.protected import is_protected
from sandbox_policy.sealed import Filesystem
from sandbox_tools.authoring.diff.widening import Widening
from sandbox_tools.authoring.globs import classes, skip_stars

_RIGHTS = {"": 0, "absent": 0, "read": 1, "write": 2}
_PRECEDENCE = ("absent", "read", "write")  # Among entries that match the same path.


class _Entry(NamedTuple):
    is_new: bool
    key: str
    path: str

    def __str__(self) -> str:
        return f"{self.key}: {self.path}" if self.key else "not granted"


def widenings(old: Filesystem, new: Filesystem, workdir: str) -> Iterator[Widening]:
    entries = (
        (_Entry(is_new, key, path), _segments(path))
        for is_new, section in ((False, old), (True, new))
        for key in _PRECEDENCE
        for path in getattr(section, key)
    )
    queue = [("", skip_stars(entries, "**"), _Entry(False, "", ""), _Entry(True, "", ""))]
    seen, reported = set(), set()
    for path, pending, before, after in queue:
        here = sorted(
            (entry for entry, rest in pending if not rest),
            key=lambda entry: (_PRECEDENCE.index(entry.key), entry.path),
        )
        before, after = _deepest(before, here), _deepest(after, here)
        # Nothing reopens an absent path. Walking on would visit every subset of the `**` entries.
        if before.key == "absent":
            pending = frozenset(item for item in pending if item[0].is_new)
        if after.key == "absent" or (pending, before, after) in seen:
            continue
        seen.add((pending, before, after))
        if _RIGHTS[after.key] > _RIGHTS[before.key] and (before, after) not in reported:
            reported.add((before, after))
            example = f"{after.key} {path or '/'}"
            yield Widening(f"filesystem.{after.key}", example, str(before), str(after))
        elif after in here and _lifts(after, workdir) and not _lifts(before, workdir):
            yield Widening("filesystem.write", f"write {path}", "protected", str(after))
        # A run looks no further for a pattern below a path that it has matched.
        pending = frozenset(item for item in pending if item[0] not in here)
        heads = sorted({rest[0] for _, rest in pending if rest})
        for matched, name in classes(heads, without="/").items():
            below = (
                (entry, rest if rest[0] == "**" else rest[1:])
                for entry, rest in pending
                if rest and rest[0] in matched
            )
            queue.append((f"{path}/{name}", skip_stars(below, "**"), before, after))


def _lifts(entry: _Entry, workdir: str) -> bool:
    """Whether it names, in full, a path that would otherwise stay read-only in a writable grant."""
    pattern = Pattern(entry.path)
    return entry.key == "write" and not pattern.parts and is_protected(pattern.base, workdir)


def _segments(path: str) -> tuple[str, ...]:
    """The matcher's reading of an entry, spelt as `classes` takes it."""
    pattern = Pattern(path)
    plain = filter(None, glob.escape(pattern.base).split("/"))
    return (*plain, *(part.replace("[", "[[]") for part in pattern.parts))


def _deepest(above: _Entry, here: list[_Entry]) -> _Entry:
    if above.key == "absent":  # No grant reopens what lies below an absent path.
        return above
    return next((entry for entry in here if entry.is_new == above.is_new), above)
