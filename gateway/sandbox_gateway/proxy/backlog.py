"""A request's body while there is nowhere to send it yet."""

from __future__ import annotations

import asyncio
import io
from typing import Protocol

from sandbox_gateway.http.messages import Request
from sandbox_gateway.proxy.memory import Memory
from sandbox_gateway.proxy.sides import Client

_UNREAD = 64 * 1024  # Past this, the client waits.


class Upload(Protocol):
    client: Client
    request: Request
    ended: bool

    def invite_body(self) -> None: ...


class Backlog:
    """The `Body` that an inspection reads, and the buffer that a request fills during a dial."""

    def __init__(self, exchange: Upload, memory: Memory, data: bytes) -> None:
        self._exchange, self._memory = exchange, memory
        self._read = io.BytesIO()  # It gives its bytes, and takes them, with no copy.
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
        elif len(self._unread) > _UNREAD:
            self._exchange.client.pause(True)

    async def more(self) -> bytes:
        exchange = self._exchange
        while not self._unread and not exchange.ended:
            exchange.invite_body()
            self._arrival = asyncio.get_running_loop().create_future()
            exchange.client.pause(False)
            try:
                await self._arrival
            finally:
                self._arrival = None
        piece = bytes(self._unread)
        self._unread.clear()
        self._read.write(piece)
        self._charged += len(piece)
        self._memory.charge(len(piece), self._read.tell(), "the body")
        return piece

    async def whole(self) -> bytes:
        self._memory.charge(0, self._exchange.request.length or 0, "the body")
        while await self.more():
            pass
        self._exchange.request.length = len(whole := self._read.getvalue())
        return whole

    def replace(self, body: bytes) -> None:
        assert self._exchange.ended and not self._unread, "only a whole body can be replaced"
        more = max(0, len(body) - self._charged)  # A decoded body can be far larger.
        self._charged += more
        self._memory.charge(more, 0, "the body")
        self._read = io.BytesIO(body)
        self._exchange.request.length = len(body)

    def take(self) -> bytes:
        data = self._read.getvalue() + self._unread
        self._read, self._unread = io.BytesIO(), bytearray()
        return data

    def release(self) -> None:
        self._memory.inspected -= self._charged
        self._charged = 0
