"""One sandbox's upstream connections. None is ever shared with another sandbox.

An HTTP/1 connection is carrying an exchange, or is idle. An HTTP/2 connection stays here for
its whole life. A client is matched in kind: HTTP/2 is offered upstream only for an HTTP/2 client.
"""

from __future__ import annotations

import asyncio
import socket
import ssl
from typing import TYPE_CHECKING, cast

from sandbox_gateway.http.messages import Failure, Request
from sandbox_gateway.proxy.dialer import Dialer
from sandbox_gateway.proxy.forwarding import Forwarded, Upstream
from sandbox_gateway.proxy.memory import Memory
from sandbox_gateway.proxy.pipeline import Exchange, Pipeline, Upstreams
from sandbox_gateway.proxy.resets import Resets
from sandbox_gateway.proxy.sides import IDLE, MOST_IDLE, Client, Key
from sandbox_gateway.proxy.tls import tls_options
from sandbox_gateway.proxy.upstream_h1 import Idle, UpstreamH1
from sandbox_policy.ceiling import Bounded

if TYPE_CHECKING:
    from sandbox_gateway.proxy.upstream_h2 import UpstreamH2

_HANDSHAKE = 30.0
_LOOKUPS = 16


class Pool(Upstreams):
    def __init__(self, dialer: Dialer, policy: Bounded, memory: Memory, resets: Resets) -> None:
        self._dialer, self._policy, self._memory, self._resets = dialer, policy, memory, resets
        self._loop = asyncio.get_running_loop()
        self._lookups = asyncio.Semaphore(_LOOKUPS)
        self._idle = Idle()
        self._shared: dict[Key, list[UpstreamH2]] = {}
        self._without_h2: set[Key] = set()
        self._offering: dict[Key, asyncio.Future[None]] = {}

    def exchange(self, pipeline: Pipeline, client: Client, h2: bool) -> Exchange:
        return Forwarded(pipeline, client, self, h2)

    def take(self, request: Request, h2: bool) -> Upstream | None:
        key = (request.scheme, request.host, request.port)
        if h2 and key not in self._without_h2:
            for connection in self._shared.get(key, ()):
                if connection.has_room():
                    return connection.new_stream()
            return None
        return self._idle.take(key)

    async def tunnel(self, host: str, port: int) -> socket.socket:
        sock, _ = await self._dialer.dial(self._policy, self._lookups, "https", host, port, True)
        return sock

    def _forget(self, connection: UpstreamH2) -> None:
        shared = self._shared.get(connection.key, [])
        if connection in shared:
            shared.remove(connection)
            if not shared:
                del self._shared[connection.key]

    async def connect(self, request: Request, h2: bool) -> Upstream:
        key = (request.scheme, request.host, request.port)
        if h2 and (offer := self._offering.get(key)):  # That connection may have room for all.
            await asyncio.wait([offer])
            if (upstream := self.take(request, h2)) is not None:
                return upstream
        if not h2 or key in self._without_h2:
            return await self._open(key, False, request.method == "WS")
        offer = self._offering[key] = self._loop.create_future()
        try:
            return await self._open(key, True, True)
        finally:
            offer.set_result(None)
            if self._offering.get(key) is offer:
                del self._offering[key]

    async def _open(self, key: Key, h2: bool, unread: bool) -> Upstream:
        """`unread`: a parent proxy must not try to read it as HTTP/1."""
        import aiofastnet  # noqa: PLC0415

        from sandbox_gateway.proxy.peer_certs import keep_in_memory  # noqa: PLC0415

        keep_in_memory()
        scheme, host, port = key
        sock, via = await self._dialer.dial(self._policy, self._lookups, scheme, host, port, unread)
        try:
            address = sock.getpeername()[0]
            if scheme == "https":
                transport, _ = await aiofastnet.create_connection(
                    self._loop,
                    _Unasked,
                    sock=sock,
                    ssl=self._dialer.tls_context(h2),
                    server_hostname=host,
                    ssl_handshake_timeout=_HANDSHAKE,
                    **tls_options(_HANDSHAKE),
                )
                h2_taken = transport.get_extra_info("ssl_object").selected_alpn_protocol() == "h2"
            else:  # A client that speaks HTTP/2 in the clear knows that its server does.
                transport, _ = await aiofastnet.create_connection(self._loop, _Unasked, sock=sock)
                h2_taken = h2
        except ssl.SSLCertVerificationError as error:
            sock.close()
            raise Failure(
                f"the certificate of {host} is not trusted: {error.verify_message}. "
                "For a private CA, set SSL_CERT_FILE where the gateway runs"
            ) from None
        except OSError as error:
            sock.close()
            slow = isinstance(error, ConnectionAbortedError)
            cause = str(error) or "the connection was closed"
            raise Failure(f"TLS with {host} failed: {cause}", 504 if slow else 502) from None
        if transport.is_closing():
            raise Failure(f"{host} closed the connection at once")
        self._resets.watch(transport)
        early = cast(_Unasked, transport.get_protocol()).data
        if h2_taken:
            from sandbox_gateway.proxy.upstream_h2 import UpstreamH2  # noqa: PLC0415

            connection = UpstreamH2(self._memory, key, transport, self._forget)
            connection.address = address
            self._shared.setdefault(key, []).append(connection)
            stream = connection.new_stream()
            connection.data_received(early)
            return stream
        if early:
            transport.abort()
            raise Failure(f"{host} spoke first, so it is not an HTTP server")
        if h2 and len(self._without_h2) < 4096:
            self._without_h2.add(key)
        upstream = UpstreamH1(self._idle, key, transport, via)
        upstream.address = address
        transport.set_protocol(upstream)
        return upstream

    def tick(self, seconds: float) -> bool:
        shared = [connection for group in self._shared.values() for connection in group]
        for count, connection in enumerate(reversed(shared)):
            connection.tick(seconds if count < MOST_IDLE else IDLE + 1)
        return self._idle.tick(seconds) or bool(shared)

    def close(self) -> None:
        self._idle.tick(IDLE + 1)
        for connection in [connection for group in self._shared.values() for connection in group]:
            connection.drop()


class _Unasked(asyncio.Protocol):
    """Keeps what arrives before the protocol is known, such as an HTTP/2 server's settings."""

    data = b""

    def data_received(self, data: bytes) -> None:
        self.data += data
