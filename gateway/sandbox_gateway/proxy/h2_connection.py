"""What both HTTP/2 sides share: turns, and flow control each way, around the ngh2 engine.

The engine checks frames, fields and lengths, and resets a stream that breaks a rule. It frames
nothing until it is asked for its output, so some of its events follow a write and not a read.
"""

from __future__ import annotations

import asyncio
import struct
from contextlib import suppress
from time import monotonic
from typing import Any, Final

from ngh2 import (
    Configuration,
    Connection,
    ConnectionClosed,
    DataReceived,
    ErrorCode,
    GoAwayReceived,
    NGH2Error,
    Role,
    Setting,
    StreamClosed,
    StreamReset,
    TrailersReceived,
    pack_settings_payload,
)

from sandbox_gateway.http.messages import Headers
from sandbox_gateway.proxy.h2_batches import Batches, Breach
from sandbox_gateway.proxy.memory import Memory
from sandbox_gateway.proxy.sides import TURN
from sandbox_gateway.proxy.tls import FULL_READ, read_on

# A stream's window is what a stalled one can leave in memory. It starts small and doubles while
# the stream flows, out of one allowance for the whole sandbox.
_WINDOW: Final = 128 << 10
_LARGEST_WINDOW: Final = 8 << 20
_ALLOWANCE: Final = 64 << 20
_CONNECTION_WINDOW: Final = 1 << 30  # Never the limit, so a stalled stream cannot stall the others.
_BATCH: Final = 64 << 10  # This much is written without waiting for the loop's next turn.
_WRITE: Final = 512 << 10
_SPARE_HEAD: Final = 64 << 10
_CONTINUATIONS: Final = 64  # Beyond those that the largest head needs.
_UNANSWERED: Final = 2048  # Frames. Only a peer that asks and reads no answer gets this far.
_RESETS: Final = (1000, 33)  # At once, and then each second.


class Stream:
    """It is among its connection's streams until the engine has closed it."""

    def __init__(self, connection: Multiplexer, stream_id: int) -> None:
        self.connection, self.id = connection, stream_id
        self.received_end = self.sent_end = self.closed = self.blocked = self.noted = False
        self.pieces: list[bytes] = []  # Of the body, from this turn. They then cost one write.
        self._paused = False
        self._window, self._owed, self._passed = _WINDOW, 0, 0

    def send_data(self, data: bytes, end: bool, trailers: Headers | None) -> None:
        connection = self.connection
        if self.closed or self.sent_end or not (data or end):
            return
        self.sent_end = end
        try:
            if end and trailers:
                connection.engine.send_data(self.id, data)
                connection.engine.send_trailers(self.id, trailers)
            else:
                connection.engine.send_data(self.id, data, end_stream=end)
        except NGH2Error:  # The stream's end is among the events still to be handled.
            return
        if not end:
            connection.sending[self.id] = self
        connection.queued(len(data))

    def deliver(self, trailers: Headers | None) -> None:
        """Pass on what has arrived, and reopen the window unless the other side is full."""
        pieces, data = self.pieces, b""
        if pieces:
            data = pieces[0] if len(pieces) == 1 else b"".join(pieces)
            pieces.clear()
        self.noted = False
        self._owed += len(data)
        if not self.closed:
            self.receive(data, self.received_end, trailers)
        if self._owed and (self.closed or not self._paused):
            self._reopen()

    def _reopen(self) -> None:
        connection, owed = self.connection, self._owed
        self._owed = 0
        self._passed += owed
        try:
            connection.engine.acknowledge_received_data(owed, self.id)
            if self._passed >= self._window // 2 and connection.distant and self._may_grow():
                connection.engine.set_local_window_size(2 * self._window, stream_id=self.id)
                connection.memory.lent += self._window
                self._window, self._passed = 2 * self._window, 0
        except NGH2Error:  # As in `send_data`.
            return
        connection.flush_soon()

    def _may_grow(self) -> bool:
        room = self._window < _LARGEST_WINDOW and self.connection.memory.lent < _ALLOWANCE
        return room and not (self.closed or self.received_end)

    def pause(self, paused: bool) -> None:
        self._paused = paused
        if self._owed and not paused:
            self._reopen()

    def reset(self, code: int) -> None:
        if not self.closed:
            with suppress(NGH2Error):  # The whole connection has ended.
                self.connection.engine.reset_stream(self.id, code)
            self.connection.flush_soon()
            self.close()

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self.connection.memory.lent -= self._window - _WINDOW
            if self._owed:  # It still counts against the connection's window.
                self._reopen()

    def tell_blocked(self) -> None:
        raise NotImplementedError

    def receive(self, data: bytes, end: bool, trailers: Headers | None) -> None:
        raise NotImplementedError

    def lose(self, why: str, unseen: bool) -> None:
        """The stream ended before its time. `unseen`: the peer says that it did not act on it."""
        raise NotImplementedError

    def fail(self, code: int) -> None:
        """The engine has reset the stream."""
        raise NotImplementedError


