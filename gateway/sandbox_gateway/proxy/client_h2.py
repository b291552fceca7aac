"""An HTTP/2 connection from a client. Each stream is a request, decided on its own."""

from __future__ import annotations

import asyncio
import re
from contextlib import suppress
from typing import Any, Final, cast

from ngh2 import ErrorCode, NGH2Error, RequestReceived

from sandbox_gateway.http.answers import answer
from sandbox_gateway.http.framing import Fields, Reply, is_git, malformed
from sandbox_gateway.http.messages import Headers, Refusal, Target, origin, over
from sandbox_gateway.http.pairs import sort_pairs
from sandbox_gateway.http.screen import METHOD, URL
from sandbox_gateway.link.events import Event
from sandbox_gateway.proxy.h2_connection import Multiplexer, Stream
from sandbox_gateway.proxy.pipeline import Exchange, Pipeline
from sandbox_gateway.proxy.sides import LINGER

_METHOD: Final = re.compile(METHOD).fullmatch
_URL: Final = re.compile(rb"(?=/)" + URL).fullmatch
_STATUS: Final = [(b":status", b"%d" % status) for status in range(1000)]
_LULL: Final = 0.5
_KEPT: Final = 64 << 10  # Of a reply that waits. Past this, the upstream waits too.


class Early:
    """A reply that is kept from a client that is still sending."""

    def __init__(self, reply: Reply) -> None:
        self.reply, self.data, self.end = reply, b"", False
        self.trailers: Headers | None = None


class ClientStream(Stream):
    def __init__(self, owner: ClientH2, stream_id: int) -> None:
        super().__init__(owner, stream_id)
        self.owner = owner
        self.exchange: Exchange | None = None
        self.early: Early | None = None
        self._left: int | None = None  # Of the length that the request declared.
        self._git = self._flowing = self._answered = False
        self._deferred: tuple[str, bytes, Fields] | None = None

    def begin(self, headers: tuple[tuple[bytes, bytes], ...]) -> None:
        try:
            method, url, fields = self._read(headers)
        except Refusal as refusal:
            self._reject(refusal)
            return
        self._left = length = fields.length if fields.declared or self.received_end else None
        if length is None and method in ("GET", "HEAD"):
            self._deferred = method, url, fields  # Some clients end it with an empty frame.
        else:
            self._start(method, url, fields, length)

    def _read(self, headers: tuple[tuple[bytes, bytes], ...]) -> tuple[str, bytes, Fields]:
        """The engine has seen that HTTP/1 can carry each field, and that none frames a body."""
        limits, owner = self.owner.pipeline.limits, self.owner
        method = url = scheme = authority = b""
        size, plain = 0, []
        for name, value in headers:
            if name[0] != 58:
                size += len(name) + len(value) + 4
                if len(name) != 4 or name != b"host" or not authority:
                    plain.append((name, value))
                elif value != authority:
                    raise Refusal("Host and :authority disagree")
            elif name == b":path":
                url = value
            elif name == b":method":
                method = value
            elif name == b":scheme":
                scheme = value
            elif name == b":authority":
                authority = value
            else:
                raise malformed("an unknown pseudo-header")
        if size > owner.header_size:
            raise over(limits, "header-size", "the head", 431)
        if not (method == b"GET" or _METHOD(method)) or not _URL(url):
            raise malformed("bad :method or :path")
        if scheme != owner.scheme and scheme.lower() != owner.scheme:
            raise Refusal(f":scheme is not {owner.target.scheme}, as the connection is")
        fields = sort_pairs(plain)
        if authority:
            fields.host = authority
        if fields.length is None or fields.websocket or (self.received_end and fields.length):
            raise malformed("the fields contradict the stream's framing")
        return method.decode(), url, fields

    def _start(self, method: str, url: bytes, fields: Fields, length: int | None) -> None:
        pipeline = self.owner.pipeline
        self._git = length is None and is_git(fields)
        self.exchange = exchange = pipeline.pool.exchange(pipeline, self, True)
        exchange.begin(self.owner.target, method, url, fields, length, b"", length == 0)

    def receive(self, data: bytes, end: bool, trailers: Headers | None) -> None:
        if self._deferred is not None and (data or end):
            (method, url, fields), self._deferred = self._deferred, None
            self._start(method, url, fields, None if data else 0)
        self._flowing = True
        if end:
            self.release()
        exchange = self.exchange
        if exchange is None:  # After an early reply. Some clients take a reset for a failure.
            return
        if self._left is not None:  # As the engine does. A slip here would smuggle a request.
            self._left -= len(data)
            if self._left < 0 or (end and self._left):
                exchange.refuse(malformed("the body's size is not its content-length"))
                return
        if not exchange.ended and (data or end):
            exchange.request_data(data, end, trailers)

    def _reject(self, refusal: Refusal) -> None:
        verdicts = self.owner.pipeline.verdicts
        event = verdicts.deny(refusal, "request", self.owner.place())
        reply, body = answer(refusal, event, [])
        self.send_reply(reply, body, True, None)
        verdicts.respond(event)

    def lose(self, why: str, unseen: bool) -> None:
        self.early = None
        if self.exchange is not None:
            exchange, self.exchange = self.exchange, None
            exchange.abandon(f"the client {why}")

    def fail(self, code: int) -> None:
        refusal = malformed("HTTP/2: the body is not as its head said, or a trailer is not valid")
        if self.early is not None or self._answered:  # Told no, a client may stop short.
            self.lose("ended its request early", False)
        elif self.exchange is not None:
            self.exchange.refuse(refusal)
        elif self._deferred is not None:
            self._reject(refusal)

    def tell_blocked(self) -> None:
        if self.exchange is not None:
            self.exchange.client_blocked(self.blocked)

    # As an exchange's client.

    def send_interim(self, reply: Reply) -> None:
        with suppress(NGH2Error):  # The stream's end is among the events still to be handled.
            head = [_STATUS[reply.status], *reply.headers]
            self.owner.engine.send_informational_response(self.id, head)
        self.owner.flush_soon()

    def send_reply(self, reply: Reply, data: bytes, end: bool, trailers: Headers | None) -> None:
        self._answered = True
        if self.received_end or not self._keeps(reply, end):
            self._send_head(reply, end and not data and not trailers)
        else:
            self.early = Early(reply)
            if not self._git:
                self._flowing = True
                self._await_lull()
        self.send_data(data, end, trailers)

    def _keeps(self, reply: Reply, end: bool) -> bool:
        """libcurl waits for ever if a success ends while it is still sending. So an early one is
        kept until the upload ends or pauses; git's always ends. At the head of an error libcurl
        stops short, for which the engine resets the stream, so that is kept until it is whole.
        """
        if reply.status >= 300:
            return bool(self._left) and not end
        return bool(self._left or self._git) and (end or reply.length is not None)

    def _send_head(self, reply: Reply, end: bool) -> None:
        self.sent_end = end
        head = [_STATUS[reply.status], *reply.headers]  # The engine puts names in lower case.
        try:
            self.owner.engine.send_response(self.id, head, end_stream=end)
        except NGH2Error:  # As in `send_interim`.
            return
        self.owner.flush_soon()

    def _await_lull(self) -> None:
        early = self.early
        if self._flowing and early is not None:
            self._flowing = False
            self.owner.loop.call_later(_LULL, self._await_lull)
        else:
            self.release()

    def release(self) -> None:
        if self.early is not None:
            early, self.early = self.early, None
            self._send_head(early.reply, False)
            super().send_data(early.data, early.end, early.trailers)

    def send_data(self, data: bytes, end: bool, trailers: Headers | None) -> None:
        if end:
            self.exchange = None
            self.pause(False)
        early = self.early
        if early is None:
            super().send_data(data, end, trailers)
            return
        early.data, early.end, early.trailers = early.data + data, end, trailers
        full = len(early.data) > _KEPT
        if early.reply.status >= 300 and (end or full):
            self.release()
        elif full:
            self.blocked = True
            self.tell_blocked()

    def abort(self) -> None:
        self.exchange = self.early = None
        self.owner.flush()  # A reset would overtake what has been queued.
        self.reset(ErrorCode.INTERNAL_ERROR)


