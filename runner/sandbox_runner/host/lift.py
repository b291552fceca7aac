"""Rebuild a directory of an overlay in its writable layer, so that the kernel will rename it."""

import errno
import os
import stat
from contextlib import suppress

from sandbox_runner import linux
from sandbox_runner.inside.mounts import open_path

_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY


def lift(path: str) -> None:
    """No link is followed. After an OSError, every entry is back under its own name."""
    above, name = os.path.split(path)
    with linux.closing(open_path(above, _DIRECTORY)) as parent:
        if _is_held_down(parent, name):
            _rebuild(parent, name)


def _is_held_down(parent: int, name: str) -> bool:
    """Ask for a rename that cannot succeed: an overlay finds its own objection first."""
    full = _new_directory(parent)
    try:
        os.mkdir(f"{full}/entry", dir_fd=parent)
        os.rename(name, full, src_dir_fd=parent, dst_dir_fd=parent)
    except OSError as error:
        return error.errno == errno.EXDEV
    finally:
        with suppress(FileNotFoundError):
            os.rmdir(f"{full}/entry", dir_fd=parent)
        os.rmdir(full, dir_fd=parent)
    return False


def _rebuild(parent: int, name: str) -> None:
    """Move the entries to a new directory, which then takes the old one's name."""
    with linux.closing(open_path(name, _DIRECTORY, parent)) as old:
        was, twin = os.fstat(old), _new_directory(parent)
        with linux.closing(open_path(twin, _DIRECTORY, parent)) as new:
            try:
                os.chown(new, was.st_uid, was.st_gid)
                os.chmod(new, stat.S_IMODE(was.st_mode))
                for attribute in os.listxattr(old):
                    os.setxattr(new, attribute, os.getxattr(old, attribute))
                _move_entries(old, new)
                os.utime(new, ns=(was.st_atime_ns, was.st_mtime_ns))
                os.rename(twin, name, src_dir_fd=parent, dst_dir_fd=parent)
            except (OSError, RecursionError):
                _move_entries(new, old)
                os.rmdir(twin, dir_fd=parent)
                raise


def _move_entries(source: int, target: int) -> None:
    for name in os.listdir(source):
        try:
            os.rename(name, name, src_dir_fd=source, dst_dir_fd=target)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            _rebuild(source, name)
            os.rename(name, name, src_dir_fd=source, dst_dir_fd=target)


def _new_directory(parent: int) -> str:
    os.mkdir(name := f".sandbox-{os.urandom(8).hex()}", 0o700, dir_fd=parent)
    return name
