"""A copy that outlives its run: a locked folder with its layers, and a record of what they mean.

Keeping is what happens when nothing is done, so no kill and no full disk can prevent it. The folder
counts from when its record is on disk, and until the record is removed.
"""

import fcntl
import json
import os
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from sandbox_policy.paths import ancestors, nearest
from sandbox_policy.protected import is_protected
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import rundir
from sandbox_runner.host.files import Files
from sandbox_runner.host.streams import closed
from sandbox_runner.plan.rights import Rights

_RECORD = "record.json"


class Record(NamedTuple):
    """All that judging the layers takes, as it stood before the command started."""

    kind: str  # "copy": what a run left unapplied. "checkout": a named workspace.
    workdir: str
    started: int  # When the host's files were first seen.
    layers: dict[str, str]  # A copied host path: where in the folder its changes are.
    inodes: dict[str, int]  # Of those paths, to tell when one has been swapped for another.
    rights: dict[str, bool]
    named: list[str]  # Written out in `write`, which lifts a protection.
    hidden: list[str]
    reserved: list[str]
    trusted: list[str]
    quarantined: bool = False
    moved: tuple[str, ...] = ()  # The user's own files, which only their directory's time shows.
    left: tuple[str, ...] = ()  # After an apply, the paths that it could not change.
    skip_ignored: bool = False  # Whether what the user's git ignores is left out.
    # The rest is of a checkout.
    seen: str = ""  # A digest of its refs, when its commits last came back.
    start: str = ""  # The commit that it began on.
    given: tuple[str, ...] = ()  # Each branch that we wrote, and its commit, with a space between.
    searched: tuple[str, ...] = ()  # The entries of `absent` that it is known to be rid of.
    staying: tuple[str, ...] = ()  # Its branches with commits that did not come back.


class Workspace:
    """One process at a time has it. If another does, this raises BlockingIOError."""

    record: Record
    keep_ignored = False  # Whatever the record says.

    def __init__(self, path: str) -> None:
        self.path, self.name, self._held = path, os.path.basename(path), ExitStack()
        self._held.enter_context(rundir.locked(path, fcntl.LOCK_EX | fcntl.LOCK_NB))

    def begin(self, tree: Files, **fields: Any) -> None:
        """Make it findable, even after a power cut. Call this before any command starts."""
        grants, guards = tree.grants, tree.guards
        record = Record(
            kind="copy",
            workdir=grants.workdir,
            started=tree.started,
            layers={top: os.path.relpath(upper, self.path) for top, upper in tree.uppers.items()},
            inodes={top: os.lstat(top).st_ino for top in tree.uppers},
            rights=grants.rights,
            named=sorted({*grants.named, *grants.missing}),
            hidden=sorted(guards.hidden),
            reserved=sorted(guards.reserved),
            trusted=sorted(guards.trusted),
        )
        try:
            self._save(record._replace(**fields))
            for directory in {up for upper in tree.uppers.values() for up in ancestors(upper)}:
                if os.access(directory, os.W_OK | os.R_OK):  # We made nothing in the others.
                    _sync(directory)
        except OSError as error:
            raise SandboxError(
                f"cannot record the copy in {self.path}: {error.strerror}",
                "free space there, or set XDG_STATE_HOME to a directory on another disk",
            ) from None

    def update(self, **fields: Any) -> None:
        self._save(self.record._replace(**fields))

    def load(self) -> None:
        self._adopt(read(self.path))

    def is_risky(self, path: str) -> bool:
        """Whether the host may run or trust `path`."""
        by_name = is_protected(path, self.record.workdir) or path.endswith("/.git")
        return by_name or nearest(path, self._trusted) is not None

    @property
    def is_checkout(self) -> bool:
        return self.record.kind == "checkout"

    def exists(self) -> bool:
        return os.path.lexists(f"{self.path}/{_RECORD}")

    def drop(self) -> None:
        """The record goes first, so that half a layer is never taken for the work."""
        with suppress(FileNotFoundError):
            os.unlink(f"{self.path}/{_RECORD}")
            _sync(self.path)
        with suppress(OSError):  # The next run tries again.
            rundir.remove_tree(self.path)

    def close(self) -> None:
        self._held.close()

    def _save(self, record: Record) -> None:
        write_json(f"{self.path}/{_RECORD}", record._asdict())
        self._adopt(record)

    def _adopt(self, record: Record) -> None:
        self.record, self._trusted = record, set(record.trusted)
        self.uppers = {top: f"{self.path}/{upper}" for top, upper in record.layers.items()}
        self.grants = Rights(record.workdir)
        self.grants.rights = record.rights


def read(folder: str) -> Record:
    """A record is replaced in one step, so this needs no lock."""
    with suppress(OSError, TypeError, ValueError), open(f"{folder}/{_RECORD}", "rb") as file:
        record = Record(**json.load(file))
        if all(map(isinstance, record, (str, str, int, dict, dict, dict, list, list, list, list))):
            return record
    raise SandboxError(
        f"{folder}/{_RECORD} is damaged, or is of a later version",
        "take the files that you need from that folder, then drop it",
    )


def write_json(path: str, value: object) -> None:
    with open(f"{path}.new", "w", encoding="ascii") as file:
        file.write(json.dumps(value))
        file.flush()
        os.fsync(file)
    os.rename(f"{path}.new", path)
    _sync(os.path.dirname(path))


def _sync(directory: str) -> None:
    with closed(os.open(directory, os.O_RDONLY | os.O_DIRECTORY)) as fd:
        os.fsync(fd)
