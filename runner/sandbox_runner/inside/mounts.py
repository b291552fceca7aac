"""The kernel's calls for making mounts, none of which follows a link."""

import os
import struct

from sandbox_runner import linux

RDONLY, NOSUID, NODEV, NOEXEC, IDMAP = 1, 2, 4, 8, 0x100000  # MOUNT_ATTR_*, and MS_* but the last.
MS_REC, MS_UNBINDABLE, MS_PRIVATE = 0x4000, 0x20000, 0x40000
PROC_READ_ONLY = ("sys", "sysrq-trigger", "irq", "bus", "fs", "acpi", "scsi")
DEV_LINKS = {"fd": "/proc/self/fd", "ptmx": "pts/ptmx"}
DEV_LINKS |= {name: f"/proc/self/fd/{fd}" for fd, name in enumerate(("stdin", "stdout", "stderr"))}

_OPEN_TREE, _MOVE_MOUNT, _FSOPEN, _FSCONFIG, _FSMOUNT = 428, 429, 430, 431, 432
_OPENAT2, _MOUNT_SETATTR = 437, 442
_AT_FDCWD, _AT_EMPTY_PATH, _AT_RECURSIVE = -100, 0x1000, 0x8000
_RESOLVE_NO_SYMLINKS = 4


def open_path(path: str, flags: int = os.O_PATH, at: int = _AT_FDCWD) -> int:
    """Open `path` through no link. With O_PATH, a final link is opened itself."""
    how = struct.pack("QQQ", flags | os.O_NOFOLLOW | os.O_CLOEXEC, 0, _RESOLVE_NO_SYMLINKS)
    try:
        return linux.syscall(_OPENAT2, at, path, how, len(how))
    except OSError as error:
        error.filename = path
        raise


def status(path: str) -> os.stat_result:
    fd = open_path(path)
    try:  # Hundreds of times in a start, where `closing` would cost as much as the calls.
        return os.fstat(fd)
    finally:
        os.close(fd)


def clone(path: str, at: int = _AT_FDCWD) -> int:
    """A detached copy of the mounts at and under `path`, which is reached through no link."""
    with linux.closing(open_path(path, at=at)) as fd:
        tree = linux.syscall(_OPEN_TREE, fd, "", 1 | os.O_CLOEXEC | _AT_EMPTY_PATH | _AT_RECURSIVE)
    # A copy of a shared mount is its peer: what we mount on it would appear on the host.
    _setattr(tree, _AT_RECURSIVE, 0, 0, MS_PRIVATE, 0)
    return tree


def restrict(tree: int, attributes: int, *, recursive: bool = True, userns: int = 0) -> int:
    _setattr(tree, _AT_RECURSIVE if recursive else 0, attributes, 0, 0, userns)
    return tree


def loosen(tree: int, attributes: int) -> int:
    _setattr(tree, 0, 0, attributes, 0, 0)
    return tree


def create(kind: str, attributes: int, **options: str) -> int:
    """A new, detached filesystem."""
    with linux.closing(linux.syscall(_FSOPEN, kind, 1)) as context:
        for key, value in {"source": kind, **options}.items():
            linux.syscall(_FSCONFIG, context, 1, key, value, 0)  # FSCONFIG_SET_STRING
        linux.syscall(_FSCONFIG, context, 6, None, None, 0)  # FSCONFIG_CMD_CREATE
        return linux.syscall(_FSMOUNT, context, 1, attributes)


def attach(tree: int, path: str, at: int = _AT_FDCWD) -> None:
    """Mount `tree` on `path`, which is reached through no link, and close it."""
    with linux.closing(tree), linux.closing(open_path(path, at=at)) as target:
        linux.syscall(_MOVE_MOUNT, tree, "", target, "", 0x44)  # Both paths are empty.


def _setattr(tree: int, flags: int, *fields: int) -> None:
    attributes = struct.pack("QQQQ", *fields)
    linux.syscall(_MOUNT_SETATTR, tree, "", flags | _AT_EMPTY_PATH, attributes, len(attributes))
