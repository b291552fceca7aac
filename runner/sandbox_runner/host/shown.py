"""`filesystem.mounts`: a host path that is shown at another.

Guards go by a file's own path, so they do not reach the place where it is shown. A source that
would need one is refused.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack

from sandbox_policy import sealed
from sandbox_policy.paths import Pattern, ancestors, nearest, within
from sandbox_policy.protected import is_protected
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import git, paths, placeholder, sockets, trusted
from sandbox_runner.host.grants import Grants
from sandbox_runner.host.guards import Guards
from sandbox_runner.inside import landlock
from sandbox_runner.plan.mounts import Mount
from sandbox_runner.plan.rights import check

# Each is mounted here first, so that it can be shown again if a save on the host detaches it.
_STAGE = "/dev/.sandbox/shown"
_KERNELS = ("/proc", "/dev", "/sys")


class Shown:
    def __init__(
        self, policy: sealed.Policy, grants: Grants, guards: Guards, undo: ExitStack
    ) -> None:
        """`undo` removes what is made on the host to mount over."""
        if policy.runtime != "namespaces":
            raise SandboxError(
                f"the {policy.runtime} runtime cannot enforce filesystem.mounts",
                "remove it, or use `runtime: namespaces`",
            )
        self._policy, self._grants, self._guards = policy, grants, guards
        self.binds: list[Mount] = []
        self.shows: list[Mount] = []
        self.written: list[str] = []
        self.weaker: list[str] = []
        for number, wanted in enumerate(policy.filesystem.mounts):
            source, stage = self._source(wanted), f"{_STAGE}/{number}"
            # A source serves one mount, and is known by its spelling. So each gets its own.
            self.binds.append(Mount("bind", stage, "/" * (number + 1) + source, wanted.write))
            self.shows.append(Mount("show", self._place(wanted, source, undo), stage))
            self.written += [source] if wanted.write else []
        places = [step.path for step in self.shows]
        for place in places:
            if places.count(place) > 1 or nearest(os.path.dirname(place), places):
                raise _refused(place, "it lies in another mount")
            guards.hide(place, secret=True)  # What is under it stays, and git leaves it alone.

    def refuse_writes(self) -> None:
        for source in self.written:
            raise _refused(
                source, "this run works on a copy, and a writable mount would not be one"
            )

    def report(self, started: int) -> Iterator[str]:
        for source in filter(paths.is_directory, self.written):
            found = sorted(
                p for p in trusted.Survey([source], started).trusted if within(p, source)
            )
            if found:
                more = f" and {len(found) - 1} more like it" * (len(found) > 1)
                yield f"the host may run or trust the new {found[0]}{more}: read it first"

    def _source(self, wanted: sealed.Mount) -> str:
        grants, guards = self._grants, self._guards
        found = paths.resolve(wanted.source)
        source, status = found.path, paths.status(found.path)
        if link := grants.planted(found):
            raise _refused(wanted.source, f"a sandbox could have made the link {link}")
        if status is None:
            raise _refused(wanted.source, "it does not exist")
        check(source, status.st_mode, wanted.write)
        if _overlaps(source, guards.private):
            raise _refused(source, "it is, or holds, a key or a file of ours")
        if source in guards.replaced:
            raise _refused(source, "it holds a token or a password")
        inner = self._inspect(source) if paths.is_directory(source) else set()
        if wanted.write:
            fixed = {path for path, writable in grants.rights.items() if not writable}
            guarded = {*inner, *guards.fixed, *guards.trusted, *guards.reserved, *guards.links}
            read_only = grants.covers(source) and not grants.writable(source)
            if read_only or any(within(path, source) for path in fixed):
                raise _refused(source, "it is, or holds, something read-only")
            if is_protected(source, grants.workdir) or _overlaps(source, guarded):
                raise _refused(source, "the host would run or trust what is written there")
        return source

    def _inspect(self, source: str) -> set[str]:
        """Refuse a directory that holds something to hide. Return what it holds to protect."""

        def closed(path: str) -> None:
            raise _refused(source, f"{path} cannot be searched")

        patterns = [Pattern(entry) for entry in self._policy.filesystem.absent]
        named = [paths.resolve(pattern.base).path for pattern in patterns if not pattern.parts]
        matches = paths.search([pattern for pattern in patterns if pattern.parts], [source], closed)
        survey = trusted.Survey([source])
        live = [
            *sockets.Table(lambda path: within(path, source)).new(),
            *sockets.live(survey.special),
        ]
        stores = map(os.path.expanduser, git.CREDENTIALS)
        if survey.git_directories:
            raise _refused(source, "it holds a repository, whose settings could not be guarded")
        for path in (*named, *matches, *self._guards.hidden, *live, *stores):
            if path != source and within(path, source) and os.path.lexists(path):
                raise _refused(source, f"{path} could not be guarded there")
        if landlock.abi() < landlock.GUARDS_SOCKETS:
            self.weaker.append(f"a socket that you bind in {source} during the run can be reached")
        return {path for path in survey.trusted if within(path, source)}

    def _place(self, wanted: sealed.Mount, source: str, undo: ExitStack) -> str:
        grants, (parent, name) = self._grants, os.path.split(wanted.at)
        found = paths.resolve(parent if grants.covers(parent) else "/")
        place = os.path.join(found.path, name) if grants.covers(parent) else wanted.at
        if link := grants.planted(found):
            raise _refused(wanted.at, f"a sandbox could have made the link {link}")
        granted = {grants.workdir, *grants.rights} - self._guards.protected
        if nearest(place, _KERNELS) or any(within(path, place) for path in granted):
            raise _refused(place, "it would cover a grant, or a directory of the sandbox's own")
        if not self._guards.hidden.isdisjoint(ancestors(place)):
            raise _refused(place, "it lies in a hidden directory")
        if grants.writable(place):
            try:
                placeholder.hold(place, paths.is_directory(source), undo)
            except OSError as error:
                raise SandboxError(
                    f"filesystem.mounts cannot use {place}: it cannot be made ({error.strerror})",
                    "see that its folder exists, and that you can write there",
                ) from None
        if grants.covers(place) and paths.status(place):
            if paths.is_directory(place) != paths.is_directory(source):
                raise _refused(place, f"only one of it and {source} is a directory")
        return place


def _overlaps(path: str, others: set[str]) -> bool:
    return any(within(path, other) or within(other, path) for other in others)


def _refused(path: str, why: str) -> SandboxError:
    return SandboxError(
        f"filesystem.mounts cannot use {path}: {why}", "name another path, or remove that entry"
    )
