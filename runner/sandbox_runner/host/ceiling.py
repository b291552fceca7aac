"""Hold a policy's files under its ceilings. Every path here is real: its links are followed."""

import os
from collections.abc import Iterable, Iterator

from sandbox_policy.ceiling_keys import Beyond, hidden_by
from sandbox_policy.errors import PolicyError
from sandbox_policy.paths import Pattern, ancestors, nearest, within
from sandbox_policy.protected import is_protected
from sandbox_policy.sealed import Filesystem, Policy, from_json
from sandbox_runner.host import history, paths
from sandbox_runner.host.grants import BESIDE_USR, Grants


class Reach:
    """What one ceiling lets a policy do with each path."""

    def __init__(self, name: str, ceiling: Policy) -> None:
        self.name, self.files, self._project = name, ceiling.filesystem, ceiling.workdir
        self._hidden = [Pattern(entry) for entry in hidden_by(ceiling)]
        self._patterns = [(Pattern(entry), True) for entry in self.files.write]
        self._patterns += [(Pattern(entry), False) for entry in self.files.read]
        if any(pattern.covers("/usr") for pattern, _ in self._patterns):
            self._patterns += [(Pattern(path), False) for path in BESIDE_USR]
        self._entries = [(it, self.believed(it.base), write) for it, write in self._patterns]
        self.named = {base for it, base, write in self._entries if write and not it.parts}

    def believed(self, path: str) -> str:
        """A link that a project, a user or a sandbox made must not widen what the ceiling lists."""
        found, to_home = paths.resolve(path), paths.resolve(os.path.expanduser("~")).links
        for link in found.links.keys() - to_home.keys():
            in_project = self._project != "/" and within(link, self._project)
            if in_project or os.lstat(link).st_uid or history.could_have_made(link):
                home = os.path.expanduser("~").rstrip("/")
                return paths.home() + path[len(home) :] if home and within(path, home) else path
        return found.path

    def entry(self, path: str) -> tuple[str, bool] | None:
        """Where the deepest entry that covers `path` matches, and whether it lets it be written."""
        way = [*reversed([*ancestors(path)]), path]
        found = [
            (next(top for top in way if pattern.covers(top.rstrip("/"), base)), write)
            for pattern, base, write in self._entries
            if pattern.covers(path.rstrip("/"), base)
        ]
        return min(found, key=lambda it: (-len(it[0]), it[1]), default=None)

    def allows(self, path: str, write: bool) -> bool:
        entry = self.entry(path)
        return entry is not None and entry[1] >= write

    def hides(self, path: str) -> bool:
        return any(it.covers(path, paths.resolve(it.base).path) for it in self._hidden)

    def hidden_under(self, tops: Iterable[str]) -> list[str]:
        return _matches(self._hidden, tops)

    def edges_under(self, tops: Iterable[str]) -> Iterator[tuple[str, bool]]:
        """Each path at which writing ends or starts again. A link may end it, but not start it."""
        for path in _matches([it for it, write in self._patterns if not write], tops):
            yield path, False
        for path in _matches([it for it, write in self._patterns if write], tops):
            if (entry := self.entry(path)) == (path, True):
                yield entry


