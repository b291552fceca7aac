"""The repositories that one sandbox can write, from the plan to the report.

Most runs never ask anything of the host, so `service` is loaded at the first sign that one does.
"""

import collections
import os
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

from sandbox_gateway.link.events import Event
from sandbox_policy.paths import nearest, within
from sandbox_runner import linux
from sandbox_runner.host import git, paths
from sandbox_runner.host.grants import Grants
from sandbox_runner.host.guards import Guards
from sandbox_runner.host.repository import astray
from sandbox_runner.host.repository.in_place import MARKS, PROGRAMS, InPlace
from sandbox_runner.host.repository.tips import Tips
from sandbox_runner.host.watch import Watch
from sandbox_runner.inside.mounts import open_path
from sandbox_runner.plan.mounts import Mount

if TYPE_CHECKING:
    from sandbox_runner.host.repository.service import Service

_MOST_LINES = 20
_MOST_TIPS = 64  # Each holds a descriptor.


class Repositories:
    """Call `make_room`, `plan` and `start`, in that order; a guest has only the last."""

    def __init__(self, grants: Grants, guards: Guards, copied: Container[str]) -> None:
        self.handlers: dict[int, Callable[[], Iterable[Event]]] = {}
        self._grants, self._guards, self._copied = grants, guards, copied
        self._plan: InPlace | None = None
        self._service: Service | None = None
        self._tips: dict[str, Tips] = {}
        self._events: collections.deque[Event] = collections.deque()
        self._undo = ExitStack()

    def make_room(self, *copies: Container[str]) -> None:
        """A protected folder is read-only, so the command could not make these in it."""
        for path in self._guards.made:
            if any(nearest(path, places) for places in copies):
                continue
            directory, name = os.path.split(path)
            with suppress(OSError):
                parent = self._undo.enter_context(linux.closing(open_path(directory)))
                os.mkdir(name, dir_fd=parent)
                self._undo.callback(_remove_if_empty, name, parent)
                if os.geteuid() == 0:
                    owner = os.fstat(parent)
                    os.chown(name, owner.st_uid, owner.st_gid, dir_fd=parent, follow_symlinks=False)
                self._grants.rights[path] = True

    def plan(
        self, run_dir: str, search: str, mounts: list[Mount], guard_mounts: list[Mount]
    ) -> dict[str, str]:
        """Add to both lists, and return the variables to set. `search` is PATH, if the host's."""
        grants = self._grants
        if all(nearest(path, self._copied) for path in self._guards.survey.git_directories):
            return {}

        def find(name: str) -> str | None:
            places = (f"{folder}/{name}" for folder in search.split(":") if folder)
            runnable = (path for path in places if os.access(path, os.X_OK))
            return next((p for p in runnable if grants.covers(os.path.realpath(p))), None)

        self._plan = plan = InPlace(grants, self._guards, self._copied, run_dir)
        wrapped = plan.wrap(find, guard_mounts)
        mounts += plan.mounts
        guard_mounts += plan.detours
        return {"PATH": f"{PROGRAMS}:{search}"} if wrapped else {}

    def start(self, watch: Watch, host_ids: tuple[int, int] | None) -> None:
        grants, plan = self._grants, self._plan
        trees = [tree for tree in self._guards.work_trees if within(grants.workdir, tree)]
        directories = list(map(git.directory_of, trees))
        directories += [tree.directory for tree in plan.trees] if plan else []
        commons = dict.fromkeys(map(git.common_directory, filter(None, directories)))
        for common in list(filter(grants.writable, commons))[:_MOST_TIPS]:
            self._tips[common] = Tips(common)
            self._undo.callback(self._tips[common].close)
        if plan:
            if host_ids:
                plan.folder.give(*host_ids)
            self._wake = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
            self._undo.callback(os.close, self._wake)
            self._undo.callback(self._stop)
            self.handlers[self._wake] = self._take_events
            self._copies = {f"{plan.folder.path}/{name}" for name in plan.configs.values()}
            watch.follow([*plan.configs, f"{plan.folder.path}/"], self._on_save)

    def report(self, started: int) -> Iterator[str]:
        self._stop()
        shared = {
            directory
            for directory in self._guards.survey.git_directories
            if self._grants.writable(directory) and not nearest(directory, self._copied)
        }
        lines = [line for it in sorted(shared) for line in astray.disarm(it, started, shared)]
        yield from lines[:_MOST_LINES]
        yield from self._service.report() if self._service else ()
        for tree in self._plan.trees if self._plan else ():
            if paths.status(f"{tree.directory}/{MARKS}"):
                yield (
                    f"git was stopped in {tree.path}, and may pass over changes to some files: "
                    "run `git update-index --no-skip-worktree` on those that `git ls-files -t` "
                    "marks S"
                )

    def close(self) -> None:
        self._undo.close()

    def _on_save(self, path: str) -> None:
        assert self._plan
        if not path or path.endswith(".ask") or path in self._copies or path in self._plan.configs:
            self._serving().wake()

    def _serving(self) -> "Service":
        from sandbox_runner.host.repository.service import Service  # noqa: PLC0415

        assert self._plan
        self._service = self._service or Service(self._plan, self._tips, self._tell)
        return self._service

    def _stop(self) -> None:
        """The command's last change may have come after the watch's last look."""
        if plan := self._plan:
            copies = ((self._guards.configs[path], name) for path, name in plan.configs.items())
            if self._service or any(it.shown != plan.folder.read(name) for it, name in copies):
                self._serving().stop()

    def _tell(self, event: Event) -> None:
        self._events.append(event)
        os.eventfd_write(self._wake, 1)

    def _take_events(self) -> Iterator[Event]:
        with suppress(BlockingIOError):
            os.eventfd_read(self._wake)
        while self._events:
            yield self._events.popleft()


def _remove_if_empty(name: str, parent: int) -> None:
    with suppress(OSError):
        os.rmdir(name, dir_fd=parent)
