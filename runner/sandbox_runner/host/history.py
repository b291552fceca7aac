"""Which directories earlier runs could write, so that a link made there since is not believed.

Each is a link in the state directory, named by the hash of its path and dated by its change time.
A second link beside it is dated again whenever such a run starts or ends.
"""

import contextlib
import hashlib
import os
from collections.abc import Iterable

from sandbox_policy.paths import Pattern, ancestors
from sandbox_policy.sealed import Policy
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import paths, rundir, store

_WRITTEN = "written-v1"
_LAST = ".last"


def record(directories: Iterable[str]) -> None:
    """An account with no state directory keeps no history; each policy's own grants still count."""
    for path in directories:
        with contextlib.suppress(OSError, SandboxError):
            if not os.path.lexists(mark := _mark(path)):
                top = store.directory(_WRITTEN)
                os.symlink(path, mark)
                if mark.endswith("00"):  # Now and then, forget the directories that are gone.
                    for entry in os.scandir(top):
                        if not os.path.lexists(os.readlink(entry)):
                            os.unlink(entry)
            with contextlib.suppress(FileExistsError):
                os.symlink(path, mark + _LAST)
            os.utime(mark + _LAST, follow_symlinks=False)


def last_run(path: str) -> int:
    """When a run that could write `path` last started or ended, in nanoseconds; 0 if none has."""
    times = [0]
    for mark in map(_mark, (path, *ancestors(path))):
        for link in (mark, mark + _LAST):
            with contextlib.suppress(FileNotFoundError):
                times.append(os.lstat(link).st_ctime_ns)
    return max(times)


def writable_tops(policy: Policy | None) -> set[str]:
    """Where `policy` may write, read widely, and the workspace, which an earlier run likely did."""
    workdir = os.path.realpath(policy.workdir if policy else ".")
    tops = {workdir} - {"/", paths.home()}
    for entry in policy.filesystem.write if policy else ():
        tops.add(os.path.realpath(Pattern(entry).base))
    return tops


def could_have_made(link: str) -> bool:
    for directory in ancestors(link):
        with contextlib.suppress(OSError):
            if os.lstat(_mark(directory)).st_ctime_ns <= os.lstat(link).st_ctime_ns:
                return True
    return False


def _mark(path: str) -> str:
    name = hashlib.sha256(os.fsencode(path)).hexdigest()[:32]
    return os.path.join(rundir.state_directory(), _WRITTEN, name)