class Held:
    """Make it before anything is added to `grants`, and call `keep_protected` after the guards."""

    def __init__(self, policy: Policy, grants: Grants) -> None:
        self._policy, self._grants = policy, grants
        self._wanted, self._named = dict(grants.rights), set(grants.named)
        self._reaches = [Reach(name, from_json(text)) for name, text in policy.ceilings]
        for reach in self._reaches:
            self._check_grants(reach)
            self._check_programs(reach)
            self._check_sources(reach)
        for reach in self._reaches:
            self._narrow(reach)

    def keep_protected(self, trusted: set[str]) -> None:
        """What the host would run stays read-only, unless the ceiling too names it in `write`."""
        grants = self._grants
        written = [it for it, write in self._wanted.items() if write and grants.writable(it)]
        for reach in self._reaches:
            for path in sorted({*written, *self._named}):
                top, guard = nearest(path, reach.named) or "/", nearest(path, trusted)
                lifts = is_protected(path, grants.workdir) and not is_protected(top, grants.workdir)
                if lifts or (guard and not within(top, guard)):
                    raise self._beyond(reach, path, True, ", which the host may run or trust,")

    def _check_grants(self, reach: Reach) -> None:
        files = self._policy.filesystem
        patterns = map(Pattern, (*files.read, *files.write))
        spelt_out = {paths.resolve(it.base).path for it in patterns if not it.parts}
        for path, write in self._wanted.items():
            if reach.hides(path):
                if path in spelt_out:  # What a pattern matched is only masked.
                    raise self._beyond(reach, path, write, ", which is hidden,")
            elif not reach.allows(path, write):
                raise self._beyond(reach, path, write)

    def _check_programs(self, reach: Reach) -> None:
        for name in self._policy.filesystem.programs:
            if name not in reach.files.programs and not reach.allows("/", False):
                from sandbox_runner.host.programs import grant_programs  # noqa: PLC0415

                alone = Grants(self._policy._replace(filesystem=Filesystem()))
                grant_programs((name,), alone)
                for path in alone.rights:
                    if not reach.allows(path, False):
                        raise self._error(reach, "programs", f"{name}, which needs {path},")

    def _check_sources(self, reach: Reach) -> None:
        """These are shown at another path, where no mask or read-only mount would follow them."""
        for key, spelled, write in _sources(self._policy.filesystem):
            path = paths.resolve(spelled).path
            listed = any(
                (key, path) == (kind, reach.believed(other)) and write <= writable
                for kind, other, writable in _sources(reach.files)
            )
            tops = [path, *self._wanted]
            hidden = reach.hidden_under(tops)
            inner = [it for it in hidden if it != path and within(it, path)]
            if write:
                inner += [it for it, on in reach.edges_under(tops) if not on and within(it, path)]
            closed = reach.hides(path) or nearest(path, hidden) or not reach.allows(path, write)
            what = f"{'writing' if write else 'reading'} {spelled}{_really(spelled, path)}"
            if closed and not listed:
                raise self._error(reach, key, what)
            if inner:
                raise self._error(reach, key, f"{what}, which holds {inner[0]},")

    def _narrow(self, reach: Reach) -> None:
        grants = self._grants
        tops = [path for path, write in grants.rights.items() if write]
        edges = sorted(reach.edges_under(tops), reverse=True)  # At one path, read-only comes last.
        grants.rights.update({path: write for path, write in edges if grants.writable(path)})
        grants.named &= reach.named

    def _beyond(self, reach: Reach, path: str, write: bool, why: str = "") -> PolicyError:
        key, spelled = "write" if write else "read", path
        for pattern in map(Pattern, getattr(self._policy.filesystem, key)):
            base = paths.resolve(pattern.base).path
            if path in (_matches([pattern], ["/"]) if pattern.parts else [base]):
                spelled = pattern.text
        what = f"{'writing' if write else 'reading'} {spelled}{_really(spelled, path)}{why}"
        return self._error(reach, key, what)

    def _error(self, reach: Reach, key: str, what: str) -> PolicyError:
        return placed(self._policy, Beyond(what, f"filesystem.{key}", reach.name))


def placed(policy: Policy, beyond: Beyond) -> PolicyError:
    """With the line to change."""
    from sandbox_policy.load.lines import Lines  # noqa: PLC0415

    cause = f"{beyond.key}: {beyond.what} is beyond the ceiling {beyond.ceiling}"
    change = "remove or narrow it" if policy.source else "use a policy without it"
    fix = f"{change}, or have the ceiling's owner list it there"
    return Lines(policy).error(beyond.key, beyond.what, cause, fix)


def _really(spelled: str, path: str) -> str:
    return "" if spelled == path else f" (that is, {path})"


def _sources(files: Filesystem) -> Iterator[tuple[str, str, bool]]:
    for mount in files.mounts:
        yield "mounts", mount.source, mount.write
    if files.rootfs:
        yield "rootfs", files.rootfs, False
    if (image := files.image) and image.startswith("/"):
        yield "image", image if os.path.lexists(image) else image.partition(":")[0], False


def _matches(patterns: list[Pattern], tops: Iterable[str]) -> list[str]:
    """The real paths that exist of those that `patterns` name. Wild ones are sought in `tops`."""
    found = [pattern.base for pattern in patterns if not pattern.parts]
    found += paths.search([it for it in patterns if it.parts], tops, lambda _: None)
    return [real for path in found if paths.status(real := paths.resolve(path).path)]
