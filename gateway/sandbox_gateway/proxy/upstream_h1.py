"""An HTTP/1.1 connection to an upstream, or to a parent proxy that takes whole URLs."""

from __future__ import annotations

import asyncio
import select
from base64 import b64encode
from hashlib import sha1
from typing import Final

from httptools import HttpResponseParser

from sandbox_gateway.http.chunked import Chunked
from sandbox_gateway.http.framing import HAS_BODY, Heads, Reply, as_lines, chunk
from sandbox_gateway.http.messages import Failure, Headers
from sandbox_gateway.http.replies import LARGEST_HEAD, read_reply
from sandbox_gateway.proxy.forwarding import Forwarded
from sandbox_gateway.proxy.outbox import SMALL
from sandbox_gateway.proxy.sides import IDLE, MOST_IDLE, Key

_TO_CLOSE: Final = -1  # In place of a length, for a body that ends with the connection.
_MOST_INTERIM: Final = 32
_PIECE: Final = 64 * 1024
_NOTHING: Final = memoryview(b"")
_WEBSOCKET_GUID: Final = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"


class UpstreamH1(asyncio.Protocol):
    def __init__(self, pool: Idle, key: Key, transport: asyncio.Transport, via: bytes | None):
        """`via` has the fields for a parent proxy, if that is what `transport` leads to."""
        self.pool, self.key, self.transport, self._via = pool, key, transport, via
        self.exchange: Forwarded | None = None
        self.idle, self.address = 0.0, ""
        self._buffer = b""
        self._left = 0  # Of the reply's body.
        self._decoder: Chunked | None = None
        self._unsent = _NOTHING
        self.blocked = self._full = self._reused = self._heard = self._sent = False
        self._chunking = self._closes = self._paused = self._upgraded = self._loose = False

    def send_request(
        self, exchange: Forwarded, data: bytes, end: bool, trailers: Headers | None
    ) -> None:
        self.exchange = exchange
        self._heard = False
        self._sent = end
        request, fields, host = exchange.request, exchange.fields, exchange.authority
        self._chunking = request.length is None
        if self._chunking:
            data = chunk(data, end, trailers)
        method, target = "GET" if fields.websocket else request.method, request.path
        if request.query or exchange.bare_query:
            target = f"{target}?{request.query}"
        if self._via is not None:
            target = f"http://{host.decode()}{target}"
        head = [b"%b %b HTTP/1.1\r\nHost: %b" % (method.encode(), target.encode(), host)]
        head += fields.kept if exchange.inspection is None else as_lines(request.headers)
        if request.length is None:
            head.append(b"Transfer-Encoding: chunked")
        elif request.length or fields.declared or method in HAS_BODY:
            head.append(b"Content-Length: %d" % request.length)
        if request.length != 0 and method == "GET":
            # A server that ignores this body would read it as a request that nobody decided.
            head.append(b"Connection: close")
            self._closes = True
        if exchange.expects:
            head.append(b"Expect: 100-continue")
        if fields.websocket:
            head.append(b"Upgrade: websocket\r\nConnection: Upgrade")
        is_large = len(data) > _PIECE  # Then it follows the head, and is not copied.
        first = b"" if is_large else data
        message = b"%b\r\n%b\r\n%b" % (b"\r\n".join(head), self._via or b"", first)
        pipeline = exchange.pipeline
        if is_large:
            self.transport.write(message)
            self._queue(data)
        elif end and len(message) <= SMALL and len(pipeline.table.exchanges) > 1:
            pipeline.outbox.put(self.transport, message)
        elif len(message) > _PIECE:
            self._queue(message)
        else:
            self.transport.write(message)

    def send_data(self, data: bytes, end: bool, trailers: Headers | None) -> None:
        self._sent = end
        self._queue(chunk(data, end, trailers) if self._chunking else data)

    def _queue(self, data: bytes) -> None:
        waiting = bool(self._unsent)
        self._unsent = memoryview(bytes(self._unsent) + data if waiting else data)
        if not waiting:
            self._pump()

    def _pump(self, listened: bool = False) -> None:
        """Send a body in pieces, and listen before each.

        A server may refuse an upload and close. The next write then fails, and the transport
        would go down with the server's reply unread.
        """
        transport = self.transport
        while self._unsent and not self._full and not transport.is_closing():
            if not (listened or self._left or self._decoder or self._paused) and self._readable():
                self.pool.loop.call_later(0.001, self._pump, True)
                break
            piece, self._unsent, listened = self._unsent[:_PIECE], self._unsent[_PIECE:], False
            transport.write(piece)
        if not self._unsent:
            self._unsent = _NOTHING
            if self._sent and self._upgraded and not transport.is_closing():
                (transport.write_eof if transport.can_write_eof() else transport.close)()
        blocked = self._full or bool(self._unsent)
        if blocked != self.blocked:
            self.blocked = blocked
            if self.exchange is not None:
                self.exchange.upstream_blocked(blocked)

    def _readable(self) -> bool:
        poll = select.poll()
        poll.register(self.transport.get_extra_info("socket").fileno(), select.POLLIN)
        return bool(poll.poll(0))

    def pause(self, paused: bool) -> None:
        self._paused = paused
        if paused:
            self.transport.pause_reading()
        else:
            self.transport.resume_reading()

    def abort(self) -> None:
        self.exchange = None
        self.pool.forget(self)
        self.transport.abort()

    def data_received(self, data: bytes) -> None:
        exchange = self.exchange
        if exchange is None:  # Bytes that no request asked for must not become a reply.
            self.abort()
            return
        exchange.pipeline.outbox.send(self.transport)
        self._heard = True
        try:
            if self._left or self._decoder is not None:
                data, end, trailers = self._read_body(data)
                exchange.reply_data(data, end, trailers)
                return
            if self._buffer:
                data, self._buffer = self._buffer + data, b""
            for _ in range(_MOST_INTERIM):
                reply = read_reply(self.pool.heads, data, exchange.request.method == "HEAD")
                if reply is None:
                    self._buffer = data
                    return
                if reply.faults:
                    self._closes = True
                    exchange.mend(reply.faults)
                data = reply.rest
                if reply.status >= 200 or reply.status == 101:
                    self._begin_reply(exchange, reply, data)
                    return
                exchange.interim(reply)
            raise Failure(f"the upstream sent {_MOST_INTERIM} interim replies at once")
        except Failure as failure:
            self.abort()
            exchange.upstream_failed(failure)

    def _begin_reply(self, exchange: Forwarded, reply: Reply, data: bytes) -> None:
        self._closes = self._closes or reply.closes
        if reply.status == 101 or (exchange.fields.websocket and reply.status < 300):
            _check_upgrade(exchange, reply)
            self._upgraded = self._closes = True
            self._left = _TO_CLOSE
        elif reply.status == 407 and self._via is not None:
            raise Failure("the parent proxy wants other credentials (407)")
        elif reply.chunked:
            self._decoder = Chunked(LARGEST_HEAD, lenient=True)
        else:
            self._left = _TO_CLOSE if reply.length is None else reply.length
        data, end, trailers = self._read_body(data)
        exchange.reply_head(reply, data, end, trailers)

    def _read_body(self, data: bytes) -> tuple[bytes, bool, Headers | None]:
        """The body's bytes in `data`, whether they are its last, and then its trailers."""
        trailers = None
        if self._decoder is not None:
            try:
                data, excess = self._decoder.feed(data)
            except ValueError as error:
                raise Failure(f"the upstream's reply is malformed: {error}") from None
            if self._decoder.sloppy and not self._loose and self.exchange is not None:
                self._loose = self._closes = True
                self.exchange.mend(("a space after a chunk size",))
            if not self._decoder.done:
                return data, False, None
            trailers, self._decoder = self._decoder.trailers, None
        else:
            left = self._left
            if left == _TO_CLOSE:
                return data, False, None
            if len(data) < left:
                self._left = left - len(data)
                return data, False, None
            data, excess, self._left = data[:left], data[left:], 0
        if excess or self._closes or not self._sent or self.blocked or self._full:
            self.abort()
        else:
            self.exchange, self._reused, self.idle = None, True, 0.0
            if self._paused:
                self.pause(False)
            self.pool.keep(self)
        return data, True, trailers

    def eof_received(self) -> bool:
        self._lost(None)
        return False

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost(exc)

    def _lost(self, error: Exception | None) -> None:
        exchange = self.exchange
        self.abort()
        if exchange is None:
            return
        if self._left == _TO_CLOSE and error is None:
            exchange.reply_data(b"", True)
            return
        when = "in the middle of its reply" if self._heard else "without a reply"
        cause = f" ({error})" if isinstance(error, OSError) else ""
        failure = Failure(f"the upstream closed the connection {when}{cause}")
        exchange.upstream_failed(failure, stale=self._reused and not self._heard)

    def pause_writing(self) -> None:
        self._full = True

    def resume_writing(self) -> None:
        self._full = False
        self.pool.loop.call_soon(self._pump)


