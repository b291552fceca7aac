"""A checkout's files as they were copied, which tells the command's changes from the user's."""

import json
import os
import stat
from collections.abc import Callable, Iterable
from typing import NamedTuple

from sandbox_runner.errors import SandboxError
from sandbox_runner.host import paths
from sandbox_runner.workspace.record import Workspace, write_json


class Manifest(NamedTuple):
    """Both go by the host's paths."""

    copied: dict[str, str]  # The stamps of the checkout's files.
    written: dict[str, str]  # Those of the host's files that an apply wrote.


def stamp(found: os.stat_result) -> str:
    """No process can set a file's change time. That of a directory moves with its names."""
    if stat.S_ISDIR(found.st_mode):
        return f"{found.st_mode:o}"
    return f"{found.st_ino} {found.st_ctime_ns}"


def scan(top: str, copy: str, closed: Callable[[str], object]) -> dict[str, str]:
    """Without git's own files, which come back only as commits."""
    stamps = {}
    for prefix, _, entries in paths.walk(copy, closed):
        entries[:] = [entry for entry in entries if entry.name.lower() != ".git"]
        for entry in entries:
            stamps[top + prefix[len(copy) :] + entry.name] = stamp(
                entry.stat(follow_symlinks=False)
            )
    return stamps


def read(workspace: Workspace) -> Manifest:
    try:
        with open(path := f"{workspace.path}/manifest.json", "rb") as file:
            return Manifest(**json.load(file))
    except (OSError, TypeError, ValueError):
        raise SandboxError(
            f"{path} is damaged", "take the files that you need from that folder, then drop it"
        ) from None


def write(workspace: Workspace, manifest: Manifest) -> None:
    write_json(f"{workspace.path}/manifest.json", manifest._asdict())


def applied(workspace: Workspace, changed: Iterable[str]) -> None:
    """From now on, both sides of these paths count as they are."""
    manifest = read(workspace)
    ((top, copy),) = workspace.uppers.items()
    for path in changed:
        for stamps, side in zip(manifest, (copy + path[len(top) :], path), strict=True):
            if found := paths.status(side):
                stamps[path] = stamp(found)
            else:
                stamps.pop(path, None)
    write(workspace, manifest)
