"""A request's body while there is nowhere to send it yet."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING

from sandbox_gateway.http.framing import Reply

if TYPE_CHECKING:
    from sandbox_gateway.proxy.pipeline import Exchange

_UNREAD = 64 * 1024  # Past this, the client waits.


class Backlog:
    """The `Body` that a hold reads, and the buffer that a request fills during a dial."""

    def __init__(self, exchange: Exchange, data: bytes) -> None:
        self._exchange = exchange
        self._read = bytearray()
        self._unread = bytearray(data)
        self._charged = 0
        self._arrival: asyncio.Future[None] | None = None

    @property
    def awaits_client(self) -> bool:
        return self._arrival is not None

    def add(self, data: bytes) -> None:
        self._unread += data
        if self._arrival is not None and not self._arrival.done():
            self._arrival.set_result(None)
        if len(self._unread) > _UNREAD:
            self._exchange.client.pause(True)

    async def more(self) -> bytes:
        exchange = self._exchange
        while not self._unread and not exchange.ended:
            if exchange.expects:
                exchange.expects = False
                exchange.client.send_interim(Reply(100, [], 0))
            self._arrival = exchange.session.loop.create_future()
            exchange.client.pause(False)
            try:
                await self._arrival
            finally:
                self._arrival = None
        piece = bytes(self._unread)
        self._unread.clear()
        self._read += piece
        self._charged += len(piece)
        exchange.session.hold_bytes(len(piece), len(self._read), "the body")
        return piece

    async def whole(self) -> bytes:
        self._exchange.session.hold_bytes(0, self._exchange.request.length or 0, "the body")
        while await self.more():
            pass
        self._exchange.request.length = len(self._read)
        return bytes(self._read)

    def replace(self, body: bytes) -> None:
        assert self._exchange.ended and not self._unread, "only a whole body can be replaced"
        more = max(0, len(body) - self._charged)  # A decoded body can be far larger.
        self._charged += more
        self._exchange.session.hold_bytes(more, 0, "the body")
        self._read = bytearray(body)
        self._exchange.request.length = len(body)

    def take(self) -> bytes:
        data = bytes(self._read + self._unread)
        self._read, self._unread = bytearray(), bytearray()
        return data

    def release(self) -> None:
        self._exchange.session.held_bytes -= self._charged
        self._charged = 0
