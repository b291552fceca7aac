"""What a run would find inside: a path, a variable or a system call. The run's own code answers."""

import os
from contextlib import closing
from functools import cached_property

from sandbox_policy.load.lines import Lines
from sandbox_policy.paths import nearest
from sandbox_policy.sealed import Policy
from sandbox_runner.host import paths, rundir
from sandbox_runner.host.ceilings import held
from sandbox_runner.host.files import Files
from sandbox_runner.plan import filter as filters

Answer = tuple[str, list[str]]  # The action, and a line for each reason.
VERBS = ("READ", "WRITE", "ENV", "CALL")


def as_it_runs(policy: Policy, ceiling: str | None) -> Policy:
    """Nothing starts, so a ceiling may lie anywhere, as it does in a repository of policies."""
    return held(policy, rundir.ceilings(ceiling), vouch=False)


class Inside:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._files: Files | None = None

    def plan(self) -> Files:
        """Raises if the run would not start with its grants."""
        if self._files is None:
            with closing(Files(self._policy, "")) as files:
                files.guard([], [])
            self._files = files
        return self._files

    def answer(self, verb: str, what: str) -> Answer:
        process = self._policy.process
        if verb == "ENV":
            if what in process.env:
                return "allow", ["why: process.env passes the host's value in"]
            return "deny", ["why: process.env does not pass the host's value in"]
        if verb == "CALL":
            rules = filters.rules(process)
            found = [it for it in rules if it.action == "allow" and it.call == what.lower()]
            if not found:
                return "deny", ["why: the filter does not list it"]
            some = ", with some arguments" * all(rule.matches for rule in found)
            return "allow", [f"why: the filter allows it{some}"]
        spelled = os.path.join(self._policy.workdir, os.path.expanduser(what))
        action, lines = self._path(spelled, verb == "WRITE")
        real = paths.resolve(spelled).path
        return action, lines + [f"it leads to {real}"] * (real != os.path.normpath(spelled))

    def _path(self, spelled: str, write: bool) -> Answer:
        grants, guards, found = self.plan().grants, self.plan().guards, paths.resolve(spelled)
        mounts = {mount.at: mount for mount in self._policy.filesystem.mounts}
        if at := nearest(os.path.normpath(spelled), mounts):
            how = "writable" if mounts[at].write else "read-only"
            why = f"why: a mount shows {mounts[at].source} at {at}, {how}"
            return "allow" if mounts[at].write >= write else "deny", [why, *self._at("mounts", at)]
        for path in (*found.links, found.path):
            if mask := nearest(path, guards.hidden):
                return "deny", [f"why: {mask} is hidden", *self._at("absent", mask)]
        if unseen := grants.unseen(found):
            return "deny", [f"why: no grant covers the host's {unseen[0]}"]
        top = nearest(found.path, grants.rights) or found.path
        if write and not grants.writable(found.path):
            if nearest(found.path, guards.protected | guards.fixed):
                return "deny", [f"why: {top} is protected, since the host may run or trust it"]
            return "deny", [f"why: {top} is read-only", *self._at("read", top)]
        key, how = ("write", "writable") if grants.writable(top) else ("read", "readable")
        return "allow", [f"why: {top} is {how}", *self._at(key, top)]

    @cached_property
    def _lines(self) -> Lines:
        return Lines(self._policy)

    def _at(self, key: str, path: str) -> list[str]:
        place = self._lines.item(f"filesystem.{key}", path)
        return [f"{place.file}:{place.line}: {place.text}"] if place else []
