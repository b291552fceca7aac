"""The host ids behind `process.user: root`, and how to handle the files that they own.

    started by   root inside is            1 to 65535 are
    root         the first of a range      the rest of it. No account has any of them
    a user       that user                 the user's range in /etc/subuid and /etc/subgid

A user cannot make an idmapped mount, so only as that user can root write to a grant.
"""

import json
import os
import pwd
import subprocess
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from sandbox_runner import linux
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import joined, paths, tools
from sandbox_runner.host.streams import closed
from sandbox_runner.inside.mounts import open_path

COUNT = 65536
_ROOTS = 0x7800_0000  # Above the ids of other runs. It is fixed, as unpacked images are stored so.
_UNMAPPED = 65534  # As which an id shows that is not mapped at all.
_APART = 100_000  # Clear of that.
_ROUNDS = 16  # Each opens one more level of closed folders. The exit names any that is left.
_AT_EMPTY_PATH = 0x1000
_NEEDS = "process.user: root needs a range of ids"


class Range(NamedTuple):
    """On the host."""

    root_uid: int
    root_gid: int
    first_uid: int  # Of user 1.
    first_gid: int

    def map(self, pid: int, first: int = 1) -> None:
        """Give these ids to the new user namespace of `pid`: 0, and the rest from `first` on."""
        for kind, root, start in (
            ("uid", self.root_uid, self.first_uid),
            ("gid", self.root_gid, self.first_gid),
        ):
            lines = f"0 {root} 1\n{first} {start} {COUNT - 1}"
            if os.geteuid() == 0:
                linux.write(f"/proc/{pid}/{kind}_map", lines)
            else:
                tools.run([f"new{kind}map", str(pid), *lines.split()], f"map a range of {kind}s")


def find() -> Range:
    """This user's range. The SandboxError for a user who has none says how to get one."""
    if os.geteuid() == 0:
        if not all(_is_mapped(f"/proc/self/{kind}_map") for kind in ("uid", "gid")):
            raise SandboxError(
                f"{_NEEDS}, and this user namespace does not map {COUNT} from {_ROOTS} on",
                "run as another user, who has a range in /etc/subuid, or outside this container",
            )
        return Range(_ROOTS, _ROOTS, _ROOTS + 1, _ROOTS + 1)
    names = [str(os.geteuid())]
    with suppress(KeyError):
        names.append(pwd.getpwuid(os.geteuid()).pw_name)
    starts = _start("/etc/subuid", names), _start("/etc/subgid", names)
    if not (tools.find("newuidmap") and tools.find("newgidmap")):
        raise SandboxError(
            f"{_NEEDS}, and newuidmap, which lends one, is not installed",
            "install it: sudo apt-get install uidmap (on Fedora, shadow-utils)",
        )
    return Range(os.geteuid(), os.getegid(), *starts)


def run(argv: Sequence[str], purpose: str, first: int = 1, **options: Any) -> bytes:
    """`tools.run`, as the root of the range: it sees owners as a sandbox does, and may set them.

    Started by root, the program has no right to root's own files.
    """
    if not tools.find(argv[0]):
        return tools.run(argv, purpose)  # It says what to install.
    with namespace(first) as fd:
        options["fds"] = (fd, *options.get("fds", ()))
        try:
            return tools.run(["nsenter", f"--user=/proc/self/fd/{fd}", *argv], purpose, **options)
        except SandboxError as error:
            cause = error.cause.replace("nsenter said", f"{argv[0]} said")
            raise SandboxError(cause, error.fix) from None


def run_over(argv: Sequence[str], purpose: str, **options: Any) -> bytes:
    """`tools.run`, with every right to this user's files and to those of the range."""
    return (run if os.geteuid() else tools.run)(argv, purpose, **options)


def remove(path: str) -> bool:
    """Remove a tree in which the range owns something. Return whether that worked."""
    try:
        run_over(["rm", "-rf", "--one-file-system", "--", os.path.abspath(path)], f"remove {path}")
    except SandboxError:
        return False
    return True


def lend(tops: Sequence[str], note: str) -> None:
    """Write in the file `note` that a sandbox is about to get the host's `tops` to write in.

    Started by root, it needs none: its mounts take no owner but the grant's own.
    """
    if tops and os.geteuid():
        with open(note, "x") as file:
            json.dump({"v": 1, "since": int(time.time()) - 1, "paths": tops}, file)


