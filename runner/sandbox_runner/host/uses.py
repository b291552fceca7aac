"""Which homes and images live runs use, so that `prune` takes none from under one."""

import fcntl
import hashlib
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from sandbox_runner.errors import SandboxError
from sandbox_runner.host import rundir, store

# The locks lie apart from what they stand for, since a command could lock its own home.
_USES = "uses-v1"


@contextmanager
def using(path: str) -> Iterator[None]:
    """Enter this before `path` is looked for or made. Its time becomes that of its last use."""
    lease = rundir.Lease(_lock_of(path))
    try:
        _touch(path)
        yield
    finally:
        _touch(path)
        lease.release()


@contextmanager
def home(name: str, workdir: str) -> Iterator[str]:
    """The project's lasting home of that name, made if need be."""
    check_home(name)
    with using(homes := homes_of(workdir)):
        yield store.directory(store.HOMES, os.path.basename(homes), name)


def check_home(name: str) -> None:
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise SandboxError(f"filesystem.home is {name!r}", "use a plain name, such as `dev`")


def homes_of(workdir: str) -> str:
    """A folder for each project, so that no project's command reaches another's home."""
    digest = hashlib.sha256(os.fsencode(workdir)).hexdigest()[:16]
    return os.path.join(store.directory(store.HOMES), f"{os.path.basename(workdir)[:40]}-{digest}")


@contextmanager
def settled() -> Iterator[Callable[[str], bool]]:
    """Yield a test of whether a path is in use. Until the exit, no new use begins."""
    with rundir.locked(store.directory(_USES), fcntl.LOCK_EX):
        yield _is_used


def _is_used(path: str) -> bool:
    try:
        with rundir.locked(_lock_of(path), fcntl.LOCK_EX | fcntl.LOCK_NB):
            return False
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True


def _lock_of(path: str) -> str:
    return os.path.join(store.directory(_USES), hashlib.sha256(os.fsencode(path)).hexdigest())


def _touch(path: str) -> None:
    with suppress(OSError):
        os.utime(path)
