"""The load tool, the same for every contestant.

It is protocol callbacks on a C parser, since a general HTTP client costs more per request than the
proxies that it would measure. Each connection keeps one request in flight.
"""

import asyncio
import contextlib
import socket
import ssl
import time
from collections.abc import AsyncIterator
from typing import Any, NamedTuple, cast

import aiofastnet
import httptools

from sandbox_tools.bench.figures import BenchError

_PATIENCE = 60


class Target(NamedTuple):
    port: int
    authority: str  # The origin's.
    trust: ssl.SSLContext
    tunnel: bool  # Whether `port` takes CONNECT, or is a TLS server itself.


class Tally:
    """One spell of load: what to ask for and until when, and what came back."""

    def __init__(
        self, target: Target, path: str, seconds: float, status: int = 200, vary: bool = False
    ) -> None:
        self.vary = vary  # Give each request a header field of its own.
        self.request = (
            f"GET {path} HTTP/1.1\r\nHost: {target.authority}\r\nUser-Agent: bench\r\n"
            "Accept: */*\r\n\r\n"
        ).encode()
        self.deadline, self.status = time.perf_counter() + seconds, status
        self.latencies: list[float] = []
        self.body_bytes = 0


class Client(asyncio.Protocol):
    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._done: asyncio.Future[None] | None = None

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    async def run(self, tally: Tally, once: bool = False) -> None:
        """Repeat the tally's request until its deadline, and at least once."""
        self._tally, self._deadline = tally, 0 if once else tally.deadline
        self._done = asyncio.get_running_loop().create_future()
        self._send(time.perf_counter())
        await asyncio.wait_for(self._done, tally.deadline - self._sent + _PATIENCE)

    def _send(self, now: float) -> None:
        self._sent, request = now, self._tally.request
        if self._tally.vary:
            request = b"%bX-Request-Id: %d\r\n\r\n" % (request[:-2], now * 1e9)
        self.transport.write(request)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, body: bytes) -> None:
        self._tally.body_bytes += len(body)

    def on_message_complete(self) -> None:
        now, status = time.perf_counter(), self._parser.get_status_code()
        self._tally.latencies.append(now - self._sent)
        if status != self._tally.status:
            self._fail(f"got {status}, not {self._tally.status}")
        elif now < self._deadline:
            self._send(now)
        elif self._done:
            self._done.set_result(None)

    def connection_lost(self, error: Exception | None) -> None:
        self._fail(f"a connection was dropped ({error})")

    def _fail(self, cause: str) -> None:
        if self._done and not self._done.done():
            self._done.set_exception(BenchError(cause))


@contextlib.asynccontextmanager
async def connected(target: Target, count: int) -> AsyncIterator[list[Client]]:
    """Clients whose full handshakes are behind them."""
    clients = await asyncio.wait_for(asyncio.gather(*map(_connect, [target] * count)), _PATIENCE)
    try:
        yield clients
    finally:
        for client in clients:
            client.transport.close()


async def keep_asking(clients: list[Client], tally: Tally) -> Tally:
    await asyncio.gather(*(client.run(tally) for client in clients))
    return tally


async def keep_reconnecting(target: Target, count: int, tally: Tally) -> Tally:
    """Each request has a connection of its own, and no TLS session is resumed."""

    async def reconnect() -> None:
        while time.perf_counter() < tally.deadline:
            async with connected(target, 1) as (client,):
                await client.run(tally, once=True)

    await asyncio.gather(*(reconnect() for _ in range(count)))
    return tally


async def open_socket(target: Target) -> socket.socket:
    """Ready for a handshake with the origin's name."""
    loop, sock = asyncio.get_running_loop(), socket.socket()
    sock.setblocking(False)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    await loop.sock_connect(sock, ("127.0.0.1", target.port))
    if target.tunnel:
        head = f"CONNECT {target.authority} HTTP/1.1\r\nHost: {target.authority}\r\n\r\n"
        await loop.sock_sendall(sock, head.encode())
        if (reply := await loop.sock_recv(sock, 4096))[9:12] != b"200":
            raise BenchError(f"CONNECT was answered with {reply[:40]!r}")
    return sock


async def _connect(target: Target) -> Client:
    loop, sock = asyncio.get_running_loop(), await open_socket(target)
    connect: Any = aiofastnet.create_connection
    _, client = await connect(
        loop, Client, sock=sock, ssl=target.trust, server_hostname="localhost"
    )
    return cast(Client, client)
