"""A named workspace: a whole copy of the project, shown at the project's own path.

An overlay would start sooner, but would show the user's later edits and saves through it, and could
not rename a directory. The host runs nothing in a copy, so nothing in it is protected.
"""

import os
from collections.abc import Container, Iterable, Iterator
from typing import NoReturn

from sandbox_policy.paths import nearest, within
from sandbox_policy.sealed import Policy
from sandbox_runner import linux
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import history, paths, rundir, store, uses
from sandbox_runner.host.streams import closed
from sandbox_runner.inside.mounts import open_path
from sandbox_runner.inside.scaffold import make
from sandbox_runner.inside.steps import step as attempt
from sandbox_runner.plan.mounts import Mount
from sandbox_runner.workspace import cloning, manifest
from sandbox_runner.workspace.apply import first_few
from sandbox_runner.workspace.record import Workspace
from sandbox_runner.workspace.repository import Repository
from sandbox_runner.workspace.tree import Tree


def root(workspace: Workspace) -> str:
    """The folder that holds each copied place, at the path that it has on the host."""
    return f"{workspace.path}/root"


class CheckoutTree(Tree):
    def __init__(
        self,
        policy: Policy,
        workspace: Workspace,
        repository: Repository,
        *,
        protect: Iterable[str] = (),
        run_dir: str,
    ) -> None:
        self._workspace, self._repository, self._copy = workspace, repository, root(workspace)
        top, common = repository.top, repository.common
        self._places = [top] if within(common, top) else sorted([top, common])
        super().__init__(policy, protect=protect, run_dir=run_dir)

    def guard(self, protect: Iterable[str], views: list[str]) -> None:
        """Learn from the host's files what is hidden, then lift every guard from the copies."""
        grants, top = self.grants, self._repository.top
        if not grants.writable(top):
            raise SandboxError(
                f"a workspace is a copy of all of {top}, which the policy does not make writable",
                f"add {top} to filesystem.write, and check that filesystem.absent covers it",
            )
        self._grants_repository = grants.covers(self._repository.common)
        own = {path: write for path, write in grants.rights.items() if within(path, top)}
        own |= {place: grants.rights.get(place, True) for place in self._places}
        grants.rights.update(own)
        self.private = self._places
        super().guard(protect, views)
        for place in {*self._places, self._repository.common, self._repository.directory}:
            if nearest(place, self.guards.hidden) or not grants.covers(place):
                raise SandboxError(
                    f"a workspace needs a copy of {place}, which the policy hides",
                    "narrow filesystem.absent, or use --review",
                )
        for source in filter(self._is_copied, self._shown.written if self._shown else ()):
            raise SandboxError(
                f"filesystem.mounts would let a workspace write your own {source}",
                "make that mount read-only, or move its source out of the project",
            )
        self.hidden = set(filter(self._is_copied, self.guards.hidden))
        for path in list(filter(self._is_copied, grants.rights)):
            del grants.rights[path]
        grants.rights.update({p: write for p, write in own.items() if not nearest(p, self.hidden)})
        self.uppers.update({place: self._copy + place for place in self._places})

    def granted(self, copied: Container[str]) -> Iterator[Mount]:
        yield from (step for step in super().granted(copied) if not self._is_copied(step.path))
        for path in filter(self._is_copied, sorted(self.grants.rights)):
            if path in self._places:
                yield Mount("bind", path, self._copy + path, writable=self.grants.rights[path])
            else:
                yield Mount("rebind", path, writable=self.grants.rights[path])

    def arrange(self, steps: list[Mount]) -> None:
        super().arrange(steps)
        self.guard_mounts = [
            step
            for step in self.guard_mounts
            if step.kind == "show" or not self._is_copied(step.path)
        ]
        self.mounts = [s for s in self.mounts if s in steps or not self._is_copied(s.path)]

    def report(self) -> list[str]:
        """What is in the copies reaches the host only as a commit or by an apply, which name it."""
        self.uppers.update(dict.fromkeys(self._places, os.devnull))
        return super().report()

    def hints(self) -> list[str]:
        self.guards.ours = [path for path in self.guards.ours if not self._is_copied(path)]
        return super().hints()

    def snapshot(self) -> NoReturn:
        raise SandboxError("a named workspace takes no snapshot", "use copy_on_write=True instead")

    def fill(self) -> list[str]:
        """Make the copies. Return a sentence for each path that they lack."""
        top, _, common = self._repository
        self._check_pointer()
        if paths.read(f"{common}/objects/info/alternates").strip():
            raise SandboxError(
                f"{common} borrows objects from another repository, which a workspace cannot see",
                "run `git repack -a -d` there, then remove objects/info/alternates",
            )
        if os.path.lexists(self._copy):  # Of a first start that was killed.
            rundir.remove_tree(self._copy)
        skip = self.hidden | {f"{common}/credentials", *self._places, common}
        try:
            unread = cloning.copy_git_directory(common, self._copy, skip)
            unread += cloning.copy_work_tree(top, self._copy, skip)
            cloning.scrub([f"{common}/config"], self._copy)  # It may include a file of the project.
            # For what the user made while they were copied.
            self._search_copies(self.policy.filesystem.absent)
            for path in sorted(self.hidden):
                if paths.is_directory(self._copy + path):
                    rundir.remove_tree(self._copy + path)
                elif paths.status(self._copy + path):
                    os.unlink(self._copy + path)
            with closed(os.open(self._copy, os.O_RDONLY)) as fd:
                linux.call("syncfs", fd)
        except OSError as error:
            raise SandboxError(
                f"cannot copy {top} to {self._workspace.path}: {error.strerror}",
                "free space there, or set XDG_STATE_HOME to a directory on another disk",
            ) from None
        copied = manifest.scan(top, self._copy + top, unread.append)
        manifest.write(self._workspace, manifest.Manifest(copied, {}))
        return first_few([f"{path} cannot be read, so the workspace lacks it" for path in unread])

    def hide_more(self) -> list[str]:
        """Move out of the copies what came from the host, and is hidden only now. Return it."""
        self._search_copies(
            set(self.policy.filesystem.absent) - set(self._workspace.record.searched)
        )
        new = self.hidden.difference(self._workspace.record.hidden)
        if not (there := sorted(path for path in new if paths.status(self._copy + path))):
            return []
        copied = manifest.read(self._workspace).copied
        moved = []
        for path in there:
            if (path in copied or "/.git/" in path) and paths.status(self._copy + path):
                os.makedirs(aside := f"{self._workspace.path}/hidden/{os.urandom(4).hex()}")
                os.rename(self._copy + path, f"{aside}/{os.path.basename(path)}")
                moved.append(path)
        return moved

    def make_mount_points(self) -> list[str]:
        """An empty file or folder where the copies lack one for `filesystem.mounts`."""
        made = []
        for path in (step.path for step in self.guard_mounts if step.kind == "show"):
            if not self._is_copied(path) or paths.status(self._copy + path):
                continue
            folder, name = os.path.split(self._copy + path)
            with attempt(f"make a place for {path} in the workspace"):
                with closed(open_path(folder)) as parent:
                    make(name, paths.is_directory(path), parent)
            made.append(path)
        return made

    def _lasting_home(self, name: str) -> str:
        """Not the project's: agents file conversations by path, which all workspaces share."""
        uses.check_home(name)
        return store.directory(store.WORKSPACES, self._workspace.name, "homes", name)

    def _check_pointer(self) -> None:
        """Another repository may still list this path, for a worktree that has been deleted."""
        top, _, common = self._repository
        is_inner = within(top, common.partition("/.git/")[0].removesuffix("/.git"))
        if not (is_inner or self._grants_repository) and history.could_have_made(f"{top}/.git"):
            raise SandboxError(
                f"a sandbox could have written {top}/.git, which leads to {common}",
                f"if that is this project's repository, add {common} to filesystem.write",
            )

    def _search_copies(self, absent: Iterable[str]) -> None:
        patterns = [paths.Pattern(entry) for entry in absent]
        wild = [pattern for pattern in patterns if pattern.parts]
        self.hidden.update(paths.search(wild, self._places, lambda _: None, self._copy))
        self.hidden.update(p.base for p in patterns if not p.parts and self._is_copied(p.base))

    def _is_copied(self, path: str) -> bool:
        return any(within(path, place) for place in self._places)
