"""Landlock: the mounts' rights once more, so that a stray descriptor or mount gives nothing."""

import os
import stat
import struct
from collections.abc import Mapping
from typing import Any

from sandbox_runner import linux
from sandbox_runner.inside.mounts import open_path

# Under ABI 1 no file can move between directories, which breaks most package managers.
OLDEST = 2
GUARDS_SOCKETS = 9

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1, 2, 4, 8
_MAKE_DEVICE, _TRUNCATE, _IOCTL_DEV, _RESOLVE_UNIX = 1 << 6 | 1 << 11, 1 << 14, 1 << 15, 1 << 16
_SINCE = {1: (1 << 13) - 1, 2: 1 << 13, 3: _TRUNCATE, 5: _IOCTL_DEV, GUARDS_SOCKETS: _RESOLVE_UNIX}
_ON_FILES = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _IOCTL_DEV
_SCOPES, _SCOPES_SINCE = 3, 6  # Abstract sockets and signals.


def abi() -> int:
    """The kernel's Landlock version, or 0 if it has none."""
    try:
        return linux.syscall(_CREATE_RULESET, None, 0, 1)
    except OSError:
        return 0


def restrict(tree: Mapping[str, Any]) -> None:
    """Confine this thread and its children. Call it after `enter`, with no_new_privs set."""
    version = tree["landlock"]
    if version < OLDEST:
        return  # The host has said so, in `Tree.weaker`.
    handled = sum(rights for since, rights in _SINCE.items() if since <= version)
    # No path gets RESOLVE_UNIX: sockets that the sandbox itself binds do not need it.
    rules = [
        ("/", _EXECUTE | _READ_FILE | _READ_DIR),
        ("/dev", _WRITE_FILE | _TRUNCATE | _IOCTL_DEV),
        ("/proc", _WRITE_FILE | _TRUNCATE),
        *((path, ~(_MAKE_DEVICE | _RESOLVE_UNIX)) for path in tree["writable"]),
    ]
    attributes = struct.pack("QQQ", handled, 0, _SCOPES if version >= _SCOPES_SINCE else 0)
    ruleset = linux.syscall(_CREATE_RULESET, attributes, len(attributes), 0)
    for path, rights in rules:
        with linux.closing(open_path(path)) as fd:
            if not stat.S_ISDIR(os.fstat(fd).st_mode):
                rights &= _ON_FILES
            linux.syscall(_ADD_RULE, ruleset, 1, struct.pack("=Qi", rights & handled, fd), 0)
    linux.syscall(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
