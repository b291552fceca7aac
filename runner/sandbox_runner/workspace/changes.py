"""Read what a run changed from its copy-on-write layers, where it left whatever it chose."""

import contextlib
import json
import os
import stat
import tempfile
from collections.abc import Iterator
from typing import BinaryIO, Literal, NamedTuple

from sandbox_policy.paths import nearest
from sandbox_runner.host import paths
from sandbox_runner.host.streams import closed
from sandbox_runner.inside.mounts import open_path
from sandbox_runner.workspace import manifest
from sandbox_runner.workspace.ignored import Ignored
from sandbox_runner.workspace.record import Workspace

_CHUNK = 1 << 20
_ORDINARY = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)


class Change(NamedTuple):
    path: str  # On the host.
    action: Literal["add", "modify", "delete", "special", "too deep"]
    mode: int = 0  # Type and permissions: the new ones, or the old ones of what is deleted.
    source: str = ""  # The new content, in the layer.


# What no step can carry over.
SKIPPED = {
    "special": "it is no ordinary file",
    "too deep": "its path is too long, or cannot be searched",
}


class Changes:
    """The result of `compare`, to be read many times. If there is much of it, it waits on disk."""

    def __init__(self, workspace: Workspace) -> None:
        self._file = tempfile.SpooledTemporaryFile(_CHUNK, dir=workspace.path)
        steps, ignored = compare(workspace), Ignored(workspace.record.workdir)
        skip = workspace.record.skip_ignored and not workspace.keep_ignored
        for step in ignored.without(steps) if skip else steps:
            self._file.write(json.dumps(step).encode() + b"\n")
        self.notes = ignored.notes()  # What was left out, a sentence each.

    def __iter__(self) -> Iterator[Change]:
        self._file.seek(0)
        return (Change(*json.loads(line)) for line in self._file)

    def close(self) -> None:
        self._file.close()


def compare(workspace: Workspace) -> Iterator[Change]:
    """In an order that can be applied: a directory is emptied before it goes, made before use."""
    grants, record = workspace.grants, workspace.record
    hidden, left = set(record.hidden), set(record.left)
    for top, upper in workspace.uppers.items():
        steps = _compare_checkout(top, workspace) if workspace.is_checkout else _compare(top, upper)
        for step in steps if not grants.covers(top) or grants.writable(top) else ():
            # A layer that came from a snapshot was written under another policy.
            allowed = grants.writable(step.path) and not nearest(step.path, hidden)
            if (allowed or not grants.covers(step.path)) and (not left or step.path in left):
                yield step


@contextlib.contextmanager
def content(source: str) -> Iterator[BinaryIO]:
    """Open a file of a layer, whatever mode the command gave it."""
    mode = os.lstat(source).st_mode
    locked = stat.S_ISREG(mode) and not mode & stat.S_IRUSR
    if locked:
        _chmod(source, stat.S_IRUSR)
    try:
        with open(paths.open_file(source), "rb") as file:
            yield file
    finally:
        if locked:
            _chmod(source, stat.S_IMODE(mode))


def _chmod(source: str, mode: int) -> None:
    """Through no link: the processes of a run that was killed take a moment to go."""
    with closed(open_path(source)) as fd:
        os.chmod(f"/proc/self/fd/{fd}", mode)


def _compare(top: str, upper: str) -> Iterator[Change]:
    todo = [(top, upper, False, [""])]  # The directories on the way down, with their names to do.
    while todo:
        above, layer, opaque, names = todo[-1]
        if not names:
            todo.pop()
            continue
        name = names.pop()
        path, source = above + name, layer + name
        if max(len(os.fsencode(path)), len(os.fsencode(source))) > paths.LONGEST:
            yield Change(path, "too deep")
            continue
        new, old = os.lstat(source), paths.status(path)
        kind = stat.S_IFMT(new.st_mode)
        whiteout = kind == stat.S_IFCHR and new.st_rdev == 0
        if not whiteout and kind not in _ORDINARY:
            yield Change(path, "special")
            continue
        if old and (whiteout or stat.S_IFMT(old.st_mode) != kind):
            yield from deletions(path)
            old = None
        if whiteout:
            continue
        if old is None:
            yield Change(path, "add", new.st_mode, source)
        elif not _same(path, old, source, new):
            yield Change(path, "modify", new.st_mode, source)
        if kind == stat.S_IFDIR:
            if new.st_mode & 0o500 != 0o500:
                _chmod(source, stat.S_IMODE(new.st_mode) | 0o700)
            names = sorted(os.listdir(source), reverse=True)
            opaque = opaque or _is_opaque(source)
            for name in sorted(set(os.listdir(path)).difference(names)) if old and opaque else ():
                yield from deletions(f"{path}/{name}")
            todo.append((f"{path}/", f"{source}/", opaque, names))


def _compare_checkout(top: str, workspace: Workspace) -> Iterator[Change]:
    """What the command touched, against the host's files as they are now."""
    before, upper = manifest.read(workspace).copied, workspace.uppers[top]
    closed: list[str] = []
    now = manifest.scan(top, upper, closed.append)
    unknown = {top + path[len(upper) :] for path in closed}
    yield from (Change(path, "too deep") for path in sorted(unknown))
    for path in sorted(before.keys() - now.keys(), reverse=True):
        if (old := paths.status(path)) and not nearest(path, unknown):
            yield Change(path, "delete", old.st_mode)
    for path in sorted(path for path, stamp in now.items() if before.get(path) != stamp):
        new, old = os.lstat(source := upper + path[len(top) :]), paths.status(path)
        if stat.S_IFMT(new.st_mode) not in _ORDINARY:
            yield Change(path, "special")
        elif old is None or stat.S_IFMT(old.st_mode ^ new.st_mode):
            yield from [Change(path, "delete", old.st_mode)] if old else ()
            yield Change(path, "add", new.st_mode, source)
        elif not _same(path, old, source, new):
            yield Change(path, "modify", new.st_mode, source)


def deletions(path: str) -> Iterator[Change]:
    for each in _inside_out(path):
        if status := paths.status(each):
            yield Change(each, "delete", status.st_mode)


def _inside_out(top: str) -> Iterator[str]:
    directories = [top]
    for prefix, _, entries in paths.walk(top, lambda _: None) if paths.is_directory(top) else ():
        directories += [prefix + e.name for e in entries if e.is_dir(follow_symlinks=False)]
        yield from (prefix + e.name for e in entries if not e.is_dir(follow_symlinks=False))
    yield from reversed(directories)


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
