"""At exit: disarm what would lead the host's git out of its directory, to read or write a file.

git follows a link in place of any of its own files, such as a reflog, and takes on trust the paths
in its index and in rerere's list.
"""

import os
import re
import stat
from collections.abc import Container, Iterator

from sandbox_policy.paths import ancestors
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import history, paths, reserved
from sandbox_runner.host.repository import unfinished

_WHY = "could have the host's git read or write any file of yours"
_LOOSE = re.compile(r"[0-9a-f]{2}")
_OUTSIDE = re.compile(rb"(?i)(?:^|[\0/])(?:\.|\.\.|\.git)[\0/]|(?:^|[\0/])/")
_LIST = ("git", "-c", "core.fsmonitor=false", "-c", "core.hooksPath=/dev/null", "ls-files", "-z")
_SECONDS = 20  # A pipe may lie in the place of a part of the index.


def disarm(directory: str, since: int, apart: Container[str] = ()) -> Iterator[str]:
    """Unfinished jobs too. `directory` has safe settings. Those `apart` get a call each."""
    reserved.unlock(directory, stat.S_IRUSR)  # git needs no list of it, and we do.
    for path in list(_planted(directory, since, apart)):
        yield f"{path} {_WHY}, {reserved.rename(*os.path.split(path))}"
    yield from unfinished.disarm(directory, since)
    if _is_new(index := f"{directory}/index", since):
        from sandbox_runner.host import tools  # noqa: PLC0415

        env = {"GIT_DIR": directory, "GIT_WORK_TREE": "/", "GIT_ALLOW_PROTOCOL": ""}
        try:
            names = tools.run(_LIST, f"check {index}", env=env, seconds=_SECONDS)
        except SandboxError as error:
            yield f"{error.cause}. It {_WHY}: remove it, and run `git reset`"
            return
        if _OUTSIDE.search(names):
            yield f"{index} {_WHY}, {reserved.rename(directory, 'index')}: run `git reset`"


def _planted(directory: str, since: int, apart: Container[str]) -> Iterator[str]:
    closed: list[str] = []
    for prefix, depth, entries in paths.walk(directory, closed.append):
        for entry in list(entries):
            path = prefix + entry.name
            if path in apart or (not depth and entry.name == "hooks"):  # Those are protected.
                entries.remove(entry)
            elif entry.is_symlink():
                # A link keeps its own time when its folder is moved into place.
                folders = list(ancestors(path))[:depth]
                moved = any(_is_new(folder, since) for folder in folders)
                if _is_new(path, since) or (moved and history.could_have_made(path)):
                    yield path
            elif entry.name == "MERGE_RR" and _is_new(path, since):
                if (found := paths.status(path)) and (found.st_size or not entry.is_file()):
                    yield path
        if prefix == f"{directory}/objects/":  # git writes a loose object under a new name.
            entries[:] = [e for e in entries if not _LOOSE.fullmatch(e.name)]
    yield from (path for path in closed if path != directory and _is_new(path, since))


def _is_new(path: str, since: int) -> bool:
    found = paths.status(path)
    return found is not None and found.st_ctime_ns >= since
