"""A private directory for each run, locked while the run lives.

A run that is killed cannot clean up, so the next one sweeps every directory whose lock is free.
"""

import fcntl
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from sandbox_runner.errors import SandboxError
from sandbox_runner.host.streams import closed

MACHINE_CEILING = "/etc/sandbox-gateway/ceiling.yaml"
LENT = "lent.json"  # In a run's directory: see `ranges.lend`.
_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def state_directory() -> str:
    """Where things that outlive a run are kept: logs, evidence, homes. It may not exist yet."""
    base = os.environ.get("XDG_STATE_HOME", "")
    if not os.path.isabs(base):
        base = os.path.expanduser("~/.local/state")
    return os.path.join(base, "sandbox-gateway")


def ceilings(named: str | None = None) -> list[str]:
    """The files that bind a run. The machine's does unless it surely does not exist."""
    found = [] if named is None else [named]
    try:
        os.lstat(MACHINE_CEILING)
    except OSError as error:
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            return found
    return [MACHINE_CEILING, *found]


def runs_directory() -> str:
    """The parent of this user's run directories. The name carries the layout's version."""
    base = os.path.realpath(os.environ.get("TMPDIR") or "/tmp")
    return os.path.join(base, f"sandbox-gateway-runs-v1-{os.geteuid()}")


class Lease:
    """A share in a directory, made if need be. No sweep removes it while any share is held."""

    def __init__(self, path: str) -> None:
        self.path, self._held = path, ExitStack()
        with locked(os.path.dirname(path), fcntl.LOCK_SH):  # No sweep may see it unlocked.
            os.makedirs(path, 0o700, exist_ok=True)
            self._held.enter_context(locked(path, fcntl.LOCK_SH))

    def release(self) -> None:
        self._held.close()
        sweep_in(os.path.dirname(self.path))


class RunDir(Lease):
    def __init__(self) -> None:
        self.id = os.urandom(6).hex()
        super().__init__(os.path.join(private_runs(), self.id))

    def remove(self) -> None:
        with self._held:
            remove_tree(self.path)


def sweep(release: Callable[[str], None]) -> None:
    """Remove the directories of dead runs, after `release(path)` frees what else each one owned."""

    def free(path: str) -> None:
        release(path)
        if os.path.exists(f"{path}/{LENT}"):
            from sandbox_runner.host import ranges  # noqa: PLC0415

            with suppress(SandboxError):  # The range is no longer this user's.
                ranges.take_back(f"{path}/{LENT}")

    sweep_in(private_runs(), free)


def sweep_in(parent: str, release: Callable[[str], object] = bool) -> None:
    """Remove what nothing has a share in. After an OSError, a directory stays for a later sweep."""
    dead = []
    with ExitStack() as held:
        with suppress(OSError), locked(parent, fcntl.LOCK_EX):
            for path in [os.path.join(parent, name) for name in os.listdir(parent)]:
                with suppress(OSError):
                    held.enter_context(locked(path, fcntl.LOCK_EX | fcntl.LOCK_NB))
                    dead.append(path)
        for path in dead:
            with suppress(OSError):
                release(path)
                remove_tree(path)


@contextmanager
def locked(path: str, how: int, flags: int = _DIRECTORY) -> Iterator[None]:
    with closed(os.open(path, flags, 0o600)) as fd:
        fcntl.flock(fd, how)
        try:
            yield
        finally:
            fcntl.flock(fd, fcntl.LOCK_UN)  # Another thread's child may have a copy of `fd`.


def remove_tree(path: str) -> None:
    """Remove a tree that a sandbox wrote: any modes, any depth, and no link followed."""
    try:
        _remove_own(path)
    except PermissionError:
        from sandbox_runner.host import ranges  # noqa: PLC0415

        if not ranges.remove(path):
            raise


def _remove_own(path: str) -> None:
    with closed(os.open(path, _DIRECTORY)) as top:
        pending = os.listdir(top)
        while pending:
            name = pending.pop()
            if _unlink(name, top):
                continue
            with closed(os.open(name, _DIRECTORY, dir_fd=top)) as directory:
                for child in os.listdir(directory):
                    if not _unlink(child, directory):
                        # Hoisting keeps the walk one level deep, however deep the tree is.
                        pending.append(os.urandom(12).hex())
                        os.rename(child, pending[-1], src_dir_fd=directory, dst_dir_fd=top)
            os.rmdir(name, dir_fd=top)
    os.rmdir(path)


def _unlink(name: str, parent: int) -> bool:
    """Remove `name` and return True, or if it is a directory, make it ours to empty."""
    if stat.S_ISDIR(os.stat(name, dir_fd=parent, follow_symlinks=False).st_mode):
        os.chmod(name, 0o700, dir_fd=parent)
        return False
    os.unlink(name, dir_fd=parent)
    return True


def private_runs() -> str:
    path = runs_directory()
    fix = "set TMPDIR to a directory that you can write"
    try:
        with suppress(FileExistsError):
            os.mkdir(path, 0o700)
        with closed(os.open(path, _DIRECTORY)) as fd:
            status = os.fstat(fd)
    except OSError as error:
        raise SandboxError(f"cannot use {path}: {error.strerror}", fix) from None
    if status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise SandboxError(f"{path} is not private to this user", f"remove it, or {fix}")
    return path
