"""What every sandbox gets without asking: /proc, /dev, and the parts of /etc that tools need."""

import os
import stat
from collections.abc import Iterator

from sandbox_policy.paths import Pattern, within
from sandbox_policy.sealed import Policy
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import paths
from sandbox_runner.host.grants import Grants
from sandbox_runner.plan.mounts import Mount

_NODES = ("null", "zero", "full", "random", "urandom", "tty")
# These would give the host's memory, or a terminal of the user's.
_NEVER = {1: "the host's memory or log", 4: "a console", 5: "a console", 7: "a console"}
_NEVER |= dict.fromkeys(range(136, 144), "a terminal of the host's")

# Only what distributions ship and administrators do not put secrets in: not pip.conf or npmrc.
_ETC = """
    alternatives ld.so.cache ld.so.conf ld.so.conf.d localtime timezone os-release lsb-release
    debian_version protocols services mime.types magic locale.alias shells inputrc terminfo fonts
    profile bash.bashrc vim manpath.config groff perl R texmf ImageMagick-* chromium.d php
    python3 python3.* java java-* maven/m2.conf maven/logging ssl/openssl.cnf pki/tls/openssl.cnf
    crypto-policies
""".split()
_GENERATED = {
    "/etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n"
    "services: files\nprotocols: files\n",
    "/etc/hostname": "sandbox\n",
}


def kernel_mounts() -> Iterator[Mount]:
    yield Mount("dev", "/dev")
    yield Mount("proc", "/proc")
    for name in _NODES:
        yield Mount("device", f"/dev/{name}", f"/dev/{name}")


def grant_host_settings(grants: Grants) -> None:
    """Add the settings without which the host's programs do not run."""
    names = os.listdir("/etc")
    for entry in _ETC:
        found = [n for n in names if n.startswith(entry[:-1])] if entry[-1] == "*" else [entry]
        for name in found:
            end = paths.resolve(f"/etc/{name}")
            if not grants.planted(end):
                grants.add(end, False, alone=True)


def grant_cpu_list(grants: Grants) -> None:
    """Runtimes size their thread pools from this."""
    grants.add(paths.resolve("/sys/devices/system/cpu"), False, alone=True)


def generated_files() -> Iterator[Mount]:
    for path, text in _GENERATED.items():
        yield Mount("file", path, text=text)
    yield Mount("file", "/etc/machine-id", text=os.urandom(16).hex() + "\n")
    yield Mount("link", "/etc/mtab", text="/proc/self/mounts")


def devices(policy: Policy) -> Iterator[Mount]:
    for entry in policy.filesystem.devices:
        pattern = Pattern(entry)
        if not pattern.parts and os.path.isdir(entry):
            pattern = Pattern(f"{entry}/*")
        found = paths.search([pattern], ["/dev"], lambda _: None) if pattern.parts else [entry]
        nodes = [path for path in found if not os.path.isdir(path)]
        if not nodes:
            raise SandboxError(f"no device matches {entry}", "correct filesystem.devices")
        for path in nodes:
            if path.removeprefix("/dev/") not in _NODES:
                yield Mount("device", path, _device(path))


def _device(path: str) -> str:
    node = os.path.realpath(path)
    found = paths.status(node)
    fix = "remove it from filesystem.devices"
    in_dev = all(within(p, "/dev") and not within(p, "/dev/shm") for p in (path, node))
    if found is None or not stat.S_ISCHR(found.st_mode) or not in_dev:
        raise SandboxError(f"{path} is not a character device under /dev", fix)
    if what := _NEVER.get(os.major(found.st_rdev)):
        if not (os.major(found.st_rdev) == 4 and os.minor(found.st_rdev) >= 64):  # A serial port.
            raise SandboxError(f"{path} cannot be granted: it is {what}", fix)
    if not os.access(node, os.R_OK):
        raise SandboxError(
            f"this user may not open {path}", f"join the group that owns it, or {fix}"
        )
    return node
