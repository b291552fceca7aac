"""A run's changes as a patch that `git apply` takes."""

import os
import stat
from typing import BinaryIO

from sandbox_policy.paths import nearest, within
from sandbox_policy.protected import is_protected
from sandbox_runner.host import paths, store, tools
from sandbox_runner.host.streams import closed
from sandbox_runner.workspace.apply import NEW_FILE, copy_content, first_few
from sandbox_runner.workspace.changes import Change, changes_of
from sandbox_runner.workspace.tree import Tree

LARGEST = 100 << 20


def write_patch(tree: Tree, out: BinaryIO) -> list[str]:
    """Write the changes under the working directory. Return a sentence for what is left out."""
    top = tree.grants.workdir
    steps, skipped = changes_of(tree)
    left = dict.fromkeys(skipped, "it is no ordinary file")
    wanted = []
    for step in steps:
        if stat.S_ISDIR(step.mode) or in_git(step.path) or not tree.grants.covers(step.path):
            continue
        if not within(step.path, top):
            left[step.path] = "it is outside the working directory"
        elif is_protected(step.path, top) and not _is_lifted(step.path, tree):
            left[step.path] = "the host would run or trust it; name it in filesystem.write"
        elif too_large(step):
            left[step.path] = f"it is larger than {LARGEST >> 20} MiB"
        else:
            wanted.append(step)
    out.write(difference(wanted, top, binary=True))
    out.flush()
    return first_few([f"{path} is not in the patch: {why}" for path, why in left.items()])


def difference(steps: list[Change], top: str, *, binary: bool) -> bytes:
    """git compares two folders of ours, so it reads no setting that the sandbox has written."""
    if not steps:
        return b""
    lease = store.new_layers()
    try:
        for side in "ab":
            os.mkdir(f"{lease.path}/{side}")
        for step in steps:
            name = step.path.removeprefix(top.rstrip("/") + "/").lstrip("/")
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


def in_git(path: str) -> bool:
    return "/.git/" in f"{path}/".lower()


def too_large(step: Change) -> bool:
    sizes = (paths.status(path) for path in (step.path, step.source) if path)
    return any(status and status.st_size > LARGEST for status in sizes)


def _is_lifted(path: str, tree: Tree) -> bool:
    named = nearest(path, tree.grants.named | set(tree.grants.missing))
    return named is not None and is_protected(named, tree.grants.workdir)


def _place(source: str, target: str) -> None:
    found = paths.status(source)
    os.makedirs(os.path.dirname(target), exist_ok=True)
    if found and stat.S_ISLNK(found.st_mode):
        os.symlink(os.readlink(source), target)
    elif found and stat.S_ISREG(found.st_mode):
        with closed(os.open(target, NEW_FILE, 0o600 | found.st_mode & 0o100)) as fd:
            copy_content(source, fd)
