"""An audit chain that the event loop writes in batches."""

import asyncio

from sandbox_gateway.link.audit.writer import AuditWriter
from sandbox_gateway.link.events import Event, Kind

DELAY = 0.05  # The longest that an event waits in memory, and so the most that a crash loses.
_RETRY = 0.25
_MAX_BACKLOG = 8 << 20


class BatchedLog:
    """While the log cannot be written, `fault` says why, and events wait in bounded memory."""

    def __init__(self, fd: int, sandbox: str, policy: str, must_stay: bool = False) -> None:
        self._loop = asyncio.get_running_loop()
        self._writer = AuditWriter(fd, sandbox, policy, self._schedule)
        self._writer.must_stay = must_stay
        self._timer: asyncio.Handle | None = None
        self._flushed = 0.0
        self._lost = 0

    def record(self, event: Event, whose: str | None = None) -> None:
        writer = self._writer
        if writer.error and len(writer.unwritten) > _MAX_BACKLOG:
            self._lost += 1
        else:
            writer.record(event, whose)

    def fault(self) -> str | None:
        error = self._writer.error
        return f"the audit log cannot be written ({error.strerror})" if error else None

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
        self._flushed = self._loop.time()
        if not self._writer.flush():
            self._timer = self._loop.call_later(_RETRY, self.flush)
        elif self._lost:
            lost, self._lost = self._lost, 0
            reason = f"{lost} events were lost while the log could not be written"
            self.record({"kind": "gap", "domain": "audit", "decision": "deny", "reason": reason})

    def close(self) -> str:
        """The closing hash. Raises OSError if the log is left incomplete."""
        self.flush()
        if self._timer:
            self._timer.cancel()
        return self._writer.close()

    def _schedule(self) -> None:
        if self._timer is None:
            # A quiet gateway writes at once; a busy one at most once per DELAY or full batch.
            wait = self._flushed + DELAY - self._loop.time()
            self._timer = self._loop.call_later(max(wait, 0), self.flush)


def note(kind: Kind, reason: str) -> Event:
    """An event about the gateway itself."""
    return {"kind": kind, "domain": "audit", "decision": "allow", "reason": reason}
