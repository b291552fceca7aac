"""Copy a project for a named workspace. Its user may be at work in it, and no link is followed."""

import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import suppress

from sandbox_runner.errors import SandboxError
from sandbox_runner.host import git, paths, rundir
from sandbox_runner.host.streams import closed
from sandbox_runner.workspace.apply import NEW_FILE, copy_data

_FICLONE = 0x40049409
_ATTEMPTS = 5
_CONFIGS = ("config", "config.worktree")


def copy_work_tree(top: str, root: str, skip: set[str]) -> list[str]:
    """Copy `top` to `root + top`. Return the paths that could not be read."""
    unread: list[str] = []
    configs = []
    os.makedirs(root + top, exist_ok=True)
    for path, found in _files(top, skip, unread):
        try:
            _copy(path, found, root + path)
        except PermissionError:
            unread.append(path)
        except FileNotFoundError:
            continue
        if path.endswith(_CONFIGS) and os.path.lexists(f"{os.path.dirname(path)}/HEAD"):
            configs.append(path)
    scrub(configs, root)
    return unread


def copy_git_directory(top: str, root: str, skip: set[str]) -> list[str]:
    """The same, of one moment: a commit or a repack meanwhile would leave refs without objects."""

    def state() -> set[tuple[str, int, int]]:
        return {(path, found.st_ino, found.st_size) for path, found in _files(top, skip, [])}

    for _ in range(_ATTEMPTS):
        before = state()
        locks = {path for path, _, _ in before if path.endswith((".lock", "/gc.pid"))}
        others = {os.path.dirname(path) for path, _, _ in before if path.endswith("/.git")}
        unread = copy_work_tree(top, root, skip | locks | others)
        if state() == before:
            return unread
        rundir.remove_tree(root + top)
    raise SandboxError(f"{top} kept changing while it was copied", "try again when git is done")


def scrub(configs: list[str], root: str) -> None:
    """Take the tokens out of the copies of git's `configs`, and of all that they include."""
    done = set()
    while configs:
        copy = root + (path := paths.resolve(configs.pop()).path)
        found = paths.status(copy)
        if path in done or not (found and stat.S_ISREG(found.st_mode)):
            continue
        done.add(path)
        config = git.examine(copy)
        configs += [include.removeprefix(root) for include in config.includes]
        if config.scrubbed is not None:
            os.unlink(copy)
            with open(copy, "xb") as file:
                file.write(os.fsencode(config.scrubbed))


def _files(top: str, skip: set[str], unread: list[str]) -> Iterator[tuple[str, os.stat_result]]:
    for prefix, _, entries in paths.walk(top, unread.append):
        entries[:] = [entry for entry in entries if prefix + entry.name not in skip]
        for entry in entries:
            with suppress(FileNotFoundError):
                yield prefix + entry.name, entry.stat(follow_symlinks=False)


def _copy(path: str, found: os.stat_result, target: str) -> None:
    """Never a hard link, through which the command would write the host's file."""
    times = found.st_atime_ns, found.st_mtime_ns
    if stat.S_ISDIR(found.st_mode):
        os.makedirs(target, exist_ok=True)
        os.chmod(target, found.st_mode & 0o777 | 0o700)
    elif stat.S_ISLNK(found.st_mode):
        os.symlink(os.readlink(path), target)
        os.utime(target, ns=times, follow_symlinks=False)
    elif stat.S_ISREG(found.st_mode):
        with closed(paths.open_file(path)) as old, closed(os.open(target, NEW_FILE, 0o600)) as new:
            try:
                fcntl.ioctl(new, _FICLONE, old)
            except OSError:
                copy_data(old, new)
            os.fchmod(new, found.st_mode & 0o777)
            os.utime(new, ns=times)