class Idle:
    """One sandbox's HTTP/1 connections that wait for a request, and the parser that all share."""

    def __init__(self) -> None:
        self.loop, self.heads = asyncio.get_running_loop(), Heads(HttpResponseParser)
        self._by_key: dict[Key, list[UpstreamH1]] = {}
        self.count = 0

    def take(self, key: Key) -> UpstreamH1 | None:
        idle = self._by_key.get(key)
        while idle:
            self.count -= 1
            upstream = idle.pop()
            if not upstream.transport.is_closing():
                return upstream
        return None

    def keep(self, upstream: UpstreamH1) -> None:
        if self.count >= MOST_IDLE:
            upstream.abort()
            return
        self.count += 1
        self._by_key.setdefault(upstream.key, []).append(upstream)

    def forget(self, upstream: UpstreamH1) -> None:
        idle = self._by_key.get(upstream.key)
        if idle and upstream in idle:
            idle.remove(upstream)
            self.count -= 1

    def tick(self, seconds: float) -> bool:
        for key, idle in list(self._by_key.items()):
            for upstream in list(idle):
                upstream.idle += seconds
                if upstream.idle > IDLE:
                    upstream.abort()
            if not idle:
                del self._by_key[key]
        return bool(self._by_key)


def _check_upgrade(exchange: Forwarded, reply: Reply) -> None:
    """Bytes pass unread after a 101, so the server must prove that it now reads WebSocket."""
    if reply.status != 101:  # A rule for WS must not become a way to read pages.
        raise Failure(f"the upstream answered a WebSocket upgrade with {reply.status}")
    request = exchange.request
    key = request.header(b"sec-websocket-key")
    if request.method != "WS" or key is None:
        raise Failure("the upstream switched protocols unasked")
    proof = b64encode(sha1(key + _WEBSOCKET_GUID, usedforsecurity=False).digest())
    if not any(n.lower() == b"sec-websocket-accept" and v == proof for n, v in reply.headers):
        raise Failure("the upstream's 101 is not a WebSocket handshake")