def take_back(note: str) -> None:
    """Give the user whatever the range has come to own in the paths that were lent."""
    try:
        with open(note) as file:
            lent = json.load(file)
    except (FileNotFoundError, ValueError):
        return  # Nothing was lent, or the run died before it had a sandbox.
    argv = ["find", *lent["paths"], "-newerct", f"@{lent['since']}", "("]
    # -execdir and -h: no link that another sandbox swaps in is followed.
    argv += ["-uid", f"+{_APART}", "-execdir", "chown", "-h", "0", "{}", "+", ","]
    argv += ["-gid", f"+{_APART}", "-execdir", "chgrp", "-h", "0", "{}", "+", ","]
    argv += ["-uid", f"+{_APART}", "-gid", str(_UNMAPPED), "-print0", ")"]
    purpose = "give you the files that the sandbox's users made"
    for _ in range(_ROUNDS):
        # Status 1 is for those that it prints, and for a folder that the sandbox could not enter.
        shared = run(argv, purpose, _APART + 1, fine=(0, 1)).split(b"\0")[:-1]
        if not (shared and _take_back_shared(map(os.fsdecode, shared))):
            break
    os.unlink(note)


def _take_back_shared(names: Iterable[str]) -> bool:
    """A setgid folder gave these a group outside the range, so no capability counts for them.

    Each one's owner can lend it our group, though. Return whether any was taken.
    """
    groups = {name: found.st_gid for name in names if (found := paths.status(name))}

    def job() -> list[str]:
        taken = []
        for name in groups:
            with suppress(OSError), closed(open_path(name)) as fd:
                linux.call("setfsuid", os.fstat(fd).st_uid)
                try:
                    _chown(fd, -1, 0)
                finally:
                    linux.call("setfsuid", 0)
                _chown(fd, 0, -1)
                taken.append(name)
        return taken

    with namespace(_APART + 1) as user:
        taken = joined.call(user, job)
    for name in taken:
        with suppress(OSError), closed(open_path(name)) as fd:  # The user may not be a member.
            _chown(fd, -1, groups[name])
    return bool(taken)


def _chown(fd: int, uid: int, gid: int) -> None:
    linux.call("fchownat", fd, "", uid, gid, _AT_EMPTY_PATH)


@contextmanager
def namespace(first: int = 1) -> Iterator[int]:
    """A descriptor of a new user namespace with this user's range."""
    ids, purpose = find(), "make a user namespace"
    if not (unshare := tools.find("unshare")):
        raise SandboxError(f"cannot {purpose}: unshare is not installed", "install util-linux")
    pipe = subprocess.PIPE
    argv = [unshare, "--user", "/bin/sh", "-c", "echo; read _"]
    with subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=pipe, env={}) as holder:
        assert holder.stdout and holder.stderr
        if not holder.stdout.readline():
            said = os.fsdecode(holder.stderr.read()).strip()
            raise SandboxError(f"cannot {purpose}: {said}", "run `sandbox-run --doctor`")
        try:
            ids.map(holder.pid, first)
            fd = os.open(f"/proc/{holder.pid}/ns/user", os.O_RDONLY)
        finally:
            holder.kill()  # Another thread's child may have a copy of its pipe.
    with closed(fd):
        yield fd


def _is_mapped(table: str) -> bool:
    spans = ([*map(int, line.split())] for line in linux.read(table).splitlines())
    return any(first <= _ROOTS and _ROOTS + COUNT <= first + count for first, _, count in spans)


def _start(table: str, names: Sequence[str]) -> int:
    free = _APART
    for line in linux.read(table).splitlines():
        with suppress(ValueError):
            name, start, count = line.strip().split(":")
            if name in names and int(count) >= COUNT - 1:
                return int(start)
            free = max(free, int(start) + int(count))
    span = f"{free}-{free + COUNT - 1}"
    raise SandboxError(
        f"{_NEEDS}, and {table} gives {names[-1]} none of {COUNT}",
        f"run `sudo usermod --add-subuids {span} --add-subgids {span} {names[-1]}`",
    )
