"""A policy's `project`: it means the same from a subfolder, and from a linked worktree."""

import os
from typing import NamedTuple

from sandbox_policy.builtin import working_directory
from sandbox_policy.load import model
from sandbox_policy.load.resolve import PlacedError, resolve
from sandbox_policy.paths import Pattern, sealed_entry, within
from sandbox_policy.sealed import Policy, seal


class Worktree(NamedTuple):
    top: str
    repository: str  # The `.git` folder that it shares.

    @property
    def main(self) -> str:
        return self.repository.removesuffix("/.git")


def resolve_in_project(file: model.PolicyFile, spelled: str, worktree: Worktree | None) -> Policy:
    here, project = working_directory(None), _folder(spelled)
    if worktree and project in (worktree.top, worktree.main):
        if project == worktree.top or not within(here, project):
            return with_repository(resolve(file, worktree.top), worktree)
    return resolve(file, project if within(here, project) else here)


def _folder(spelled: str) -> str:
    """No link is followed past the home: a sandbox could have put one in a project's place."""
    if spelled.startswith("~/"):
        spelled = os.path.realpath(os.path.expanduser("~")).rstrip("/") + spelled[1:]
    if not os.path.isabs(spelled):
        raise PlacedError(("project",), "this is not a whole path", "write it like ~/src/app")
    return os.path.normpath(spelled)


def with_repository(policy: Policy, worktree: Worktree) -> Policy:
    """The shared repository gets the right that the policy gives to `.git`."""
    files, pointer = policy.filesystem, f"{worktree.top}/.git"
    covering = [
        (len(pattern.base), key)
        for key in ("read", "write")
        for pattern in map(Pattern, getattr(files, key))
        if pattern.covers(pointer)
    ]
    if not covering or any(Pattern(entry).covers(pointer) for entry in files.absent):
        return policy
    entry = sealed_entry(worktree.repository, worktree.repository)
    if min(covering, key=lambda found: (-found[0], found[1]))[1] == "write":
        files = files._replace(write=tuple(sorted({*files.write, entry})))
    else:
        files = files._replace(read=tuple(sorted({*files.read, entry})))
    return seal(policy._replace(filesystem=files))
