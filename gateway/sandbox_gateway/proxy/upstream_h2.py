"""An HTTP/2 connection to an upstream, shared by one sandbox's requests to that origin."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any, Final, cast

from ngh2 import (
    ErrorCode,
    InformationalResponseReceived,
    NGH2Error,
    ResponseReceived,
    Setting,
    SettingsReceived,
)

from sandbox_gateway.http.framing import HAS_BODY, MOST_FIELDS, NOT_REPLIED, Reply
from sandbox_gateway.http.messages import Failure, Headers
from sandbox_gateway.proxy.forwarding import Forwarded
from sandbox_gateway.proxy.h2_connection import Multiplexer, Stream, code_name
from sandbox_gateway.proxy.memory import Memory
from sandbox_gateway.proxy.sides import IDLE, Key

_STREAMS: Final = 100  # What a server allows, as a rule, before it has said (RFC 9113 6.5.2).
_LARGEST_HEAD: Final = 96 << 10  # Of a reply.
_LAST_ID: Final = 1 << 30


class UpstreamStream(Stream):
    def __init__(self, owner: UpstreamH2) -> None:
        super().__init__(owner, 0)
        self.owner, self.address = owner, owner.address
        self.exchange: Forwarded | None = None
        self._reply: Reply | None = None  # It waits for what comes with it in this turn.
        self._heard = self._reused = self._has_body = False

    def send_request(
        self, exchange: Forwarded, data: bytes, end: bool, trailers: Headers | None
    ) -> None:
        owner, request = self.owner, exchange.request
        target = request.path
        if request.query or exchange.bare_query:
            target = f"{target}?{request.query}"
        headers = [
            (b":method", request.method.encode()),
            (b":scheme", request.scheme.encode()),
            (b":authority", exchange.authority),
            (b":path", target.encode()),
        ]
        headers.extend(request.headers)
        if request.length or (request.length == 0 and request.method in HAS_BODY):
            headers.append((b"content-length", b"%d" % request.length))
        if exchange.expects:
            headers.append((b"expect", b"100-continue"))
        self.sent_end = end and not data and not trailers
        self._has_body = not self.sent_end
        self.id = owner.open_stream(headers, self.sent_end)
        if not self.id:
            failure = Failure("the upstream closed the connection without a reply")
            exchange.upstream_failed(failure, unseen=True)
            return
        self.exchange, self._reused = exchange, owner.answered
        owner.streams[self.id] = self
        self.send_data(data, end, trailers)

    def receive_head(self, headers: tuple[tuple[bytes, bytes], ...]) -> None:
        """The engine has seen that the status is first, of three digits and not 101."""
        exchange, self._heard = self.exchange, True
        if exchange is None:
            return
        fields = [field for field in headers if field[0] not in NOT_REPLIED]
        status = int(fields.pop(0)[1])
        if status < 100 or len(fields) > MOST_FIELDS:
            self.abort()
            exchange.upstream_failed(Failure("the upstream's reply is malformed"))
        elif status < 200:
            exchange.interim(Reply(status, fields, 0))
        else:
            self._reply = Reply(status, fields, None)

    def receive(self, data: bytes, end: bool, trailers: Headers | None) -> None:
        exchange, reply, self._reply = self.exchange, self._reply, None
        if exchange is None:
            return
        if end:
            self.abort()
        if reply is None:
            exchange.reply_data(data, end, trailers)
            return
        if end and not data and not trailers:
            reply.length = 0
        exchange.reply_head(reply, data, end, trailers)

    def lose(self, why: str, unseen: bool) -> None:
        if self.exchange is not None:
            exchange, self.exchange = self.exchange, None
            stale = self._reused and not self._heard and self.owner.closed
            exchange.upstream_failed(Failure(f"the upstream {why}"), stale, unseen)

    def fail(self, code: int) -> None:
        if code == ErrorCode.REFUSED_STREAM:  # It comes after the last that a GOAWAY names.
            self.lose("is going away", True)
        else:
            self.lose(f"broke the HTTP/2 protocol: {code_name(code)}", False)

    def tell_blocked(self) -> None:
        if self.exchange is not None:
            self.exchange.upstream_blocked(self.blocked)

    def abort(self) -> None:
        self.exchange = None
        # With a part of the body still queued, the stream would stay open.
        if self.id and not (self.received_end and self.sent_end and self._all_left()):
            self.reset(ErrorCode.CANCEL)
        else:
            self.close()

    def _all_left(self) -> bool:
        return not (self._has_body and self.owner.engine.queued_body_size(self.id))


class UpstreamH2(Multiplexer):
    def __init__(
        self,
        memory: Memory,
        key: Key,
        transport: asyncio.Transport,
        lost: Callable[[UpstreamH2], None],
    ) -> None:
        super().__init__(asyncio.get_running_loop(), memory, True, _LARGEST_HEAD)
        self.key, self._lost = key, lost
        self.answered, self.address = False, ""
        self._most, self._last_id = _STREAMS, 0
        transport.set_protocol(self)
        self.start(transport, _STREAMS)

    def has_room(self) -> bool:
        if self.ending or self.closed or self._last_id > _LAST_ID:
            return False
        return len(self.streams) < self._most

    def new_stream(self) -> UpstreamStream:
        """It gets its id when its request is sent, which must be in this turn of the loop."""
        return UpstreamStream(self)

    def open_stream(self, headers: Headers, end: bool) -> int:
        """Its id, or 0 if the connection takes no more."""
        if self.closed or self.ending:
            return 0
        try:
            self._last_id = self.engine.send_request(headers, end_stream=end)
        except NGH2Error:  # Its end is among the events still to be handled.
            self.ending = True
            return 0
        self.flush_soon()
        return self._last_id

    def handle(self, event: Any) -> bool:
        kind = type(event)
        if kind is ResponseReceived:
            self.answered = True
            stream = cast(UpstreamStream, self.streams[event.stream_id])
            stream.receive_head(event.headers)
            self.note(stream, event.end_stream)
        elif kind is InformationalResponseReceived:
            cast(UpstreamStream, self.streams[event.stream_id]).receive_head(event.headers)
        elif kind is SettingsReceived:
            most = event.settings.get(Setting.MAX_CONCURRENT_STREAMS, self._most)
            self._most = min(_STREAMS, most)
        else:
            return False
        return True

    def broken(self, why: str, violation: bool) -> None:
        self.lose_all(f"broke the HTTP/2 protocol: {why}")
        self.drop()

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost(self)
        if self.behind:  # A reply may be among what is still to be read.
            self.loop.call_soon(self.connection_lost, exc)
        else:
            self.lose_all("closed the connection")

    def tick(self, seconds: float) -> None:
        self.quiet = 0.0 if self.streams else self.quiet + seconds
        if self.quiet > IDLE:
            self.drop()
