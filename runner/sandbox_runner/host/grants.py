"""Resolve a policy's `read` and `write` entries, once."""

import os
import stat

from sandbox_policy.paths import Pattern, nearest, within
from sandbox_policy.sealed import Policy
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import history, paths
from sandbox_runner.host.paths import Resolved

_BESIDE_USR = ("/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32")


class Grants:
    """Host paths that hold no link. Each appears inside at the same place."""

    def __init__(self, policy: Policy) -> None:
        self.rights: dict[str, bool] = {}  # Path: whether it is writable.
        self.links: dict[str, str] = {}  # So that the policy's own spellings work inside.
        self.named: set[str] = set()  # Written out in `write`, which lifts a protection.
        self.missing: list[str] = []
        self.workdir = os.path.realpath(policy.workdir)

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
            for path in _BESIDE_USR:
                self.add(paths.resolve(path), False, alone=True)

    def planted(self, found: Resolved) -> str | None:
        """The first link on the way to `found` that a sandbox could have made."""
        for link in found.links:
            if self.hostile(os.path.dirname(link)) or history.could_have_made(link):
                return link
        return None

    def hostile(self, path: str) -> bool:
        return nearest(path, self._hostile) is not None

    def covers(self, path: str) -> bool:
        return nearest(path, self.rights) is not None

    def writable(self, path: str) -> bool:
        return self.rights.get(nearest(path, self.rights) or "", False)

    def add(self, found: Resolved, writable: bool, alone: bool = False) -> bool:
        """Grant `found` if it exists. With `alone`, only if no other grant shows it."""
        status = paths.status(found.path)
        if status is None:
            return False
        _check(found.path, status, writable)
        self.links.update(found.links)
        if not (alone and self.covers(found.path)):
            # Listed under both keys, a path is read-only.
            self.rights[found.path] = writable and self.rights.get(found.path, True)
        return True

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


def _check(path: str, status: os.stat_result, writable: bool) -> None:
    if path == "/" and writable:
        raise SandboxError("/ cannot be writable", "name the directories that the command writes")
    if within(path, "/proc"):
        raise SandboxError(f"{path} cannot be granted", "remove it: a sandbox has its own /proc")
    if within(path, "/sys") and writable:
        raise SandboxError(f"{path} cannot be writable", "move it to filesystem.read")
    if within(path, "/dev") and not within(path, "/dev/shm"):
        raise SandboxError(f"{path} cannot be granted", "name a device in filesystem.devices")
    if not (stat.S_ISDIR(status.st_mode) or stat.S_ISREG(status.st_mode)):
        raise SandboxError(
            f"{path} is neither a file nor a directory",
            "remove it: the host's sockets and pipes stay outside, and network.tunnels gives TCP",
        )