class ClientH2(Multiplexer):
    def __init__(self, pipeline: Pipeline, target: Target) -> None:
        limits = pipeline.limits
        super().__init__(
            pipeline.loop, pipeline.memory, False, limits.header_size + limits.url_length
        )
        self.pipeline, self.target, self.scheme = pipeline, target, target.scheme.encode()
        self.header_size, self._most = limits.header_size, limits.streams

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.start(cast(asyncio.Transport, transport), self._most)
        self.pipeline.table.opened(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.lose_all("hung up")
        self.pipeline.table.closed(self)

    def handle(self, event: Any) -> bool:
        if type(event) is not RequestReceived:
            return False
        stream = ClientStream(self, event.stream_id)
        self.streams[stream.id] = stream
        if self.ending:
            stream.reset(ErrorCode.REFUSED_STREAM)
        elif len(self.streams) > self._most and self._open_streams() > self._most:
            stream.reset(ErrorCode.REFUSED_STREAM)
            self._deny(over(self.pipeline.limits, "streams", "the number of streams", 429))
        else:
            stream.received_end = event.end_stream
            stream.begin(event.headers)
            if self.target.fault is not None or self.pipeline.table.draining:
                self.drain()
        return True

    def _all(self) -> list[ClientStream]:
        return [cast(ClientStream, stream) for stream in self.streams.values()]

    def _open_streams(self) -> int:
        return sum([not stream.closed for stream in self.streams.values()])

    def _deny(self, refusal: Refusal) -> None:
        verdicts = self.pipeline.verdicts
        verdicts.respond(verdicts.deny(refusal, "request", self.place(), status=False))

    def unread_head(self) -> None:
        if not self.ending:  # Or our GOAWAY has overtaken it.
            self._deny(malformed("HTTP/2: a field is missing, repeated or not valid"))

    def broken(self, why: str, violation: bool) -> None:
        refusal = malformed(f"HTTP/2: {why}") if violation else Refusal(why, violation=False)
        event = self.pipeline.verdicts.deny(refusal, "request", self.place(), status=False)
        self.lose_all("broke the protocol")
        self.transport.close()
        self.pipeline.verdicts.respond(event)

    def place(self) -> Event:
        return {"url": origin(self.target.scheme, self.target.host, self.target.port)}

    def tick(self, seconds: float) -> None:
        if any(stream.exchange is not None for stream in self._all()):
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
        for stream in self._all():
            stream.release()
        super().drop()

    def busy(self) -> bool:
        kept = any(stream.early is not None for stream in self._all())
        queued = not self.closed and self.engine.queued_body_size() > 0
        return kept or queued or self.flushing or self.transport.get_write_buffer_size() > 0

    def drain(self) -> None:
        if self.ending or self.closed:
            return
        self.ending = True
        with suppress(NGH2Error):  # It has ended by itself.
            self.engine.send_goaway()
        self.flush_soon()
