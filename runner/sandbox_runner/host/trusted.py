"""Find what the host would later run or trust, in directories that a sandbox can write."""

import os
import sys
from collections.abc import Iterable

from sandbox_policy.paths import outermost
from sandbox_policy.protected import DEPENDENCIES, IN_GIT, IN_HOME, NAMES
from sandbox_runner.host import paths

# A start must not wait for a walk of a large workspace, so it looks only this far down.
DEPTH = 3
_PACKAGES = "sandbox_tools sandbox_runner sandbox_gateway sandbox_certs sandbox_policy".split()


class Survey:
    """One walk of some directories: to `DEPTH` at the start of a run, and all of them at exit."""

    def __init__(self, tops: Iterable[str], since: int | None = None) -> None:
        """`since`, the run's start in nanoseconds, asks for the walk at exit."""
        self.trusted: set[str] = set()
        self.git_directories: list[str] = []
        self.work_trees: list[str] = []
        self.special: list[str] = []  # Sockets, pipes and the like.
        self.closed: list[str] = []
        self._since = since or 0
        self._deep = deep = since is not None
        for top in outermost(tops) if deep else tops:
            if os.path.basename(top) in NAMES:
                self.trusted.add(top)
            self._walk(top)
        home = paths.home()
        self.trusted.update(p for name in IN_HOME if os.path.lexists(p := f"{home}/{name}"))

    def _walk(self, top: str) -> None:
        for prefix, depth, entries in paths.walk(top, self.closed.append):
            names = {entry.name for entry in entries}
            if ".git" in names:
                self.work_trees.append(prefix[:-1])
                if not paths.is_directory(prefix + ".git"):
                    self.trusted.add(prefix + ".git")
                elif not self._deep:
                    self._git(prefix + ".git")
                    entries[:] = [entry for entry in entries if entry.name != ".git"]
            # Packages ship editor settings by the hundred, and nobody opens an editor there.
            in_packages = not DEPENDENCIES.isdisjoint(prefix[len(top) :].split("/"))
            if not in_packages:
                self.trusted.update(prefix + name for name in NAMES & names)
            is_git = "HEAD" in names and ("commondir" in names or {"objects", "refs"} <= names)
            if self._deep:
                if is_git or prefix.endswith("/.git/"):
                    self.trusted.update(prefix + name for name in IN_GIT if name in names)
                    if "rebase-merge" in names:  # `git rebase --continue` runs its exec lines.
                        self.trusted.add(prefix + "rebase-merge")
                if prefix.endswith("/.git/"):
                    entries[:] = [entry for entry in entries if entry.name != "objects"]
                elif in_packages:
                    entries[:] = filter(self._may_have_new_repository, entries)
                continue
            self.special += [prefix + e.name for e in entries if _is_special(e)]
            if is_git:
                self._git(prefix[:-1])
            # A repository's own files may look like git's directory: then both rules apply.
            skip = ("objects", "refs") if is_git else ()
            entries[:] = [
                entry
                for entry in entries
                if depth < DEPTH and entry.name not in DEPENDENCIES and entry.name not in skip
            ]

    def _may_have_new_repository(self, entry: os.DirEntry[str]) -> bool:
        """Most directories have none below them (two links), and have gained no name."""
        try:
            found = entry.is_dir(follow_symlinks=False) and entry.stat(follow_symlinks=False)
        except OSError:
            return True
        return bool(found and (found.st_nlink != 2 or found.st_ctime_ns >= self._since))

    def _git(self, directory: str) -> None:
        """git's directory, with those of its submodules and linked worktrees."""
        for prefix, depth, entries in paths.walk(directory, self.closed.append):
            names = {entry.name for entry in entries}
            if depth == 0 or "HEAD" in names:
                self.git_directories.append(prefix[:-1])
                self.trusted.update(prefix + name for name in IN_GIT if name in names)
                self.special += [prefix + e.name for e in entries if _is_special(e)]
                entries[:] = [e for e in entries if e.name in ("modules", "worktrees")]


def installation() -> list[str]:
    """Everything from which the next `sandbox-run` loads code."""
    found = [sys.executable, os.path.dirname(os.__file__)]
    if sys.prefix != sys.base_prefix:
        found.append(sys.prefix)
    if os.path.basename(sys.argv[0] if sys.argv else "") == "sandbox-run":
        found.append(sys.argv[0])
    for entry in filter(os.path.isabs, sys.path):
        if entry.endswith("-packages") or any(os.path.isdir(f"{entry}/{p}") for p in _PACKAGES):
            found.append(entry)
    found.append(os.path.dirname(os.path.dirname(__file__)))
    return [os.path.abspath(path) for path in found]


def _is_special(entry: os.DirEntry[str]) -> bool:
    return not (
        entry.is_file(follow_symlinks=False)
        or entry.is_dir(follow_symlinks=False)
        or entry.is_symlink()
    )
