"""An audit chain that the event loop writes in batches."""

import asyncio
import time
from typing import Final

from sandbox_gateway.link.audit.writer import AuditWriter
from sandbox_gateway.link.events import Event, Kind

DELAY: Final = 0.05  # The longest that an event waits in memory, and so the most a crash loses.
_RETRY: Final = 0.25
_MAX_BACKLOG: Final = 8 << 20
RECORD: Final = 700  # Bytes, about, less its URL.
_STRIDE: Final = 512 << 10  # What may be written between two looks at the room.


class BatchedLog:
    """While the log cannot be written, `fault` says why, and events wait in bounded memory.

    Once the disk is full, the room that was set aside is for requests that have left.
    """

    def __init__(self, fd: int, sandbox: str, policy: str, must_stay: bool = False) -> None:
        self._loop = asyncio.get_running_loop()
        self.writer = AuditWriter(fd, sandbox, policy, self._schedule)
        self.writer.must_stay = must_stay
        self._timer: asyncio.Handle | None = None
        self._flushed = 0.0
        self._lost = 0
        self._room = 0  # What is left of the room that was last seen.
        self._expiry: asyncio.Handle | None = None
        self._shortage: OSError | None = None
        self._deferred: list[tuple[float, str | None, Event]] = []
        self._deferred_size = 0

    def record(self, event: Event, whose: str | None = None, may_wait: bool = False) -> None:
        writer, size = self.writer, RECORD + len(event.get("url", ""))
        self._room -= size
        if may_wait:
            if self._room < 0 and self._shortage is None:
                self._make_room(size)
            if self._shortage is not None:
                self._defer(event, whose, size)
                return
        if writer.error and len(writer.unwritten) > _MAX_BACKLOG:
            self._lost += 1
        else:
            writer.record(event, whose)

    def fault(self, size: int = 0) -> str | None:
        """Why the log cannot take `size` more bytes, if it cannot."""
        if size and self._room < size and self._shortage is None:
            self._make_room(size)
        error = self.writer.error or self._shortage
        return f"the audit log cannot be written ({error.strerror})" if error else None

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
        self._flushed = self._loop.time()
        if not self.writer.flush():
            self._timer = self._loop.call_later(_RETRY, self.flush)
        elif self._lost and self._shortage is None:
            self._record_gap()

    def close(self) -> str:
        """The closing hash. Raises OSError if the log is left incomplete."""
        if self._shortage is not None:
            self._make_room(0)
        if self._lost or self._deferred:
            self._lost += len(self._deferred)
            self._record_gap()
        for timer in (self._timer, self._expiry):
            if timer:
                timer.cancel()
        return self.writer.close()

    def _make_room(self, size: int) -> None:
        # Not before the first request: ctypes would add to every run's start.
        from sandbox_gateway.link.audit.room import shortage  # noqa: PLC0415

        self.writer.flush()
        self._shortage = shortage(self.writer.fd, size + self._deferred_size + _STRIDE)
        if self._expiry:
            self._expiry.cancel()
        self._expiry = self._loop.call_later(_RETRY if self._shortage else DELAY, self._expire)
        if self._shortage is None:
            self._room = size + _STRIDE
            for moment, whose, event in self._deferred:
                self.writer.record(event, whose, moment)
            self._deferred, self._deferred_size = [], 0

    def _expire(self) -> None:
        """Other writers use the same room, so what was seen of it does not hold for long."""
        self._room = 0
        if self._shortage is not None:
            self._make_room(0)

    def _defer(self, event: Event, whose: str | None, size: int) -> None:
        if self._deferred_size > _MAX_BACKLOG:
            self._lost += 1
        else:
            self._deferred.append((time.time(), whose, event))
            self._deferred_size += size

    def _record_gap(self) -> None:
        lost, self._lost = self._lost, 0
        reason = f"{lost} events were lost while the log could not be written"
        self.writer.record({"kind": "gap", "domain": "audit", "decision": "deny", "reason": reason})

    def _schedule(self) -> None:
        if self._timer is None:
            # A quiet gateway writes at once; a busy one at most once per DELAY or full batch.
            wait = self._flushed + DELAY - self._loop.time()
            self._timer = self._loop.call_later(max(wait, 0), self.flush)


def note(kind: Kind, reason: str) -> Event:
    """An event about the gateway itself."""
    return {"kind": kind, "domain": "audit", "decision": "allow", "reason": reason}
