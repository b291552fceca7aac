"""Leave out of a copy's changes what git ignores.

The rules are those in the user's own files, which a command on a copy cannot change. What is left
out is neither shown nor applied.
"""

import itertools
import os
import stat
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Protocol, TypeVar

from sandbox_policy.paths import ancestors, nearest, within
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import paths
from sandbox_runner.workspace import repository

_BATCH = 20_000
_NAMED = 5


class _Step(Protocol):
    @property
    def path(self) -> str: ...
    @property
    def mode(self) -> int: ...


Step = TypeVar("Step", bound=_Step)


class Ignored:
    def __init__(self, workdir: str) -> None:
        self._workdir = workdir
        self._counts: Counter[str] = Counter()  # Files, by the outermost ignored path.
        self._problems: set[str] = set()

    def without(self, steps: Iterator[Step]) -> Iterator[Step]:
        while batch := list(itertools.islice(steps, _BATCH)):
            try:
                ignored = self._among(batch)
            except SandboxError as error:
                ignored = set()
                self._problems.add(f"ignored files are not left out, as {error.cause}")
            for step in batch:
                if step.path not in ignored:
                    yield step
                elif not stat.S_ISDIR(step.mode):
                    above = [up for up in ancestors(step.path) if up in ignored]
                    self._counts[min(above, key=len, default=step.path)] += 1

    def notes(self) -> list[str]:
        if not self._counts:
            return sorted(self._problems)
        names = [path.removeprefix(f"{self._workdir}/") for path in self._counts]
        some = ", ".join(names[:_NAMED] + ["..."] * (len(names) > _NAMED))
        count = self._counts.total()
        return [
            *self._problems,
            f"left out {count} {'file' if count == 1 else 'files'} that git ignores ({some}): "
            "--keep-ignored keeps such files",
        ]

    @cached_property
    def _tracked(self) -> tuple[repository.Repository, set[str]] | None:
        if not (found := repository.find(self._workdir)):
            return None
        listing = os.fsdecode(found.git("ls-files", "-z", "--recurse-submodules"))
        files = {f"{found.top}/{name}" for name in listing.split("\0")}
        return found, files.union(*map(ancestors, set(map(os.path.dirname, files)))).union(
            map(os.path.dirname, files)
        )

    def _among(self, steps: list[Step]) -> set[str]:
        if not self._tracked:
            return set()
        found, tracked = self._tracked
        asked: dict[str, list[str]] = {}
        parents = {os.path.dirname(step.path) for step in steps}
        linked = {parent for parent in parents if paths.resolve(parent).links}  # git refuses them.
        for step in steps:
            # A repository's own files go with its folder, whatever their names.
            path, in_git, _ = f"{step.path}/".partition("/.git/")
            path = path.rstrip("/")
            if path in tracked or not within(path, found.top) or nearest(step.path, linked):
                continue
            is_folder = (in_git or stat.S_ISDIR(step.mode)) and not os.path.islink(path)
            name = f".{path[len(found.top) :]}{'/' if is_folder else ''}"
            asked.setdefault(name, []).append(step.path)
        if not asked:
            return set()
        data = os.fsencode("\0".join(asked))
        names = found.git("check-ignore", "--no-index", "-z", "--stdin", data=data, fine=1)
        return {path for name in os.fsdecode(names).split("\0") for path in asked.get(name, ())}
