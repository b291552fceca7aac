"""An HTTP/2 connection from a client. Each stream is a request, decided on its own."""

from __future__ import annotations

import asyncio
import re
from typing import cast

from h2 import events
from h2.errors import ErrorCodes
from hyperframe.frame import GoAwayFrame

from sandbox_gateway.http.answers import answer
from sandbox_gateway.http.framing import (
    Fields,
    Reply,
    as_lines,
    is_git,
    malformed,
    sort_fields,
    well_formed,
)
from sandbox_gateway.http.messages import Headers, Refusal, Target, origin, over
from sandbox_gateway.http.screen import METHOD, URL
from sandbox_gateway.link.events import Event
from sandbox_gateway.proxy.h2_connection import Multiplexer, Stream, pairs
from sandbox_gateway.proxy.h2_workarounds import leave_length_unchecked
from sandbox_gateway.proxy.pipeline import Exchange, Pipeline
from sandbox_gateway.proxy.sides import LINGER

_METHOD, _URL = re.compile(METHOD).fullmatch, re.compile(URL).fullmatch
_LULL = 0.5


class ClientStream(Stream[Exchange]):
    connection: ClientH2
    _left: int | None = None  # Of the length that the request declared.
    _git = _flowing = False
    _early: Headers | None = None  # The head of a reply that waits for the upload to end.
    _deferred: tuple[str, bytes, Fields] | None = None

    def begin(self, headers: Headers) -> None:
        try:
            method, url, fields, length = self._read(headers)
        except Refusal as refusal:
            self._reject(refusal)
            return
        self._left = length
        if length is None and method in ("GET", "HEAD"):
            self._deferred = method, url, fields  # Some clients end it with an empty frame.
        else:
            self._start(method, url, fields, length)

    def _read(self, headers: Headers) -> tuple[str, bytes, Fields, int | None]:
        pipeline, target = self.connection.pipeline, self.connection.target
        if len(self.connection.streams) > pipeline.limits.streams:
            raise over(pipeline.limits, "streams", "the number of streams", 429)
        pseudo = {name: value for name, value in headers if name.startswith(b":")}
        plain = headers[len(pseudo) :]
        if sum(len(name) + len(value) + 4 for name, value in plain) > pipeline.limits.header_size:
            raise over(pipeline.limits, "header-size", "the head", 431)
        method, url = pseudo.get(b":method", b""), pseudo.get(b":path", b"")
        if not _METHOD(method) or not _URL(url) or url[:1] != b"/" or b":protocol" in pseudo:
            raise malformed("bad :method, :path or :protocol")
        if pseudo.get(b":scheme", b"").lower() != target.scheme.encode():
            raise Refusal(f":scheme is not {target.scheme}, as the connection is")
        if (authority := pseudo.get(b":authority")) is not None:
            if any(name == b"host" and value != authority for name, value in plain):
                raise Refusal("Host and :authority disagree")
            plain = [(b"host", authority), *(field for field in plain if field[0] != b"host")]
        if not well_formed(plain):
            raise malformed("a field has a character that HTTP/1 cannot carry")
        fields = sort_fields(as_lines(plain))
        if fields.length is None or fields.websocket or (self.received_end and fields.length):
            raise malformed("the fields contradict the stream's framing")
        known = fields.declared or self.received_end
        return method.decode(), url, fields, fields.length if known else None

    def _start(self, method: str, url: bytes, fields: Fields, length: int | None) -> None:
        connection, pipeline = self.connection, self.connection.pipeline
        self._git = length is None and is_git(fields)
        self.exchange = exchange = pipeline.pool.exchange(pipeline, self, True)
        exchange.begin(connection.target, method, url, fields, length, b"", length == 0)

    def receive(self, data: bytes, end: bool, trailers: Headers | None) -> None:
        if self._deferred is not None and (data or end):
            deferred, self._deferred = self._deferred, None
            self._start(*deferred, None if data else 0)
        self._flowing = True
        if end:
            self.release()
        exchange = self.exchange
        if exchange is None:  # After an early reply. Some clients take a reset for a failure.
            return
        if self._left is not None:
            self._left -= len(data)
            if self._left < 0 or (end and self._left):
                exchange.refuse(malformed("the body's size is not its content-length"))
                return
        if trailers and not well_formed(trailers):
            exchange.refuse(malformed("a trailer has a character that HTTP/1 cannot carry"))
        elif not exchange.ended and (data or end):
            exchange.request_data(data, end, trailers)

    def _reject(self, refusal: Refusal) -> None:
        pipeline = self.connection.pipeline
        event = pipeline.verdicts.deny(refusal, "request", self.connection.place())
        self.send_reply(*answer(refusal, event, []), True, None)
        pipeline.verdicts.respond(event)

    def lose(self, why: str, unseen: bool) -> None:
        if self.exchange is not None:
            exchange, self.exchange = self.exchange, None
            exchange.abandon(f"the client {why}")

    def tell_blocked(self, exchange: Exchange) -> None:
        exchange.client_blocked(self.blocked)

    def send_interim(self, reply: Reply) -> None:
        self.send_headers(_head(reply), False)

    def send_reply(self, reply: Reply, data: bytes, end: bool, trailers: Headers | None) -> None:
        uploading = not self.received_end and (self._left or self._git)
        if uploading and reply.status < 300 and (end or reply.length is not None):
            # libcurl waits for ever if a success ends while it is still sending. So an early one
            # is kept until the upload ends or pauses; git's always ends.
            self._early, self.gated = _head(reply), True
            if not self._git:
                self._flowing = True
                self._await_lull()
        else:
            self.send_headers(_head(reply), end and not data and not trailers)
        self.send_data(data, end, trailers)

    def _await_lull(self) -> None:
        if self._flowing and self.gated:
            self._flowing = False
            self.connection.pipeline.loop.call_later(_LULL, self._await_lull)
        else:
            self.release()

    def release(self) -> None:
        if self._early is not None:
            head, self._early, self.gated = self._early, None, False
            self.send_headers(head, False)
            self.pump()

    def send_data(self, data: bytes, end: bool, trailers: Headers | None) -> None:
        if end:
            self.exchange = None
            self.pause(False)
        super().send_data(data, end, trailers)

    def abort(self) -> None:
        self.reset(ErrorCodes.INTERNAL_ERROR)