class Multiplexer(asyncio.Protocol):
    """`distant`: the peer is an upstream. No other needs a large window."""

    transport: asyncio.Transport

    def __init__(
        self, loop: asyncio.AbstractEventLoop, memory: Memory, distant: bool, header_size: int
    ) -> None:
        self.loop, self.memory, self.distant = loop, memory, distant
        self.streams: dict[int, Stream] = {}
        self.sending: dict[int, Stream] = {}  # Those that may have to tell their source to wait.
        self.blocked = self.closed = self.ending = self.flushing = self._deaf = False
        self.behind = False  # Whole frames wait for the next turn of the loop.
        self.quiet, self.turn = 0.0, TURN
        # Past its own limits the engine drops the connection. They are set wide of those that
        # are announced, so that one request too many or too large gets an answer of its own.
        self._header_size, largest = header_size, header_size + _SPARE_HEAD
        limits = Configuration(
            auto_window_update=False,
            max_inbound_header_list_size=largest,
            max_inbound_header_count=largest,  # The size counts 32 bytes for each.
            max_continuations=largest // 16384 + _CONTINUATIONS,
            max_send_header_block_length=1 << 30,  # What is sent has passed a limit on its way in.
            stream_reset_rate_limit=_RESETS,
        )
        # The engine keeps a 16 KiB buffer that an idle connection hardly touches. Were it given
        # the pages that the handshake has just used and freed, all of it would stay resident.
        used_pages = [bytearray(16 << 10) for _ in range(4)]
        self.engine = Connection(Role.CLIENT if distant else Role.SERVER, limits)
        used_pages.clear()
        self._batches = Batches(not distant, largest)
        self._arrived: list[Stream] = []
        self._unread = b""
        self._unflushed = 0
        self._farewell = 0  # The code in the peer's GOAWAY.

    def start(self, transport: asyncio.Transport, streams: int) -> None:
        self.transport = transport
        wide = {Setting.MAX_CONCURRENT_STREAMS: 2 * streams + 256}
        settings = {
            Setting.INITIAL_WINDOW_SIZE: _WINDOW,
            Setting.MAX_HEADER_LIST_SIZE: self._header_size,
            Setting.ENABLE_PUSH: 0,
        }
        self.engine.initiate_connection(wide | settings)
        self.engine.set_local_window_size(_CONNECTION_WINDOW)
        # The engine announces the limit that it enforces, so the one setting is written over.
        announced = pack_settings_payload({Setting.MAX_CONCURRENT_STREAMS: streams})
        opening = self.engine.data_to_send().replace(pack_settings_payload(wide), announced, 1)
        transport.write(opening)

    # Reading.

    def data_received(self, data: bytes) -> None:
        if self.closed:
            return
        if len(data) >= FULL_READ:
            read_on(self.transport)
        self._unread = self._unread + data if self._unread else data
        if not self.behind:
            self._take_turn()

    def _take_turn(self) -> None:
        was_behind, self.behind = self.behind, False
        data, at, until = self._unread, 0, monotonic() + self.turn
        view = memoryview(data)
        while at < len(data) and not self.closed:
            if at and monotonic() >= until:
                self.behind = True
                self.loop.call_soon(self._take_turn)
                break
            try:
                end = self._batches.end(data, at)
                if end == at:
                    break
                self.engine.receive_data(view[at:end])
            except Breach as breach:
                with suppress(NGH2Error):  # It has found a fault of its own.
                    self.engine.terminate_connection(breach.code)
                self.flush()
                self.broken(breach.why, True)
                return
            except (NGH2Error, ValueError) as error:
                self.broken(type(error).__name__, True)
                return
            at = end
            self._dispatch()
        self._unread = data[at:]
        self._deliver()
        self.flush_soon()
        if self._batches.late:
            self._reset_closed(self._batches.late)
        if self.blocked and self._batches.frames > _UNANSWERED:
            self._deaf = True
        if self.behind or was_behind or self._deaf:
            self._flow()

    def _reset_closed(self, stream_id: int) -> None:
        """Written by hand, since the engine sends nothing on a stream that it has forgotten."""
        self._batches.late = 0
        self.flush()
        if not (self.blocked or self.transport.is_closing()):  # So no frame is half written.
            self.transport.write(
                struct.pack("!HBBBII", 0, 4, 3, 0, stream_id, ErrorCode.STREAM_CLOSED)
            )

    def _flow(self) -> None:
        if self.transport.is_closing():
            return
        if self.behind or self._deaf:
            self.transport.pause_reading()
        else:
            self.transport.resume_reading()

    def _dispatch(self) -> None:
        happened: list[Any] = self.engine.events()
        for event in happened:
            if self.closed:
                return
            kind = type(event)
            if kind is DataReceived:
                self._take_data(self.streams[event.stream_id], event.data, event.end_stream)
            elif kind is StreamClosed:
                self._forget(event.stream_id, event.error_code)
            elif not self.handle(event):
                self._handle_rare(event)

    def _take_data(self, stream: Stream, data: bytes, end: bool) -> None:
        if data:
            stream.pieces.append(data)
        self.note(stream, end)

    def note(self, stream: Stream, end: bool) -> None:
        """Something has come for `stream`, to be delivered by the end of this turn."""
        if end:
            stream.received_end = True
            stream.deliver(None)
        elif not stream.noted:
            stream.noted = True
            self._arrived.append(stream)

    def _deliver(self) -> None:
        if self._arrived:
            arrived, self._arrived = self._arrived, []
            for stream in arrived:
                if stream.noted:
                    stream.deliver(None)

    def _forget(self, stream_id: int, code: int) -> None:
        stream = self.streams.pop(stream_id, None)
        self.quiet = 0.0
        if stream is None:
            self.unread_head()
            return
        if stream.noted:
            stream.deliver(None)
        if not stream.closed:
            stream.close()
            if code:
                stream.fail(code)

    def _handle_rare(self, event: Any) -> None:
        if isinstance(event, TrailersReceived):
            stream = self.streams[event.stream_id]
            stream.received_end = True
            stream.deliver(list(event.headers))
        elif isinstance(event, StreamReset) and event.stream_id in self.streams:
            stream, code = self.streams[event.stream_id], event.error_code
            if stream.noted:
                stream.deliver(None)
            stream.close()
            stream.lose(f"reset the stream ({code_name(code)})", code == ErrorCode.REFUSED_STREAM)
        elif isinstance(event, GoAwayReceived):
            self._farewell, self.ending = event.error_code, self.ending or self.distant
        elif isinstance(event, ConnectionClosed):
            if event.error_code == ErrorCode.NO_ERROR or event.error_code == self._farewell:
                self.lose_all("closed the connection")
                self.transport.close()
            elif event.error_code == ErrorCode.INTERNAL_ERROR:  # Its word for too many resets.
                self.broken("too many streams were reset in a short time", False)
            else:
                self.broken(code_name(event.error_code), True)

    def handle(self, event: Any) -> bool:
        """Returns whether the event was one that only this side gets."""
        raise NotImplementedError

    def unread_head(self) -> None:
        """The engine has closed a stream whose head it never passed on."""

    def broken(self, why: str, violation: bool) -> None:
        """`why` never quotes the peer, whose fields may hold a key."""
        raise NotImplementedError

    # Writing.

    def queued(self, size: int) -> None:
        self._unflushed += size
        if self._unflushed >= _BATCH:
            self.flush()
        self.flush_soon()

    def flush_soon(self) -> None:
        """All that one turn of the loop has to send leaves in one write."""
        if not self.flushing:
            self.flushing = True
            self.loop.call_soon(self._flush_now)

    def _flush_now(self) -> None:
        self.flushing = False
        self.flush()
        self._dispatch()
        if self.ending and not (self.streams or self.closed or self.blocked):
            self.closed = True
            self.transport.close()

    def flush(self) -> None:
        """Write what the windows allow, until the socket is full. The engine keeps the rest."""
        self._unflushed = 0
        while not (self.blocked or self.closed or self.transport.is_closing()):
            large: bool = self.engine.queued_body_size() > _WRITE
            # With a limit, the engine copies each byte once more.
            data: bytes = self.engine.data_to_send(_WRITE if large else None)
            if data:
                self.transport.write(data)
            if not large or len(data) < _WRITE:
                break
        if self.sending and not self.closed:
            self._tell_sources()

    def _tell_sources(self) -> None:
        """The engine serves the oldest stream first. So that streams take turns, none gets more
        while any waits for what they share: the socket, or the connection's window.
        """
        waiting: int = self.engine.queued_body_size()
        crowded = self.blocked or (waiting > 0 and self.engine.remote_window_size <= 0)
        for stream in list(self.sending.values()):
            blocked = crowded or (waiting > 0 and self.engine.queued_body_size(stream.id) > 0)
            if stream.closed or not blocked:
                self.sending.pop(stream.id, None)
            if blocked != stream.blocked:
                stream.blocked = blocked
                stream.tell_blocked()

    def pause_writing(self) -> None:
        self.blocked, self._batches.frames = True, 0

    def resume_writing(self) -> None:
        self.blocked, self.quiet = False, 0.0
        if self._deaf:
            self._deaf = False
            self._flow()
        self.flush_soon()

    def lose_all(self, why: str) -> None:
        self.closed = True
        streams, self.streams, self.sending = self.streams, {}, {}
        for stream in streams.values():
            stream.close()
            stream.lose(why, False)

    def drop(self) -> None:
        self.flush()
        self.transport.abort()
        self.lose_all("closed the connection")


def code_name(code: int) -> str:
    return next((known.name for known in ErrorCode if known == code), str(code))
