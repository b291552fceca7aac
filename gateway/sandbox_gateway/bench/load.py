"""The load tool, the same for every contestant.

It is protocol callbacks on a C parser, since a general HTTP client costs more per request than the
proxies that it would measure. Each connection keeps one request in flight.
"""

import asyncio
import socket
import ssl
import time
from typing import Any, NamedTuple

import aiofastnet
import httptools

from sandbox_gateway.bench.figures import BenchError

_PATIENCE = 60


class Target(NamedTuple):
    port: int
    authority: str  # The origin's.
    trust: ssl.SSLContext
    tunnel: bool  # Whether `port` takes CONNECT, or is a TLS server itself.


class Tally:
    def __init__(self, seconds: float, status: int) -> None:
        self.deadline, self.status = time.perf_counter() + seconds, status
        self.latencies: list[float] = []
        self.body_bytes = 0


class _Client(asyncio.Protocol):
    def __init__(self, request: bytes, tally: Tally, once: bool) -> None:
        self.done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._request, self._tally, self._once = request, tally, once
        self._parser = httptools.HttpResponseParser(self)

    def connection_made(self, transport: Any) -> None:
        self._write = transport.write
        self._send(time.perf_counter())

    def _send(self, now: float) -> None:
        self._sent = now
        self._write(self._request)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, body: bytes) -> None:
        self._tally.body_bytes += len(body)

    def on_message_complete(self) -> None:
        now, status = time.perf_counter(), self._parser.get_status_code()
        self._tally.latencies.append(now - self._sent)
        if status != self._tally.status:
            self.done.set_exception(BenchError(f"got {status}, not {self._tally.status}"))
        elif self._once or now > self._tally.deadline:
            self.done.set_result(None)
        else:
            self._send(now)

    def connection_lost(self, error: Exception | None) -> None:
        if not self.done.done():
            self.done.set_exception(BenchError(f"a connection was dropped ({error})"))


async def drive(
    target: Target,
    path: str,
    clients: int,
    seconds: float,
    *,
    reconnect: bool = False,
    status: int = 200,
) -> Tally:
    """GET `path` for `seconds`. With `reconnect`, each request has a full handshake of its own."""
    tally = Tally(seconds, status)
    request = (
        f"GET {path} HTTP/1.1\r\nHost: {target.authority}\r\nUser-Agent: bench\r\n"
        "Accept: */*\r\n\r\n"
    ).encode()

    async def client() -> None:
        await _connection(target, _Client(request, tally, reconnect))
        while time.perf_counter() < tally.deadline:
            await _connection(target, _Client(request, tally, reconnect))

    async with asyncio.timeout(seconds + _PATIENCE):
        await asyncio.gather(*(client() for _ in range(clients)))
    return tally


async def _connection(target: Target, client: _Client) -> None:
    loop, sock = asyncio.get_running_loop(), socket.socket()
    sock.setblocking(False)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    await loop.sock_connect(sock, ("127.0.0.1", target.port))
    if target.tunnel:
        head = f"CONNECT {target.authority} HTTP/1.1\r\nHost: {target.authority}\r\n\r\n"
        await loop.sock_sendall(sock, head.encode())
        if (reply := await loop.sock_recv(sock, 4096))[9:12] != b"200":
            raise BenchError(f"CONNECT was answered with {reply[:40]!r}")
    connect: Any = aiofastnet.create_connection
    transport, _ = await connect(
        loop, lambda: client, sock=sock, ssl=target.trust, server_hostname="localhost"
    )
    try:
        await client.done
    finally:
        transport.close()
