"""Bytes passed unread between two transports, with back-pressure and half-close."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import cast


class End(asyncio.Protocol):
    """One of a splice's two ends. It reads nothing until `join`."""

    transport: asyncio.Transport
    _other: End | None = None

    def __init__(self, on_close: Callable[[], None] = lambda: None) -> None:
        self.received = 0
        self.lost = self.full = self._eof = False
        self._early = b""
        self._on_close = on_close

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self.received += len(data)
        if self._other is None:
            self._early += data
            self.transport.pause_reading()
        elif not self._other.transport.is_closing():
            self._other.transport.write(data)

    def eof_received(self) -> bool:
        self._eof = True
        if self._other is not None:
            self._pass_eof(self._other)
        return self.transport.can_write_eof()

    def connection_lost(self, exc: Exception | None) -> None:
        self.lost = True
        if self._other is not None:
            self._other.transport.close()
        self._on_close()

    def pause_writing(self) -> None:
        self.full = True
        if self._other is not None and not self._other._eof:
            self._other.transport.pause_reading()

    def resume_writing(self) -> None:
        self.full = False
        if self._other is not None and not self._other._eof:
            self._other.transport.resume_reading()

    def join(self, other: End) -> None:
        self._other, other._other = other, self
        for end in (self, other):
            if not end._eof:
                end.transport.resume_reading()
        for source, sink in ((self, other), (other, self)):
            sink.transport.write(source._early)
            source._early = b""
            if source.lost:
                sink.transport.close()
            elif source._eof:
                source._pass_eof(sink)

    def _pass_eof(self, other: End) -> None:
        if other._eof or not other.transport.can_write_eof():
            other.transport.close()
            return
        try:
            other.transport.write_eof()
        except OSError:
            other.transport.abort()
