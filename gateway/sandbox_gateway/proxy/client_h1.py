"""An HTTP/1 connection from a client. Its requests are taken one at a time, each on its own."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Final, cast

from sandbox_gateway.http.answers import answer
from sandbox_gateway.http.framing import END, Reply, chunk, malformed, read_fields
from sandbox_gateway.http.messages import Headers, Refusal, Target, over
from sandbox_gateway.http.screen import METHOD, URL
from sandbox_gateway.proxy.outbox import SMALL
from sandbox_gateway.proxy.pipeline import Exchange, Pipeline
from sandbox_gateway.proxy.sides import LINGER
from sandbox_gateway.proxy.tls import FULL_READ, read_on
from sandbox_policy.canonical import join_authority

if TYPE_CHECKING:
    from sandbox_gateway.http.chunked import Chunked

_REQUEST_LINE: Final = re.compile(rb"(%b) (%b) HTTP/1\.([01])\r\n" % (METHOD, URL)).match
_UNFINISHED_LINE: Final = re.compile(rb"[A-Z_-]{0,32}(?: [^\x00-\x1f]*\r?)?|\r").fullmatch
_RAW: Final = -1  # In place of a body's length, after an upgrade.

# Takes over at a CONNECT, given the transport, the authority, the head and what followed it.
Connect = Callable[[asyncio.Transport, bytes, bytes, bytes], None]


class ClientH1(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, pipeline: Pipeline, target: Target, connect: Connect) -> None:
        self.pipeline, self.target, self._connect = pipeline, target, connect
        self.exchange: Exchange | None = None
        self._buffer = b""  # An unfinished head, or requests that were sent ahead.
        self._left = 0  # Of the request's body.
        self._decoder: Chunked | None = None
        self._last = False  # The reply under way is this connection's last.
        self._old = False  # HTTP/1.0.
        self.blocked = self._chunking = self._paused = self._stopped = False
        self._closing = self._eof = self._scheduled = False
        self._quiet = 0.0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._last = self.pipeline.table.draining or self.target.fault is not None
        self.pipeline.table.opened(self)

    def data_received(self, data: bytes) -> None:
        if self._closing:
            return
        if len(data) >= FULL_READ:
            read_on(self.transport)
        try:
            if self._left or self._decoder is not None:
                body, data = self._split_body(data)
                self._deliver(body)
            elif self._buffer:
                data, self._buffer = self._buffer + data, b""
            if data and self.exchange is None and not self.blocked and not self._closing:
                data = self._read_head(data)
        except Refusal as refusal:
            self._reject(refusal)
            return
        if data or self._stopped:
            self._buffer = data
            self._flow()

    def _read_head(self, data: bytes) -> bytes:
        """Begin the request at the start of `data`, if its head is whole. Returns what is left."""
        pipeline = self.pipeline
        line = _REQUEST_LINE(data)
        if line is None and data.startswith(b"\r\n"):  # RFC 9112 section 2.2.
            data = data[2:]
            line = _REQUEST_LINE(data)
        head, blank, rest = data.partition(END)
        if line is None or not blank:
            self._check_unfinished(data, line.end() - 2 if line else 0)
            return data
        method, url, minor = line.groups()
        block = data[len(method) + len(url) + len(b"  HTTP/1.1") : len(head) + 4]
        if len(block) > pipeline.limits.header_size:
            raise over(pipeline.limits, "header-size", "the head", 431)
        fields = read_fields(pipeline.heads, block)
        data, length = rest, fields.length
        if method == b"CONNECT" and not self.target.host:
            self._closing = True
            pipeline.table.closed(self)
            pipeline.outbox.send(self.transport)
            self._connect(self.transport, url, block, data)
            return b""
        if minor == b"0":
            if length is None or fields.websocket:
                raise malformed("HTTP/1.0 has neither chunks nor upgrades")
            self._old = self._last = True
        elif fields.host is None:
            raise malformed("there is no Host")
        elif fields.closes:
            self._last = True
        body, ended = b"", True
        if length != 0:
            self._left = length or 0
            self._decoder = None if length else _decoder(pipeline.limits.header_size)
            if length:
                body, data = self._split_body(data)
            ended = length is not None and not self._left
        self._quiet = 0.0
        self.exchange = exchange = pipeline.pool.exchange(pipeline, self, False)
        exchange.begin(self.target, method.decode(), url, fields, length, body, ended)
        if length is None and data:
            body, data = self._split_body(data)
            self._deliver(body)
        if data and self._is_free():
            self._schedule()
        return data

    def _is_free(self) -> bool:
        """For use after a call that may end the exchange, which mypy would not allow for."""
        return self.exchange is None

    def _check_unfinished(self, data: bytes, line: int) -> None:
        """Refuse at once what can never become a request."""
        pipeline = self.pipeline
        if not line:
            if data.startswith(b"SSH-"):
                raise not_http(self.target, "SSH is not HTTP; for git, use the https:// URL")
            if not _UNFINISHED_LINE(data):
                raise not_http(self.target, "this is not a valid HTTP/1 request line")
            if len(data) > pipeline.limits.url_length + 64:
                raise over(pipeline.limits, "url-length", "the URL", 414)
        elif len(data) - line > pipeline.limits.header_size:
            raise over(pipeline.limits, "header-size", "the head", 431)
        elif b"\n\n" in data or b"\n\r\n" in data:
            raise malformed("a line ends without a carriage return")

    def _split_body(self, data: bytes) -> tuple[bytes, bytes]:
        if self._decoder is not None:
            try:
                return self._decoder.feed(data)
            except ValueError as error:
                raise malformed(error) from None
        left = self._left
        if left == _RAW:
            return data, b""
        self._left = max(0, left - len(data))
        return data[:left], data[left:]

    def _deliver(self, body: bytes) -> None:
        """After an early reply there is no exchange: the rest of the body is read and dropped."""
        trailers = None
        if self._decoder is not None and self._decoder.done:
            trailers, self._decoder = self._decoder.trailers, None
        end = not self._left and self._decoder is None
        if self.exchange is not None and (body or end):
            self.exchange.request_data(body, end, trailers)

    def _reject(self, refusal: Refusal) -> None:
        """Nothing after this point can be trusted to be a request."""
        self._last = True
        if self.exchange is not None:
            self.exchange.refuse(refusal)
        elif not self._closing:
            event = self.pipeline.verdicts.deny(refusal, "request", self.target.place())
            if not self._left and self._decoder is None:  # Or it has had its reply.
                self.send_reply(*answer(refusal, event, []), True, None)
            self.pipeline.verdicts.respond(event)
        self._close()

    def eof_received(self) -> bool:
        """A client may close its half once it has sent a request, and still read the reply."""
        self._eof = True
        self.pipeline.outbox.send(self.transport)
        if self._closing or not self.transport.can_write_eof() or self._decoder or self._left > 0:
            return False
        if self._left == _RAW and self.exchange is not None:
            self.exchange.request_data(b"", True)
        return self.exchange is not None or END in self._buffer

    def connection_lost(self, exc: Exception | None) -> None:
        self._closing = True
        if self.exchange is not None:
            exchange, self.exchange = self.exchange, None
            exchange.abandon()
        self.pipeline.table.closed(self)

    def pause_writing(self) -> None:
        self.blocked = True
        if self.exchange is not None:
            self.exchange.client_blocked(True)

    def resume_writing(self) -> None:
        self.blocked, self._quiet = False, 0.0
        if self.exchange is not None:
            self.exchange.client_blocked(False)
        elif self._buffer:
            self._schedule()

    # As an exchange's client.

    def send_interim(self, reply: Reply) -> None:
        if not self._old:
            self._write(reply.written())

    def send_reply(self, reply: Reply, data: bytes, end: bool, trailers: Headers | None) -> None:
        if reply.status == 101:
            self._upgrade(reply, data)
            return
        if self.exchange is not None and self.exchange.fields.expects and not self.exchange.ended:
            self._last = True  # The body may or may not follow (RFC 9110 section 10.1.1).
        self._chunking = chunking = reply.length is None and not self._old
        if reply.verbatim and not self._last:
            head = reply.head
        else:
            own = b"Transfer-Encoding: chunked\r\n" if chunking else b""
            head = reply.written(own + b"Connection: close\r\n" if self._last else own)
        message = head + (chunk(data, end, trailers) if chunking else data)
        if end and len(message) <= SMALL and self.pipeline.table.exchanges:  # Others are under way.
            self.pipeline.outbox.put(self.transport, message)
        else:
            self._write(message)
        if end:
            self._replied()

    def send_data(self, data: bytes, end: bool, trailers: Headers | None) -> None:
        self._write(chunk(data, end, trailers) if self._chunking else data)
        if end:
            self._replied()

    def pause(self, paused: bool) -> None:
        self._paused = paused
        self._flow()

    def abort(self) -> None:
        self.exchange = None
        if self._old:  # Its reply may have no framing, so a clean close would pass for the end.
            self.drop()
        else:
            self._close()

    def _upgrade(self, reply: Reply, data: bytes) -> None:
        self._write(reply.written(b"Upgrade: websocket\r\nConnection: Upgrade\r\n") + data)
        self._left, self._chunking, self._last = _RAW, False, True
        early, self._buffer = self._buffer, b""
        self._flow()
        if self.exchange is not None and (early or self._eof):
            self.exchange.request_data(early, self._eof)

    def _write(self, data: bytes) -> None:
        self.pipeline.outbox.send(self.transport)
        if not self.transport.is_closing():
            self.transport.write(data)

    def _replied(self) -> None:
        self.exchange = None
        if self._last or (self._eof and not self._buffer):
            self._close()
            return
        if self._paused:
            self.pause(False)
        if self._buffer:
            self._schedule()

    def _schedule(self) -> None:
        """Take a request that was sent ahead, once other connections have had their turn."""
        if not self._scheduled:
            self._scheduled = True
            self.pipeline.loop.call_soon(self._next)

    def _next(self) -> None:
        self._scheduled = False
        if self._buffer and self.exchange is None:
            self.data_received(b"")
            if self._eof and self._is_free() and END not in self._buffer:
                self._close()

    def _flow(self) -> None:
        limits = self.pipeline.limits
        full = len(self._buffer) > limits.header_size + limits.url_length + 64
        stop = (self._paused or full) and not self._closing
        if stop != self._stopped and not self._eof:
            self._stopped = stop
            if stop:
                self.transport.pause_reading()
            else:
                self.transport.resume_reading()

    def _close(self) -> None:
        """Go on reading for a while: a reset could wipe out the reply (RFC 9112 section 9.6)."""
        if self._closing:
            return
        self._closing, self._quiet, self._buffer = True, 0.0, b""
        self.pipeline.outbox.send(self.transport)
        self._flow()
        if self._eof or not self.transport.can_write_eof():
            self.transport.close()
        else:
            try:
                self.transport.write_eof()
            except OSError:
                self.transport.abort()

    # As one of a sandbox's connections.

    def tick(self, seconds: float) -> None:
        if self.exchange is not None:
            return
        pipeline, unsent = self.pipeline, self.transport.get_write_buffer_size()
        if unsent:
            limit = pipeline.limits.reply
        elif self._closing or self.target.fault is not None:
            limit = LINGER
        else:
            limit = pipeline.limits.idle
        if self._quiet < limit:
            self._quiet += seconds
        elif unsent or self._closing:
            self.drop()
        elif self._buffer:
            reason = f"no whole request came in {limit:g} s (network.limits.idle)"
            self._reject(Refusal(reason, 408, violation=False))
        else:
            self._close()

    def busy(self) -> bool:
        self.pipeline.outbox.send(self.transport)
        return self.transport.get_write_buffer_size() > 0

    def drain(self) -> None:
        self._last = True
        if self.exchange is None and not self._buffer:
            self._close()

    def drop(self) -> None:
        self._closing = True
        self.pipeline.outbox.send(self.transport)
        self.transport.abort()


def not_http(target: Target, why: str) -> Refusal:
    if not target.host:
        return malformed(why)
    place = join_authority(target.host, target.port)
    return Refusal(f"{why}. Other protocols need {place} in network.tunnels", 400)


def _decoder(limit: int) -> Chunked:
    from sandbox_gateway.http.chunked import Chunked  # noqa: PLC0415

    return Chunked(limit)
