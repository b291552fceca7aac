"""Read what a run changed from its copy-on-write layers, where it left whatever it chose."""

import contextlib
import os
import stat
from collections.abc import Iterator
from typing import BinaryIO, Literal, NamedTuple

from sandbox_policy.paths import nearest
from sandbox_runner.host import paths
from sandbox_runner.host.files import Files

_CHUNK = 1 << 20


class Change(NamedTuple):
    path: str  # On the host.
    action: Literal["add", "modify", "delete"]
    mode: int  # Type and permissions: the new ones, or the old ones of what is deleted.
    source: str = ""  # The new content, in the layer.


class Changes(NamedTuple):
    """In an order that can be applied: a directory is emptied before it goes, made before use."""

    steps: list[Change]
    skipped: list[str]  # Sockets, pipes, and trees too deep to name.


def changes_of(tree: Files) -> Changes:
    """What the run did to its copy of the grants. The sandbox must be frozen or gone."""
    found = Changes([], [])
    for top, upper in tree.uppers.items():
        if not tree.grants.covers(top) or tree.grants.writable(top):
            _compare(top, upper, found)
    # A layer that came from a snapshot was written under another policy.
    grants, hidden = tree.grants, tree.guards.hidden
    found.steps[:] = [
        step
        for step in found.steps
        if not grants.covers(step.path)
        or (grants.writable(step.path) and not nearest(step.path, hidden))
    ]
    return found


@contextlib.contextmanager
def content(source: str) -> Iterator[BinaryIO]:
    """Open a file of a layer, whatever mode the command gave it."""
    mode = os.lstat(source).st_mode
    locked = stat.S_ISREG(mode) and not mode & stat.S_IRUSR
    if locked:
        os.chmod(source, stat.S_IRUSR)
    try:
        with open(paths.open_file(source), "rb") as file:
            yield file
    finally:
        if locked:
            os.chmod(source, stat.S_IMODE(mode))


def _compare(top: str, upper: str, found: Changes) -> None:
    todo = [(top, upper, False)]
    while todo:
        path, source, opaque = todo.pop()
        if max(len(os.fsencode(path)), len(os.fsencode(source))) > paths.LONGEST:
            found.skipped.append(path)
            continue
        new, old = os.lstat(source), paths.status(path)
        kind = stat.S_IFMT(new.st_mode)
        whiteout = kind == stat.S_IFCHR and new.st_rdev == 0
        if not whiteout and kind not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
            found.skipped.append(path)
            continue
        if old and (whiteout or stat.S_IFMT(old.st_mode) != kind):
            found.steps.extend(_deletions(path))
            old = None
        if whiteout:
            continue
        if old is None:
            found.steps.append(Change(path, "add", new.st_mode, source))
        elif not _same(path, old, source, new):
            found.steps.append(Change(path, "modify", new.st_mode, source))
        if kind == stat.S_IFDIR:
            if new.st_mode & 0o500 != 0o500:
                os.chmod(source, stat.S_IMODE(new.st_mode) | 0o700)
            names = set(os.listdir(source))
            opaque = opaque or _is_opaque(source)
            for name in sorted(set(os.listdir(path)) - names) if old and opaque else ():
                found.steps.extend(_deletions(f"{path}/{name}"))
            todo += [(f"{path}/{n}", f"{source}/{n}", opaque) for n in sorted(names, reverse=True)]


def _deletions(path: str) -> list[Change]:
    inside = [path]
    for prefix, _, entries in paths.walk(path, lambda _: None) if paths.is_directory(path) else ():
        inside += [prefix + entry.name for entry in entries]
    found = ((each, paths.status(each)) for each in sorted(inside, reverse=True))
    return [Change(each, "delete", status.st_mode) for each, status in found if status]


def _is_opaque(directory: str) -> bool:
    """Whether it was removed and made again, so that nothing of the host's shows through it."""
    try:
        return os.getxattr(directory, "user.overlay.opaque", follow_symlinks=False) == b"y"
    except OSError:
        return False


def _same(path: str, old: os.stat_result, source: str, new: os.stat_result) -> bool:
    if stat.S_ISDIR(new.st_mode):
        return not (old.st_mode ^ new.st_mode) & 0o077  # Its owner always keeps every right.
    if stat.S_ISLNK(new.st_mode):
        return os.readlink(path) == os.readlink(source)
    if (old.st_size, old.st_mode & 0o777) != (new.st_size, new.st_mode & 0o777):
        return False
    try:
        with open(paths.open_file(path), "rb") as before, content(source) as after:
            while (chunk := before.read(_CHUNK)) == after.read(_CHUNK):
                if not chunk:
                    return True
    except OSError:
        pass
    return False
