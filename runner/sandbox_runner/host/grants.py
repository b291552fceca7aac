"""Resolve a policy's `read` and `write` entries, once."""

import os

from sandbox_policy.paths import Pattern, nearest
from sandbox_policy.sealed import Policy
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import history, paths
from sandbox_runner.host.paths import Resolved
from sandbox_runner.plan.rights import Rights, check

BESIDE_USR = ("/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32")


class Grants(Rights):
    def __init__(self, policy: Policy) -> None:
        super().__init__(os.path.realpath(policy.workdir))
        self.named: set[str] = set()  # Written out in `write`, which lifts a protection.
        self.missing: list[str] = []

        wanted = []
        for entries, writable in ((policy.filesystem.write, True), (policy.filesystem.read, False)):
            for entry in entries:
                pattern = Pattern(entry)
                wanted.append((pattern, paths.resolve(pattern.base), writable))
        matches = [
            paths.search([pattern], ["/"], lambda _: None) if pattern.parts else [base.path]
            for pattern, base, _ in wanted
        ]
        # An earlier run may have had another policy, but it most likely wrote the workspace.
        self._hostile = {self.workdir} - {"/", paths.home()}
        self._hostile.update(
            os.path.realpath(m.source) for m in policy.filesystem.mounts if m.write
        )
        for (_, _, writable), found in zip(wanted, matches, strict=True):
            self._hostile.update(found if writable else ())

        suspect = []
        for (pattern, base, writable), found in zip(wanted, matches, strict=True):
            for path in found:
                end = paths.resolve(path) if pattern.parts else Resolved(path, {})
                end = Resolved(end.path, base.links | end.links)
                if pattern.parts and not (os.path.isdir(end.path) or os.path.isfile(end.path)):
                    continue
                if self.planted(end):
                    suspect.append((pattern, end, writable))
                elif self.add(end, writable):
                    self.named.update([path] if writable and not pattern.parts else [])
                elif writable:
                    self.missing.append(path)
        for pattern, end, writable in suspect:
            self._narrow(pattern, end, writable)
        if nearest("/usr", self.rights) and not (
            policy.filesystem.image or policy.filesystem.rootfs
        ):
            for path in BESIDE_USR:
                self.add(paths.resolve(path), False, alone=True)

    def planted(self, found: Resolved) -> str | None:
        """The first link on the way to `found` that a sandbox could have made."""
        for link in found.links:
            if self.hostile(os.path.dirname(link)) or history.could_have_made(link):
                return link
        return None

    def unseen(self, found: Resolved) -> list[str]:
        """The links on the way to `found`, and its end, that are not there inside."""
        return [p for p in (*found.links, found.path) if not self.covers(p) and p not in self.links]

    def hostile(self, path: str) -> bool:
        return nearest(path, self._hostile) is not None

    def add(self, found: Resolved, writable: bool, alone: bool = False) -> bool:
        """Grant `found` if it exists. With `alone`, only if no other grant shows it."""
        status = paths.status(found.path)
        if status is None:
            return False
        check(found.path, status.st_mode, writable)
        self.links.update(found.links)
        if not (alone and self.covers(found.path)):
            # Listed under both keys, a path is read-only.
            self.rights[found.path] = writable and self.rights.get(found.path, True)
        return True

    def offer(self, path: str) -> str:
        """Show a path that programs need, unless a planted link leads to it. Return its end."""
        found = paths.resolve(path)
        if not self.planted(found):
            self.add(found, False, alone=True)
        return found.path

    def _narrow(self, pattern: Pattern, found: Resolved, writable: bool) -> None:
        """An entry that passes through a planted link may take a right away, but never add one."""
        if self.writable(found.path) if writable else self.covers(found.path):
            if not writable and self.writable(found.path) and paths.status(found.path):
                self.rights[found.path] = False
        elif not pattern.parts:
            raise SandboxError(
                f"{pattern.text} leads to {found.path} through the link {self.planted(found)}, "
                "which a sandbox could have made",
                "remove the link; or if you made it yourself, name its target in the policy",
            )
