"""Carry a run's changes over to the host's files. Nothing that the user wrote meanwhile is lost."""

import contextlib
import errno
import os
import re
import stat
from collections.abc import Callable, Iterator

from sandbox_policy.paths import ancestors, nearest
from sandbox_runner import linux
from sandbox_runner.host import paths, reserved
from sandbox_runner.host.repository import astray
from sandbox_runner.host.streams import closed
from sandbox_runner.inside.mounts import open_path
from sandbox_runner.workspace import manifest
from sandbox_runner.workspace.changes import SKIPPED, Change, Changes, content
from sandbox_runner.workspace.record import Workspace

NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_MOST_LINES = 20
_CONFLICT = "changed on the host during the run or since"


def apply(workspace: Workspace, wanted: Callable[[str], bool] = bool) -> list[str]:
    """Apply every change that can be, with a sentence for each other. If none is left, drop it."""
    with contextlib.closing(Changes(workspace)) as steps:
        lines, left = carry(workspace, steps, wanted)
        lines = steps.notes + lines
        left += [step.path for step in steps if not wanted(step.path)]
    if not left:
        workspace.drop()
        return lines
    with contextlib.suppress(OSError):  # Then what was applied is merely compared once more.
        workspace.update(left=left)
    return lines


def apply_checkout(workspace: Workspace) -> tuple[list[str], bool]:
    """The same for a named workspace, which stays. Also say whether all of it was applied."""
    with contextlib.closing(Changes(workspace)) as steps:
        lines, left = carry(workspace, steps)
        manifest.applied(workspace, {step.path for step in steps}.difference(left))
        return steps.notes + lines, not left


def carry(
    workspace: Workspace, steps: Changes, wanted: Callable[[str], bool] = bool
) -> tuple[list[str], list[str]]:
    """Play the steps whose paths are `wanted`. Return sentences, and the paths that are left."""
    refused = refusals(workspace, steps)
    lines, left = [], []
    for step in (step for step in steps if wanted(step.path)):
        if step.action in SKIPPED:
            lines.append(f"{step.path} was not applied: {SKIPPED[step.action]}")
        elif why := refused.get(step.path) or _attempt(step, f".sandbox-{workspace.name}"):
            lines.append(f"{step.path} {why}, and was left as it is{_tip(step)}")
        else:
            continue
        left += [step.path] * (step.action != "special")  # A socket or a pipe holds no work.
    lines[:0] = _disarm(workspace, steps)
    # The copy may go only once the disk has what replaces it.
    for top in workspace.uppers:
        with contextlib.suppress(FileNotFoundError, PermissionError):
            with closed(open_path(top, os.O_RDONLY | os.O_NONBLOCK)) as fd:
                linux.call("syncfs", fd)
    return first_few(lines), left


def _disarm(workspace: Workspace, steps: Changes) -> Iterator[str]:
    """A review only counts the changes to git's own data, so nobody has read them."""
    record = workspace.record
    settings = (os.path.split(path) for path in record.trusted)
    folders = {folder for folder, name in settings if name in ("config", "commondir")}
    directories = {folder for folder in folders if paths.status(f"{folder}/HEAD")}
    for directory in sorted(filter(None, {nearest(step.path, directories) for step in steps})):
        yield from astray.disarm(directory, record.started, directories)


def first_few(lines: list[str]) -> list[str]:
    more = len(lines) - _MOST_LINES
    return [*lines[:_MOST_LINES], f"and {more} more"] if more > 0 else lines


def copy_content(source: str, target: int) -> None:
    with content(source) as file:
        copy_data(file.fileno(), target)


def copy_data(fd: int, target: int) -> None:
    """Holes stay holes, so a sparse file cannot fill the disk."""
    position, size = 0, os.fstat(fd).st_size
    os.ftruncate(target, size)
    while position < size:
        try:
            position = os.lseek(fd, position, os.SEEK_DATA)
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            return
        end = os.lseek(fd, position, os.SEEK_HOLE)
        os.lseek(target, position, os.SEEK_SET)
        while position < end and (sent := os.sendfile(target, fd, position, end - position)):
            position += sent


