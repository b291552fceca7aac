"""Which host paths a sandbox may read or write, and which it never may."""

import stat

from sandbox_policy.paths import nearest, within
from sandbox_runner.errors import SandboxError

_SYSTEM_TREES = ("/usr", "/etc", "/sys", "/boot", "/run", "/bin", "/sbin", "/lib", "/lib64")
_SYSTEM_TOPS = ("/", "/opt", "/var", "/var/lib", "/var/log", "/home", "/tmp", "/srv", "/nix")


class Rights:
    """Host paths with no link in them. Each appears inside at the same place."""

    def __init__(self, workdir: str) -> None:
        self.workdir = workdir
        self.rights: dict[str, bool] = {}  # Path: whether it is writable. The deepest wins.
        self.links: dict[str, str] = {}  # So that the policy's own spellings work inside.

    def covers(self, path: str) -> bool:
        return nearest(path, self.rights) is not None

    def writable(self, path: str) -> bool:
        return self.rights.get(nearest(path, self.rights) or "", False)


def is_system(path: str) -> bool:
    """Read-only, these are shown as any user sees them: /etc must not bring /etc/shadow."""
    return path in _SYSTEM_TOPS or any(within(path, top) for top in _SYSTEM_TREES)


def check(path: str, mode: int, writable: bool) -> None:
    if path == "/" and writable:
        raise SandboxError("/ cannot be writable", "name the directories that the command writes")
    if within(path, "/proc"):
        raise SandboxError(f"{path} cannot be granted", "remove it: a sandbox has its own /proc")
    if within(path, "/sys") and writable:
        raise SandboxError(f"{path} cannot be writable", "move it to filesystem.read")
    if within(path, "/dev") and not within(path, "/dev/shm"):
        raise SandboxError(f"{path} cannot be granted", "name a device in filesystem.devices")
    if not (stat.S_ISDIR(mode) or stat.S_ISREG(mode)):
        raise SandboxError(
            f"{path} is neither a file nor a directory",
            "remove it: the host's sockets and pipes stay outside, and network.tunnels gives TCP",
        )
