"""A run's audit log: the file, the supervisor's own chain in it, and reading it back."""

import collections
import json
import os
import stat
import time

from sandbox_gateway.link.audit.writer import AuditWriter, open_log
from sandbox_gateway.link.events import Event
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import store
from sandbox_runner.host.rundir import RunDir

_MAX_EVENTS = 10_000  # Of one reading. The log itself has them all.
_DISK_FULL = "free some space there, or log elsewhere"


class RunLog:
    """With no path, the log lies in the run's directory, and goes with it unless it is kept."""

    def __init__(self, path: str | None, run: RunDir, digest: str) -> None:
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

    def record(self, event: Event) -> None:
        self._writer.record(event)
        if error := self._writer.error:
            raise self._unwritable(error)

    def seal(self, gateway_hash: str) -> str:
        """End the chain. The hash that is returned covers the gateway's chain too."""
        try:
            return self._writer.close(gateway_hash)
        except OSError as error:
            raise self._unwritable(error) from None

    def position(self) -> int:
        return os.fstat(self.fd).st_size

    def since(self, position: int) -> list[Event] | None:
        """This sandbox's events from `position` on. None if the log is a pipe or a terminal."""
        if not self._is_file:
            return None
        if self.position() == position:
            return []
        mark = f'"sandbox":"{self._id}"'.encode()
        with open(f"/proc/self/fd/{self.fd}", "rb") as log:
            log.seek(position)
            ours = (line for line in log if mark in line and line.endswith(b"}\n"))
            lines = collections.deque(ours, _MAX_EVENTS)
        return [json.loads(line) for line in lines if line.startswith(b'{"v":')]

    def keep(self) -> str:
        """Copy a temporary log to the user's state directory, and return its path there."""
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{self._id}.jsonl"
        path = os.path.join(store.directory("logs"), name)
        with open(self.path, "rb") as source, open(open_log(path), "wb") as target:
            target.writelines(source)
        return path

    def close(self) -> None:
        os.close(self.fd)

    def _unwritable(self, error: OSError, fix: str = _DISK_FULL) -> SandboxError:
        return SandboxError(f"cannot write the audit log {self.path}: {error.strerror}", fix)
