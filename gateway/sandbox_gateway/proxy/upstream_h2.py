"""An HTTP/2 connection to an upstream, shared by one sandbox's requests to that origin."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from h2 import events
from h2.errors import ErrorCodes

from sandbox_gateway.http.framing import HAS_BODY, MOST_FIELDS, NOT_REPLIED, Reply, well_formed
from sandbox_gateway.http.messages import Failure, Headers
from sandbox_gateway.proxy.forwarding import Forwarded
from sandbox_gateway.proxy.h2_connection import Multiplexer, Stream, pairs
from sandbox_gateway.proxy.memory import Memory
from sandbox_gateway.proxy.sides import IDLE, Key

_STREAMS = 100  # What a server allows at the least, as a rule, before it has said (RFC 9113 6.5.2).
_LARGEST_HEAD = 96 << 10  # Of a reply. The library decodes it in one piece, and slowly.
_LAST_ID = 1 << 30


class UpstreamStream(Stream[Forwarded]):
    connection: UpstreamH2
    address = ""
    _heard = _reused = False

    def send_request(
        self, exchange: Forwarded, data: bytes, end: bool, trailers: Headers | None
    ) -> None:
        connection, request = self.connection, exchange.request
        if connection.closed or connection.ending:
            failure = Failure("the upstream closed the connection without a reply")
            exchange.upstream_failed(failure, unseen=True)
            return
        self.exchange, self._reused = exchange, connection.answered
        self.id = connection.machine.get_next_available_stream_id()
        connection.streams[self.id] = self
        mark = "?" if request.query or exchange.bare_query else ""
        headers = [
            (b":method", request.method.encode()),
            (b":scheme", request.scheme.encode()),
            (b":authority", exchange.authority),
            (b":path", (request.path + mark + request.query).encode()),
            *request.headers,
        ]
        if request.length or (request.length == 0 and request.method in HAS_BODY):
            headers.append((b"content-length", b"%d" % request.length))
        if exchange.expects:
            headers.append((b"expect", b"100-continue"))
        self.send_headers(headers, end and not data and not trailers)
        self.send_data(data, end, trailers)

    def receive_head(self, headers: Headers) -> None:
        exchange, self._heard = self.exchange, True
        if exchange is None:
            return
        status, fields = headers[0][1], [f for f in headers[1:] if f[0] not in NOT_REPLIED]
        valid = len(status) == 3 and status.isdigit() and status >= b"100" and status != b"101"
        if not valid or len(fields) > MOST_FIELDS or not well_formed(fields):
            self.abort()
            exchange.upstream_failed(Failure("the upstream's reply is malformed"))
        elif status < b"200":
            exchange.interim(Reply(int(status), fields, 0))
        else:
            end = self.received_end
            if end:
                self.abort()
            exchange.reply_head(Reply(int(status), fields, 0 if end else None), b"", end, None)

    def receive(self, data: bytes, end: bool, trailers: Headers | None) -> None:
        exchange = self.exchange
        if exchange is not None:
            if end:
                self.abort()
            exchange.reply_data(data, end, trailers)

    def lose(self, why: str, unseen: bool) -> None:
        if self.exchange is not None:
            exchange, self.exchange = self.exchange, None
            stale = self._reused and not self._heard and self.connection.closed
            exchange.upstream_failed(Failure(f"the upstream {why}"), stale, unseen)

    def tell_blocked(self, exchange: Forwarded) -> None:
        exchange.upstream_blocked(self.blocked)

    def abort(self) -> None:
        if not self.id or (self.received_end and self.sent_end):
            self.exchange = None
            self.close()
        else:
            self.reset(ErrorCodes.CANCEL)


class UpstreamH2(Multiplexer[UpstreamStream]):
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
        transport.set_protocol(self)
        self.start(transport, _STREAMS)

    def has_room(self) -> bool:
        machine = self.machine
        if self.ending or self.closed or machine.highest_outbound_stream_id > _LAST_ID:
            return False
        return len(self.streams) < min(_STREAMS, machine.remote_settings.max_concurrent_streams)

    def new_stream(self) -> UpstreamStream:
        """It gets its id when its request is sent, which must be in this turn of the loop."""
        stream = UpstreamStream(self, 0)
        stream.address = self.address
        return stream

    def handle(self, event: events.Event, stream: UpstreamStream | None) -> None:
        if isinstance(event, events.ResponseReceived) and stream is not None:
            self.answered = True
            stream.received_end = event.stream_ended is not None
            stream.receive_head(pairs(event.headers))
        elif isinstance(event, events.InformationalResponseReceived) and stream is not None:
            stream.receive_head(pairs(event.headers))
        elif isinstance(event, events.ConnectionTerminated):
            self.ending = True
            for late in [s for s in self.streams.values() if s.id > (event.last_stream_id or 0)]:
                late.close()
                late.lose("is going away", True)

    def broken(self, why: str) -> None:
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
