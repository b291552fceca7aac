"""The linked worktrees that hold a folder, and whether a sandbox could have faked them."""

import os
from collections.abc import Iterator

from sandbox_policy.paths import ancestors
from sandbox_runner.host import git, history, paths


def claimed(folder: str) -> Iterator[tuple[str, str, bool]]:
    """The top of each, outermost first, the repository that it names, and whether to believe it."""
    for top in reversed([folder, *ancestors(folder)]):
        pointer = f"{top}/.git"
        if not (words := os.fsdecode(paths.read(pointer, 4096)).strip()) or "\0" in words:
            continue
        directory = paths.resolve(os.path.join(top, words.removeprefix("gitdir: ")))
        # By its place and not by its `commondir`, which would be one more file to trust.
        repository, kind = os.path.split(os.path.dirname(directory.path))
        if kind == "worktrees" and git.pointer(f"{directory.path}/gitdir") == pointer:
            status = paths.status(pointer)
            ours = status is not None and status.st_uid == os.geteuid()  # Anyone can write /tmp.
            planted = any(map(history.could_have_made, (pointer, *directory.links)))
            yield top, repository, ours and not planted


def believed(folder: str) -> tuple[str, str] | None:
    return next(((top, repository) for top, repository, sure in claimed(folder) if sure), None)
