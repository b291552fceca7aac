"""Whole HTTP/1 messages, kept until the loop has read all that is ready.

A write runs much of the kernel, and wakes the peer. Made back to back, writes find the CPU's
caches warm and the peer awake, and so does the parsing between them. A request that is alone does
not wait.
"""

import asyncio
from typing import Final

SMALL: Final = 16 * 1024  # A larger message gains nothing by waiting.


class Outbox:
    """Whoever puts a message here calls `send` before anything else touches that transport."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._kept: dict[asyncio.Transport, bytes] = {}

    def put(self, transport: asyncio.Transport, message: bytes) -> None:
        if not self._kept:
            self.loop.call_soon(self._send_all)
        self._kept[transport] = self._kept.get(transport, b"") + message

    def send(self, transport: asyncio.Transport) -> None:
        if transport in self._kept:
            message = self._kept.pop(transport)
            if not transport.is_closing():
                transport.write(message)

    def _send_all(self) -> None:
        for transport in list(self._kept):
            self.send(transport)
        if self._kept:  # A write has led to more.
            self.loop.call_soon(self._send_all)
