"""Landlock: the mounts' rights once more, so that a stray descriptor or mount gives nothing."""

from collections.abc import Mapping
from typing import Any

from sandbox_gateway.link import kernel
from sandbox_runner.inside.mounts import open_path

# Under ABI 1 no file can move between directories, which breaks most package managers.
OLDEST = 2
GUARDS_SOCKETS, abi = kernel.GUARDS_SOCKETS, kernel.landlock_abi


def restrict(tree: Mapping[str, Any]) -> None:
    """Confine this thread and its children. Call it after `enter`, with no_new_privs set."""
    if tree["landlock"] < OLDEST:
        return  # The host has said so, in `Tree.weaker`.
    # No path gets RESOLVE_UNIX: sockets that the sandbox itself binds do not need it.
    rules = [
        ("/", kernel.EXECUTE | kernel.READ_FILE | kernel.READ_DIR),
        ("/dev", kernel.WRITE_FILE | kernel.TRUNCATE | kernel.IOCTL_DEV),
        ("/proc", kernel.WRITE_FILE | kernel.TRUNCATE),
        *((path, ~(kernel.MAKE_DEVICE | kernel.RESOLVE_UNIX)) for path in tree["writable"]),
    ]
    kernel.landlock(tree["landlock"], ((open_path(path), rights) for path, rights in rules))
