"""Take a workspace's commits into the user's repository, from a pack that a sandbox wrote."""

import hashlib
import itertools
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO

from sandbox_policy.paths import nearest
from sandbox_runner.host import paths
from sandbox_runner.host.streams import closed
from sandbox_runner.workspace.apply import NEW_FILE, copy_data, first_few
from sandbox_runner.workspace.checkout import root
from sandbox_runner.workspace.record import Workspace
from sandbox_runner.workspace.repository import Repository

_POINTER = re.compile(rb"(?m)^version https://git-lfs\S+\n(?:ext-.*\n)*oid sha256:([0-9a-f]{64})$")
_LARGEST_POINTER = 1024
_LARGEST_LFS = 5 << 30


def digest(workspace: Workspace, repository: Repository) -> str:
    """Of the files that say where the checkout's branches are. They are not parsed."""
    directory, common = (root(workspace) + path for path in repository[1:])
    files = [f"{directory}/HEAD", f"{common}/packed-refs"]
    for top in (f"{common}/refs/heads", f"{common}/reftable", f"{directory}/reftable"):
        for prefix, _, entries in paths.walk(top, files.append) if paths.is_directory(top) else ():
            files += [prefix + entry.name for entry in entries]
    stamps = [(path, found.st_ino, found.st_mtime_ns) for path in files if (found := _stat(path))]
    return hashlib.sha256(ascii(sorted(stamps)).encode()).hexdigest()


def known(repository: Repository) -> bytes:
    """What a pack need not hold, as `git rev-list --stdin` takes it."""
    return repository.git("for-each-ref", "--format=^%(objectname)")


def receive(
    workspace: Workspace, repository: Repository, commit: str, pack: BinaryIO
) -> Iterator[str]:
    """Check the objects, and only then point the branch at `commit`. Yield what to tell."""
    if any(os.pread(pack.fileno(), 4, pack.tell() + 8)):  # The number of its objects.
        repository.git("index-pack", "--strict", "--stdin", data=pack)
    given = dict(entry.split(" ") for entry in workspace.record.given)
    if commit == workspace.record.start and not given:
        return
    objects = repository.git("rev-list", "--objects", f"{commit}^{{commit}}", "--not", "--all")
    lacking = list(_bring_lfs(root(workspace), repository, objects))
    branch, old = _branch_for(workspace.name, repository, commit, given)
    if old == commit:
        return
    note = f"sandbox-run --workspace {workspace.name}"
    repository.git("update-ref", "--create-reflog", "-m", note, f"refs/heads/{branch}", commit, old)
    workspace.update(given=[" ".join(pair) for pair in (given | {branch: commit}).items()])
    if branch != f"sandbox/{workspace.name}":
        yield f"sandbox/{workspace.name} is checked out or has commits of yours, so it stays"
    rewritten = old and not _is_ancestor(repository, old, commit)
    was = f", in place of {old[:12]}" if rewritten else ""
    yield f"the workspace's commits are on the branch {branch}, at {commit[:12]}{was}"
    yield from first_few(lacking)
    yield from first_few(list(_warnings(workspace, repository, branch, commit)))


def _stat(path: str) -> os.stat_result | None:
    return None if paths.is_directory(path) else paths.status(path)


def _branch_for(
    name: str, repository: Repository, commit: str, given: dict[str, str]
) -> tuple[str, str]:
    """The first branch that can move with no loss to the user, and where it is now."""
    listing = repository.ask("worktree", "list", "--porcelain").splitlines()
    for number in itertools.count():
        branch = f"sandbox/{name}+{number}".removesuffix("+0")
        old = repository.ask("for-each-ref", "--format=%(objectname)", f"refs/heads/{branch}")
        is_free = f"branch refs/heads/{branch}" not in listing
        if commit in (old, given.get(branch)) and old:
            return branch, commit  # It has had this commit, and the user may have built on it.
        if is_free and (old in ("", given.get(branch)) or _is_ancestor(repository, old, commit)):
            break
    return branch, old


def _is_ancestor(repository: Repository, old: str, new: str) -> bool:
    return not repository.git("rev-list", "-1", old, "--not", new)


def _warnings(workspace: Workspace, repository: Repository, branch: str, new: str) -> Iterator[str]:
    """About what a merge would bring, and a checkout of the branch too."""
    head = repository.ask("rev-parse", "-q", "--verify", "HEAD", fine=1)
    base = head and repository.ask("merge-base", head, new, fine=1)
    base = base or repository.ask("hash-object", "-t", "tree", "--stdin")
    diff = repository.git("diff-tree", "-r", "-z", "--ignore-submodules=none", base, new)
    fields, hidden = os.fsdecode(diff).split("\0"), set(workspace.record.hidden)
    for modes, name in zip(fields[::2], fields[1::2], strict=False):
        if workspace.is_risky(f"{repository.top}/{name}"):
            yield f"{branch} changes {name}, which the host or CI may run or trust: read it first"
        elif nearest(f"{repository.top}/{name}", hidden):
            yield f"{branch} changes the hidden {name}: if git ignores yours, a merge overwrites it"
        elif modes.split()[1] == "160000":
            yield f"{branch} moves the submodule {name}, whose own commits stay in the workspace"


def _bring_lfs(copy: str, repository: Repository, objects: bytes) -> Iterator[str]:
    """Copy the large files that the new `objects` point to, and name those that cannot be."""
    form = "--batch-check=%(objecttype) %(objectsize) %(objectname) %(rest)"
    for_each = repository.git("cat-file", form, data=objects).split(b"\n")[:-1]
    rows = [line.split(b" ", 3) for line in for_each]
    small = b"".join(
        b"%s %s\n" % (name, path)
        for kind, size, name, path in rows
        if kind == b"blob" and int(size) <= _LARGEST_POINTER
    )
    texts = repository.git("cat-file", "--batch=%(objectsize) %(rest)", data=small)
    position = 0
    while position < len(texts):
        start = texts.index(b"\n", position) + 1
        size, _, path = texts[position : start - 1].partition(b" ")
        position = start + int(size) + 1
        if found := _POINTER.match(texts[start:position]):
            try:
                _bring(found[1].decode(), copy, repository.common)
            except OSError as error:
                yield f"the LFS object of {os.fsdecode(path)} did not come back: {error.strerror}"


def _bring(oid: str, copy: str, common: str) -> None:
    folder = f"{common}/lfs/objects/{oid[:2]}/{oid[2:4]}"
    if os.path.lexists(target := f"{folder}/{oid}"):
        return
    if paths.resolve(folder).links:
        raise OSError(0, f"{folder} leads through a link")
    with closed(paths.open_file(copy + target)) as source:
        if os.fstat(source).st_size > _LARGEST_LFS:
            raise OSError(0, "it is larger than 5 GiB")
        os.makedirs(folder, exist_ok=True)
        temporary = f"{target}.{os.urandom(4).hex()}"
        try:
            with closed(os.open(temporary, NEW_FILE, 0o644)) as fd:
                copy_data(source, fd)
                os.fsync(fd)
            with open(temporary, "rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != oid:
                    raise OSError(0, "its content is not what its name says")
            os.rename(temporary, target)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(temporary)
    owner = os.stat(common)
    while os.geteuid() == 0 and target != common:
        os.lchown(target, owner.st_uid, owner.st_gid)
        target = os.path.dirname(target)