def refusals(workspace: Workspace, steps: Changes) -> dict[str, str]:
    """Judged before the first write, which moves the times of directories and of hard links."""
    record, refused = workspace.record, {}
    never, moved = set(record.reserved), set(record.moved)
    ours = manifest.read(workspace).written if workspace.is_checkout else {}
    for step in steps:
        found = paths.status(step.path)
        if nearest(step.path, never):
            refused[step.path] = reserved.WHY
        elif found is None or (stat.S_ISDIR(found.st_mode) and step.action != "modify"):
            continue
        elif ours.get(step.path) == manifest.stamp(found):
            continue  # As an earlier apply left it.
        elif found.st_ctime_ns >= record.started:
            refused[step.path] = _CONFLICT
        elif step.path in moved or _was_moved_in(step.path, workspace):
            refused[step.path] = _CONFLICT
            moved.add(step.path)
    if len(moved) > len(record.moved):
        workspace.update(moved=sorted(moved))  # A second apply could no longer tell.
    return refused


def _tip(step: Change) -> str:
    """A branch that both sides moved must be merged: taking either file loses commits."""
    if "/.git/refs/" not in step.path or not stat.S_ISREG(step.mode) or not step.source:
        return ""
    with content(step.source) as file:
        commit = re.fullmatch(rb"([0-9a-f]{40,64})\n", file.read(100))
    return f"; `git merge {commit[1].decode()}` brings in the run's commits" if commit else ""


def _was_moved_in(path: str, workspace: Workspace) -> bool:
    """A directory moved into place keeps its files' times. Only a move leaves its mtime behind."""
    record = workspace.record
    for above in () if path in record.inodes else ancestors(path):
        if (status := paths.status(above)) is None:
            break
        if above in record.inodes:
            return status.st_ino != record.inodes[above]
        if status.st_ctime_ns >= record.started and status.st_ctime_ns != status.st_mtime_ns:
            return True
    return False


def _attempt(step: Change, temporary: str) -> str | None:
    """Play `step`, or say why not."""
    try:
        _play(step, temporary)
    except OSError as error:
        # What is left in a directory has a line of its own.
        if not (step.action == "delete" and error.errno == errno.ENOTEMPTY):
            return f"could not be written ({error.strerror})"
    return None


def _play(step: Change, temporary: str) -> None:
    directory, name = os.path.split(step.path)
    with closed(open_path(directory, os.O_PATH | os.O_DIRECTORY)) as parent:
        if step.action == "delete":
            (os.rmdir if stat.S_ISDIR(step.mode) else os.unlink)(name, dir_fd=parent)
        elif stat.S_ISDIR(step.mode):
            if step.action == "add":
                os.mkdir(name, 0o700, dir_fd=parent)
                _inherit_owner(name, os.fstat(parent), parent)
            with closed(open_path(name, os.O_RDONLY | os.O_DIRECTORY, parent)) as fd:
                # Only the rights of its group and of others are carried over.
                os.fchmod(fd, os.fstat(fd).st_mode & 0o7700 | step.mode & 0o077)
        else:
            _replace(step, name, temporary, parent)


def _replace(step: Change, name: str, temporary: str, parent: int) -> None:
    """By rename, so that a full disk or a crash leaves the old file whole."""
    with contextlib.suppress(FileNotFoundError):
        os.unlink(temporary, dir_fd=parent)  # Left by an apply that was killed.
    try:
        if stat.S_ISLNK(step.mode):
            os.symlink(os.readlink(step.source), temporary, dir_fd=parent)
        else:
            with closed(os.open(temporary, NEW_FILE, 0o600, dir_fd=parent)) as fd:
                copy_content(step.source, fd)
                os.fchmod(fd, step.mode & 0o777)
                times = os.lstat(step.source)  # So that make sees the same order.
                os.utime(fd, ns=(times.st_atime_ns, times.st_mtime_ns))
        _inherit_owner(temporary, paths.status(step.path) or os.fstat(parent), parent)
        os.rename(temporary, name, src_dir_fd=parent, dst_dir_fd=parent)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary, dir_fd=parent)
        raise


def _inherit_owner(name: str, like: os.stat_result, parent: int) -> None:
    if os.geteuid() == 0:
        os.chown(name, like.st_uid, like.st_gid, dir_fd=parent, follow_symlinks=False)