def _head(reply: Reply) -> Headers:
    return [(b":status", b"%d" % reply.status), *((n.lower(), v) for n, v in reply.headers)]


class ClientH2(Multiplexer[ClientStream]):
    def __init__(self, pipeline: Pipeline, target: Target) -> None:
        limits = pipeline.limits
        super().__init__(
            pipeline.loop, pipeline.memory, False, limits.header_size + limits.url_length
        )
        self.pipeline, self.target = pipeline, target

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.start(cast(asyncio.Transport, transport), self.pipeline.limits.streams)
        self.pipeline.table.opened(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.lose_all("hung up")
        self.pipeline.table.closed(self)

    def handle(self, event: events.Event, stream: ClientStream | None) -> None:
        if isinstance(event, events.RequestReceived):
            stream = self.streams[event.stream_id] = ClientStream(self, event.stream_id)
            if self.ending:
                stream.reset(ErrorCodes.REFUSED_STREAM)
                return
            stream.received_end = event.stream_ended is not None
            leave_length_unchecked(self.machine, stream.id)  # The stream checks it.
            stream.begin(pairs(event.headers))
            if self.target.fault is not None or self.pipeline.table.draining:
                self.drain()

    def broken(self, why: str) -> None:
        refusal = malformed(f"HTTP/2: {why}")
        event = self.pipeline.verdicts.deny(refusal, "request", self.place(), status=False)
        self.flush()
        self.lose_all("broke the protocol")
        self.transport.close()
        self.pipeline.verdicts.respond(event)

    def place(self) -> Event:
        return {"url": origin(self.target.scheme, self.target.host, self.target.port)}

    def tick(self, seconds: float) -> None:
        if any(stream.exchange is not None for stream in self.streams.values()):
            self.quiet = 0.0
            return
        limits = self.pipeline.limits
        if self.busy():
            limit = limits.reply
        else:
            limit = LINGER if self.ending or self.closed or self.target.fault else limits.idle
        if self.quiet < limit:
            self.quiet += seconds
        elif self.ending or self.closed:
            self.drop()
        else:
            self.quiet = 0.0
            self.drain()

    def drop(self) -> None:
        for stream in list(self.streams.values()):
            stream.release()
        super().drop()

    def busy(self) -> bool:
        blocked = any(stream.blocked or stream.gated for stream in self.streams.values())
        return blocked or self._flushing or self.transport.get_write_buffer_size() > 0

    def drain(self) -> None:
        if self.ending or self.closed:
            return
        self.ending = True
        self.flush()
        # Written by hand, since the library sends nothing more after a GOAWAY of its own.
        if not self.transport.is_closing():
            last = self.machine.highest_inbound_stream_id
            self.transport.write(GoAwayFrame(last_stream_id=last).serialize())
        self.flush_soon()
