"""A run's audit log: the file, the supervisor's own chain in it, and reading it back."""

import collections
import os
import stat
import time
from collections.abc import Iterator
from contextlib import suppress

from sandbox_gateway.link.audit.writer import AuditWriter, open_log, release_room
from sandbox_gateway.link.events import Event
from sandbox_policy.errors import PolicyError
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import store
from sandbox_runner.host.rundir import RunDir

_MAX_EVENTS = 10_000  # Of one reading. The log itself has them all.
_DISK_FULL = "free some space there, or log elsewhere"


class RunLog:
    """With no path, the log lies in the run's directory, and goes with it unless it is kept."""

    def __init__(self, path: str | None, run: RunDir, digest: str, key: str | None = None) -> None:
        self._sign = None
        if key:
            from sandbox_gateway.link.audit.signing import signer  # noqa: PLC0415

            self._sign = signer(key)
        self.path = path or os.path.join(run.path, "audit.jsonl")
        self.temporary = path is None
        self._id = run.id
        try:
            self.fd = open_log(self.path)
        except OSError as error:
            fix = "name a file that is not a symlink, in a directory that you can write"
            raise self._unwritable(error, fix) from None
        self._is_file = stat.S_ISREG(os.fstat(self.fd).st_mode)
        self.start = self.position()
        self._writer = AuditWriter(self.fd, run.id, digest)
        self._lost_chains: list[str] = []

    def record(self, event: Event) -> None:
        self._writer.record(event)
        if error := self._writer.error:
            raise self._unwritable(error)

    def require_room(self) -> None:
        """On a full disk, the room that is left belongs to the requests under way."""
        from sandbox_gateway.link.audit.room import shortage  # noqa: PLC0415

        if error := shortage(self.fd):
            raise self._unwritable(error)

    def vouch_for(self, writer: str) -> None:
        """Have the closing hash cover the chain of a gateway that has gone, as far as it got."""
        last = collections.deque(self._read(self.start, "writer", writer), 1)
        self._lost_chains += [event.get("hash", "") for event in last]

    def seal(self, gateway_hash: str) -> str:
        """End the chain. The hash that is returned covers the gateway's chain too."""
        try:
            closing = self._writer.close(*self._lost_chains, gateway_hash, sign=self._sign)
        except OSError as error:
            raise self._unwritable(error) from None
        if gateway_hash:  # Otherwise the gateway may still be writing.
            release_room(self.fd, self.path)
        return closing

    def position(self) -> int:
        return os.fstat(self.fd).st_size

    def since(self, position: int) -> list[Event] | None:
        """This sandbox's events from `position` on. None if the log is a pipe or a terminal."""
        if not self._is_file:
            return None
        return list(collections.deque(self._read(position, "sandbox", self._id), _MAX_EVENTS))

    def keep(self) -> str:
        """Copy a temporary log to the user's state directory, and return its path there."""
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{self._id}.jsonl"
        path = os.path.join(store.directory("logs"), name)
        with open(self.path, "rb") as source, open(open_log(path), "wb") as target:
            target.writelines(source)
        return path

    def close(self) -> None:
        os.close(self.fd)

    def _read(self, position: int, field: str, value: str) -> Iterator[Event]:
        if self.position() == position:
            return
        from sandbox_gateway.link.audit.reader import lines_of, parse_event  # noqa: PLC0415

        mark = f'"{field}":"{value}"'.encode()
        with open(f"/proc/self/fd/{self.fd}", "rb") as log, suppress(PolicyError):
            log.seek(position)
            for _, line in lines_of(log):
                if mark in line:
                    with suppress(PolicyError):  # Torn. `audit verify` names it.
                        yield parse_event(line)

    def _unwritable(self, error: OSError, fix: str = _DISK_FULL) -> SandboxError:
        return SandboxError(f"cannot write the audit log {self.path}: {error.strerror}", fix)
