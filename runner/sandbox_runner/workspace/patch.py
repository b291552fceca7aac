"""A run's changes as a patch that `git apply` takes."""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from sandbox_policy.paths import nearest, within
from sandbox_policy.protected import is_protected
from sandbox_policy.sealed import MIB
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import paths, store, tools
from sandbox_runner.host.streams import closed, write_all
from sandbox_runner.workspace.apply import NEW_FILE, carry, copy_content, first_few, refusals
from sandbox_runner.workspace.changes import SKIPPED, Change, Changes
from sandbox_runner.workspace.literal import literal
from sandbox_runner.workspace.record import Workspace

LARGEST = 100 * MIB
# git holds what it compares in memory, several times over. So it is given this much at a time.
_BATCH_BYTES, _BATCH_FILES = 4 * MIB, 2000


def write_patch(workspace: Workspace, out: BinaryIO) -> list[str]:
    """Write the changes under the working directory. Return a sentence for what is left out."""
    with contextlib.closing(Changes(workspace)) as steps:
        return _write(workspace, steps, out.fileno())[0]


def turn_into_patch(workspace: Workspace, out: BinaryIO) -> list[str]:
    """The same, and then drop the copy, unless it has work that the patch lacks."""
    with contextlib.closing(Changes(workspace)) as steps:
        lines, lacks_work = _write(workspace, steps, out.fileno())
        if not all(map(workspace.grants.covers, workspace.uppers)):  # The persistent home.
            problems, left = carry(workspace, steps, lambda path: not workspace.grants.covers(path))
            lines, lacks_work = lines + problems, lacks_work or bool(left)
    if not lacks_work:
        workspace.drop()
    return lines


def differences(steps: Iterable[Change], top: str, *, binary: bool) -> Iterator[bytes]:
    batch: list[Change] = []
    weight = 0
    for step in steps:
        bytes_ = size(step)
        if batch and (weight + bytes_ > _BATCH_BYTES or len(batch) == _BATCH_FILES):
            yield _difference(batch, top, binary)
            batch, weight = [], 0
        if bytes_ > _BATCH_BYTES:
            yield from literal(step, _name(step, top))
        else:
            batch.append(step)
            weight += bytes_
    if batch:
        yield _difference(batch, top, binary)


def in_git(path: str) -> bool:
    return "/.git/" in f"{path}/".lower()


def size(step: Change) -> int:
    """That of the larger of its two sides."""
    sides = (
        step.action != "add" and paths.status(step.path),
        step.source and os.lstat(step.source),
    )
    return max((side.st_size for side in sides if side), default=0)


def _write(workspace: Workspace, steps: Changes, fd: int) -> tuple[list[str], bool]:
    left: dict[str, str] = {}
    is_file = stat.S_ISREG(os.fstat(fd).st_mode)
    try:
        for data in differences(
            _chosen(workspace, steps, left), workspace.record.workdir, binary=True
        ):
            write_all(fd, data)
        if is_file:
            os.fsync(fd)
    except BaseException as error:
        if is_file:
            os.ftruncate(fd, 0)  # Half a patch may apply, and pass for the whole.
        if isinstance(error, OSError):
            raise SandboxError(
                f"cannot write the patch: {error.strerror}",
                f"make room, then `sandbox-gateway workspaces diff {workspace.name} --patch-out F`",
            ) from None
        raise
    lines = first_few([f"{path} is not in the patch: {why}" for path, why in left.items()])
    return steps.notes + lines, any(why != SKIPPED["special"] for why in left.values())


def _chosen(workspace: Workspace, steps: Changes, left: dict[str, str]) -> Iterator[Change]:
    """The steps for the patch. The others that matter are entered in `left`, with the reason."""
    top, named = workspace.record.workdir, set(workspace.record.named)
    refused = refusals(workspace, steps)
    for step in steps:
        if stat.S_ISDIR(step.mode) or not workspace.grants.covers(step.path):
            continue
        if in_git(step.path):
            repository, found, _ = step.path.partition("/.git/refs/")
            if found and step.source:  # A branch or a stash may hold work that no file has.
                left[f"{repository}/.git"] = "it has new commits or branches"
        elif step.action in SKIPPED:
            left[step.path] = SKIPPED[step.action]
        elif not within(step.path, top):
            left[step.path] = "it is outside the working directory"
        elif is_protected(step.path, top) and not is_protected(
            nearest(step.path, named) or top, top
        ):
            left[step.path] = "the host would run or trust it; name it in filesystem.write"
        elif why := refused.get(step.path):  # The patch would undo the user's own edit.
            left[step.path] = f"it {why}"
        elif size(step) > LARGEST:
            left[step.path] = f"it is larger than {LARGEST // MIB} MiB"
        else:
            yield step


def _name(step: Change, top: str) -> str:
    return step.path.removeprefix(top.rstrip("/") + "/").lstrip("/")


def _difference(steps: list[Change], top: str, binary: bool) -> bytes:
    """git compares two folders of ours, so it reads no setting that the sandbox has written."""
    lease = store.new_layers()
    try:
        for side in "ab":
            os.mkdir(f"{lease.path}/{side}")
        for step in steps:
            name = _name(step, top)
            if step.action != "add":
                _place(step.path, f"{lease.path}/a/{name}")
            if step.action != "delete":
                _place(step.source, f"{lease.path}/b/{name}")
        argv = ["git", "diff", "--no-index", "--no-prefix", "--no-renames", "--no-ext-diff"]
        argv += ["--no-textconv", *(["--binary"] if binary else []), "a", "b"]
        env = {"GIT_CONFIG_NOSYSTEM": "1", "GIT_DIR": os.devnull}
        return tools.run(argv, "compare the files", fine=(0, 1), cwd=lease.path, env=env)
    finally:
        lease.release()


def _place(source: str, target: str) -> None:
    found = paths.status(source)
    os.makedirs(os.path.dirname(target), exist_ok=True)
    if found and stat.S_ISLNK(found.st_mode):
        os.symlink(os.readlink(source), target)
    elif found and stat.S_ISREG(found.st_mode):
        with closed(os.open(target, NEW_FILE, 0o600 | found.st_mode & 0o100)) as fd:
            copy_content(source, fd)
