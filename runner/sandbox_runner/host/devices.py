"""`filesystem.devices`: which of the host's device nodes a sandbox may have."""

import os
import stat
from collections.abc import Iterator

from sandbox_policy.paths import Pattern, within
from sandbox_policy.sealed import Policy
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import paths
from sandbox_runner.plan.mounts import Mount
from sandbox_runner.plan.system import NODES

# These would give the host's memory, or a terminal of the user's.
_NEVER = {1: "the host's memory or log", 4: "a console", 5: "a console", 7: "a console"}
_NEVER |= dict.fromkeys(range(136, 144), "a terminal of the host's")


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
            if path.removeprefix("/dev/") not in NODES:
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
