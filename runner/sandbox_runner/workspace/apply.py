"""Carry a run's changes over to the host's files. Nothing that the user wrote meanwhile is lost."""

import contextlib
import errno
import os
import stat

from sandbox_policy.paths import ancestors, nearest
from sandbox_runner.host import paths, reserved, store
from sandbox_runner.host.streams import closed
from sandbox_runner.inside.mounts import open_path
from sandbox_runner.workspace.changes import Change, changes_of, content
from sandbox_runner.workspace.tree import Tree

NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_MOST_LINES = 20


def apply(tree: Tree) -> list[str]:
    """Apply every change that can be. Return a sentence for each of the rest, which are kept."""
    steps, skipped = changes_of(tree)
    # Judged before the first write, which moves the change times of other names for a file.
    refused = {s.path: "changed on the host during the run" for s in steps if _is_newer(s, tree)}
    refused |= {s.path: reserved.WHY for s in steps if nearest(s.path, tree.guards.reserved)}
    lines = [f"{path} was not applied: it is no ordinary file" for path in skipped]
    failed = []
    for step in steps:
        try:
            if step.path not in refused:
                _play(step)
                continue
        except OSError as error:
            if step.action == "delete" and error.errno == errno.ENOTEMPTY:
                continue  # What is left in it has a line of its own.
            refused[step.path] = f"could not be written ({error.strerror})"
        failed.append(step)
    lines += [f"{path} {why}, and was left as it is" for path, why in refused.items()]
    lines = first_few(lines)
    if place := keep(failed):
        lines.append(f"the sandbox's version of each is under {place}")
    return lines


def first_few(lines: list[str]) -> list[str]:
    more = len(lines) - _MOST_LINES
    return [*lines[:_MOST_LINES], f"and {more} more"] if more > 0 else lines


def keep(steps: list[Change]) -> str | None:
    """Save the new content of `steps` where it outlives the run, and say where."""
    wanted = [step for step in steps if step.source and not stat.S_ISDIR(step.mode)]
    if not wanted:
        return None
    place = store.directory("kept-v1", os.urandom(6).hex())
    for step in wanted:
        os.makedirs(os.path.dirname(place + step.path), exist_ok=True)
        os.link(step.source, place + step.path, follow_symlinks=False)  # Even on a full disk.
    return place


def copy_content(source: str, target: int) -> None:
    """Holes stay holes, so a sparse file cannot fill the disk."""
    with content(source) as file:
        fd, position = file.fileno(), 0
        size = os.fstat(fd).st_size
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
            while position < end:
                position += os.sendfile(target, fd, position, end - position)


def _is_newer(step: Change, tree: Tree) -> bool:
    found = paths.status(step.path)
    if found is None or (stat.S_ISDIR(found.st_mode) and step.action != "modify"):
        return False
    if found.st_ctime_ns >= tree.started:
        return True
    # A directory moved into place keeps its files' times. Only a move leaves its mtime behind.
    for above in ancestors(step.path):
        status = paths.status(above)
        if above in tree.uppers or step.path in tree.uppers or status is None:
            break
        if status.st_ctime_ns >= tree.started and status.st_ctime_ns != status.st_mtime_ns:
            return True
    return False


def _play(step: Change) -> None:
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
            _replace(step, name, paths.status(step.path) or os.fstat(parent), parent)


def _replace(step: Change, name: str, like: os.stat_result, parent: int) -> None:
    """By rename, so that a full disk or a crash leaves the old file whole."""
    temporary = f".sandbox-{os.urandom(6).hex()}"
    try:
        if stat.S_ISLNK(step.mode):
            os.symlink(os.readlink(step.source), temporary, dir_fd=parent)
        else:
            with closed(os.open(temporary, NEW_FILE, 0o600, dir_fd=parent)) as fd:
                copy_content(step.source, fd)
                os.fchmod(fd, step.mode & 0o777)
                times = os.lstat(step.source)  # So that make sees the same order.
                os.utime(fd, ns=(times.st_atime_ns, times.st_mtime_ns))
        _inherit_owner(temporary, like, parent)
        os.rename(temporary, name, src_dir_fd=parent, dst_dir_fd=parent)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary, dir_fd=parent)
        raise


def _inherit_owner(name: str, like: os.stat_result, parent: int) -> None:
    if os.geteuid() == 0:
        os.chown(name, like.st_uid, like.st_gid, dir_fd=parent, follow_symlinks=False)
