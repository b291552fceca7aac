"""Plan what lets git work in the user's own checkout: private configs, and the wrapper."""

import os
import shlex
from collections.abc import Callable, Container
from typing import NamedTuple

from sandbox_policy.paths import nearest, outermost, within
from sandbox_runner.host import git, paths
from sandbox_runner.host.grants import Grants
from sandbox_runner.host.guards import Guards
from sandbox_runner.host.repository.folder import INSIDE, Folder
from sandbox_runner.plan.mounts import Mount

PROGRAMS = "/dev/.sandbox/bin"
MARKS = "sandbox-marks"  # In git's directory, while the wrapper has marks in the index.
_NEEDED = ("sh", "sed", "grep", "flock", "cksum", "sort")


class WorkTree(NamedTuple):
    path: str
    directory: str
    guarded: list[str]
    hidden: list[str]


class InPlace:
    def __init__(
        self, grants: Grants, guards: Guards, copied: Container[str], run_dir: str
    ) -> None:
        self._grants, self.guards, self._copied = grants, guards, copied
        self.folder = Folder(run_dir)
        self.mounts = [Mount("bind", INSIDE, self.folder.path, writable=True)]
        self.detours: list[Mount] = []
        self.configs: dict[str, str] = {}  # Each with the name of its copy.
        self.trees: list[WorkTree] = []
        for directory in filter(self._is_shared, guards.survey.git_directories):
            config = guards.configs.get(path := f"{directory}/config")
            if config and not config.problem and path in guards.protected - guards.hidden:
                self.configs[path] = name = f"config{len(self.configs)}"
                self.folder.create(name, config.shown)
                self.detours.append(Mount("detour", path, text=f"{INSIDE}/{name}"))

    def wrap(self, find: Callable[[str], str | None], guard_mounts: list[Mount]) -> bool:
        """Put the wrapper in, if a work tree needs it. `find` looks for a program inside."""
        guards, grants = self.guards, self._grants
        fixed = [path for path, writable in grants.rights.items() if not writable]
        by_tree: dict[str, list[str]] = {}
        for path in {*fixed, *guards.hidden, *guards.links}:
            tree = nearest(parent := os.path.dirname(path), guards.work_trees)
            if tree and grants.writable(parent) and "\n" not in path:
                if ".git" not in path[len(tree) :].split("/"):
                    by_tree.setdefault(tree, []).append(path)
        program = by_tree and all(map(find, _NEEDED)) and find("git")
        if not program:
            return False
        covers = {f"{s.path}/{s.source}": s.text for s in guard_mounts if s.kind == "cover"}
        for tree, guarded in sorted(by_tree.items()):
            directory = git.directory_of(tree)
            if directory and self._is_shared(directory) and self._is_shared(tree):
                hidden = [path for path in guards.hidden if within(path, tree)]
                self._add(WorkTree(tree, directory, outermost(guarded), hidden), covers)
        cases = "".join(
            f"{shlex.quote(tree.path)}) number={number} ;; "
            for number, tree in enumerate(self.trees)
        )
        settings = f"git={shlex.quote(program)} folder={INSIDE}\n"
        settings += f"number_of() {{ case $1 in {cases}*) number='' ;; esac; }}"
        with open(os.path.join(os.path.dirname(__file__), "wrapper.sh")) as file:
            text = file.read().replace("#SETTINGS", settings)
        self.mounts.append(Mount("program", f"{PROGRAMS}/git", text=text))
        return True

    def _add(self, tree: WorkTree, covers: dict[str, str]) -> None:
        number, info = len(self.trees), f"{tree.directory}/info"
        self.trees.append(tree)
        self.folder.create(f"{number}.guarded", patterns(tree.path, tree.guarded))
        self.folder.create(f"{number}.apart", patterns(tree.path, tree.hidden))
        sparse = f"{info}/sparse-checkout"
        own = paths.read(sparse, 9) not in (b"", b"# sandbox")
        if not own and any(os.path.dirname(path) == info for path in covers):
            # That folder is a read-only copy, and the wrapper must write this one file.
            for name in ("masks", "sparse"):
                self.folder.create(f"{number}.{name}", os.fsencode(covers.get(sparse, "")))
            self.detours.append(Mount("cover", info, "sparse-checkout"))
            self.detours.append(Mount("detour", sparse, text=f"{INSIDE}/{number}.sparse"))

    def _is_shared(self, path: str) -> bool:
        return self._grants.writable(path) and not nearest(path, self._copied)


def patterns(tree: str, files: list[str]) -> bytes:
    return os.fsencode("".join(f"{git.pattern(tree, path)}\n" for path in sorted(files)))
