"""What a snapshot has changed since its image: as a list, and as a patch."""

import errno
import filecmp
import os
import stat
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

from sandbox_policy.errors import printable
from sandbox_policy.paths import within
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import paths
from sandbox_runner.workspace import changes, image, patch, saved, stack
from sandbox_runner.workspace.contents import Contents


class Changed(NamedTuple):
    path: str  # As the sandbox saw it. The sandbox chose it, so it may hold any character.
    action: Literal["add", "modify", "delete"]
    mode: int  # Type and permissions: the new ones, or the old ones of what is deleted.


def listed(contents: Contents, under: str) -> list[Changed]:
    root, inside = _image(contents), saved.seen_inside(contents)

    def job() -> list[tuple[str, str, int]]:
        steps = _steps(root, contents.above, under, inside)
        return [(step.path[len(root) :], step.action, step.mode) for step in steps]

    return [Changed(*fields) for fields in _read(contents, job)]


def as_patch(contents: Contents, under: str, most: int) -> bytes:
    """With names that start at `under`, so that it applies to another checkout of that folder."""
    root, inside = _image(contents), saved.seen_inside(contents)
    top = root + under.rstrip("/")

    def chosen() -> Iterator[changes.Change]:
        room = most
        for step in _steps(root, contents.above, under, inside):
            if (stat.S_ISREG(step.mode) or stat.S_ISLNK(step.mode)) and step.path != top:
                if not patch.in_git(step.path[len(root) :]):
                    if (room := room - patch.size(step)) < 0:
                        raise OSError(errno.EFBIG, f"the changed files have over {most} bytes")
                    yield step

    with tempfile.TemporaryFile(dir=contents.leases[0].path) as out:

        def job() -> None:
            out.writelines(patch.differences(chosen(), top, binary=True))
            out.flush()

        _read(contents, job, out.fileno())
        out.seek(0)
        return out.read()


def _read(contents: Contents, job: Callable[[], object], *fds: int) -> Any:
    try:
        return contents.with_rights(job, fds)
    except OSError as error:
        raise SandboxError(
            f"cannot compare the snapshot with its image: {printable(str(error))}",
            "name a folder in it, or raise max_bytes",
        ) from None


def _image(contents: Contents) -> str:
    if not contents.image_id:
        raise SandboxError("the snapshot was taken on no image, so there is none to compare with")
    if not (root := image.find(contents.image_id, contents.owners)):
        raise SandboxError(
            f"the snapshot's image, {contents.image}, is not unpacked on this machine",
            "start a sandbox from the snapshot once",
        )
    return root


def _steps(
    root: str, layers: tuple[str, ...], under: str, inside: Callable[[int], int]
) -> Iterator[changes.Change]:
    """Their paths are in `root`. Each thing in a deleted directory has a step of its own."""
    for step in _all_steps(root, layers, inside):
        if within(step.path[len(root) :], under):
            yield step


def _all_steps(
    root: str, layers: tuple[str, ...], inside: Callable[[int], int]
) -> Iterator[changes.Change]:
    # Each directory on the way down that hides the image's, with the names not yet seen again.
    hiding: list[tuple[str, set[str]]] = []
    for entry in stack.entries(layers):
        while hiding and not within(entry.path, hiding[-1][0]):
            yield from _lost(root, *hiding.pop())
        if not entry.path:
            continue
        path, new = root + entry.path, entry.status
        if hiding:
            hiding[-1][1].discard(os.path.basename(path))
        old = paths.status(path)
        if old and stat.S_IFMT(old.st_mode) != stat.S_IFMT(new.st_mode):
            yield from changes.deletions(path)
            old = None
        if entry.is_whiteout:
            continue
        if old is None:
            yield changes.Change(path, "add", new.st_mode, entry.source)
        elif not _same(path, old, entry, inside):
            yield changes.Change(path, "modify", new.st_mode, entry.source)
        if stat.S_ISDIR(new.st_mode) and (entry.opaque or hiding):
            hiding.append((entry.path, set(os.listdir(path) if old else ())))
    while hiding:
        yield from _lost(root, *hiding.pop())


def _lost(root: str, directory: str, names: set[str]) -> Iterator[changes.Change]:
    for name in sorted(names):
        yield from changes.deletions(f"{root}{directory}/{name}")


def _same(path: str, old: os.stat_result, entry: stack.Entry, inside: Callable[[int], int]) -> bool:
    was, now = ((it.st_mode, inside(it.st_uid), inside(it.st_gid)) for it in (old, entry.status))
    if was != now:
        return False
    if stat.S_ISLNK(old.st_mode):
        return os.readlink(path) == os.readlink(entry.source)
    return not stat.S_ISREG(old.st_mode) or filecmp.cmp(path, entry.source, shallow=False)
