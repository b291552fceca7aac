"""What both HTTP/2 sides share: flow control each way, on the h2 library's state machine."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from typing import Any, Generic, TypeVar, cast

from h2 import events
from h2.config import H2Configuration
from h2.errors import ErrorCodes
from h2.exceptions import DenialOfServiceError, ProtocolError
from h2.settings import SettingCodes, Settings

from sandbox_gateway.http.messages import Headers
from sandbox_gateway.proxy.h2_workarounds import Machine
from sandbox_gateway.proxy.memory import Memory
from sandbox_gateway.proxy.pipeline import Exchange
from sandbox_gateway.proxy.sides import TURN
from sandbox_gateway.proxy.tls import FULL_READ, read_on

# A stream's window is what a stalled one can leave in memory. It starts small and doubles while
# the stream flows, out of one allowance for the whole sandbox.
_WINDOW, _LARGEST_WINDOW, _ALLOWANCE = 128 << 10, 8 << 20, 64 << 20
_CONNECTION_WINDOW = 1 << 28  # Never the limit, so a stalled stream cannot stall the others.
_FRAME = 128 << 10
_BATCH = 64 << 10
_HEAD_FRAMES, _CONTINUATION, _PREFACE = (1, 5, 9), 9, 24  # RFC 9113 sections 4.3 and 3.4.
_SPARE_HEAD = 64 << 10
_UNSENT = 1 << 20  # Only a peer that asks for answers and reads none gets this far.


E = TypeVar("E", bound=Exchange)


class Stream(Generic[E]):
    exchange: E | None = None
    blocked = False
    gated = False  # Nothing may be sent yet.

    def __init__(self, connection: Multiplexer[Any], stream_id: int) -> None:
        self.connection, self.id = connection, stream_id
        self.received_end = self.sent_end = self.closed = False
        self._queue: deque[memoryview] = deque()
        self._ending = self._paused = False
        self._trailers: Headers | None = None
        self._window, self._owed = _WINDOW, 0

    def send_headers(self, headers: Headers, end: bool) -> None:
        if self.closed:
            return
        with suppress(ProtocolError):  # The peer's reset is among the events still to be handled.
            self.connection.machine.send_headers(self.id, headers, end)
        self.connection.flush_soon()
        if end:
            self._sent_all()

    def send_data(self, data: bytes, end: bool, trailers: Headers | None) -> None:
        if data:
            self._queue.append(memoryview(data))
        self._ending, self._trailers = end, trailers
        self.pump()

    def pump(self) -> None:
        """Send as much of the queue as the windows and the socket take."""
        connection, queue = self.connection, self._queue
        machine = connection.machine
        if self.closed or self.sent_end:
            return
        try:
            unflushed = 0
            while queue and not connection.blocked and not self.gated:
                room = min(
                    machine.local_flow_control_window(self.id),
                    machine.max_outbound_frame_size,
                    _FRAME,
                )
                if room <= 0:
                    break
                piece = queue.popleft()
                if len(piece) > room:
                    queue.appendleft(piece[room:])
                last = self._ending and not queue and not self._trailers
                machine.send_data(self.id, bytes(piece[:room]), last)
                unflushed += min(room, len(piece))
                if unflushed >= _BATCH:
                    unflushed = 0
                    connection.flush()
                if last:
                    self._sent_all()
            if self._ending and not (queue or self.sent_end or self.gated):
                if self._trailers:
                    machine.send_headers(self.id, self._trailers, True)
                else:
                    machine.end_stream(self.id)
                self._sent_all()
        except ProtocolError:  # As in `send_headers`.
            queue.clear()
        connection.flush_soon()
        if bool(queue) != self.blocked:
            self.blocked = bool(queue)
            if self.exchange is not None:
                self.tell_blocked(self.exchange)

    def consumed(self, size: int) -> None:
        """Reopen the window by what has been passed on, unless the other side is full."""
        self._owed += size
        if self._paused or self.received_end or self.closed or self._owed < self._window // 2:
            return
        memory, more = self.connection.memory, self._owed
        distant = self.connection.machine.config.client_side  # No other peer needs a large window.
        if distant and self._window < _LARGEST_WINDOW and memory.lent < _ALLOWANCE:
            memory.lent += self._window
            more += self._window
            self._window *= 2
        self._owed = 0
        with suppress(ProtocolError, KeyError):
            self.connection.machine.increment_flow_control_window(more, self.id)
        self.connection.flush_soon()

    def pause(self, paused: bool) -> None:
        self._paused = paused
        self.consumed(0)

    def reset(self, code: ErrorCodes) -> None:
        self.exchange = None
        if not self.closed:
            with suppress(ProtocolError):
                self.connection.machine.reset_stream(self.id, code)
            self.connection.flush_soon()
            self.close()

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._queue.clear()
            self.connection.memory.lent -= self._window - _WINDOW
            self.connection.forget(self)

    def _sent_all(self) -> None:
        self.sent_end = True
        if self.received_end:
            self.close()

    def tell_blocked(self, exchange: E) -> None:
        raise NotImplementedError

    def receive(self, data: bytes, end: bool, trailers: Headers | None) -> None:
        raise NotImplementedError

    def lose(self, why: str, unseen: bool) -> None:
        """The stream ended before its time. `unseen`: the peer says that it did not act on it."""
        raise NotImplementedError


S = TypeVar("S", bound=Stream[Any])


class Multiplexer(asyncio.Protocol, Generic[S]):
    transport: asyncio.Transport

    def __init__(
        self, loop: asyncio.AbstractEventLoop, memory: Memory, client_side: bool, header_size: int
    ) -> None:
        self.loop, self.memory = loop, memory
        self.streams: dict[int, S] = {}
        self.blocked = self.closed = self.ending = self._flushing = self._deaf = False
        self.quiet = 0.0
        config = H2Configuration(
            client_side=client_side,
            validate_outbound_headers=False,
            normalize_outbound_headers=False,
        )
        self.machine = Machine(config)
        self._header_size = header_size
        self.behind = False  # Whole frames wait for the next turn of the loop.
        self._unread = b""
        self._frame_left, self._head_size = 0 if client_side else _PREFACE, 0

    def start(self, transport: asyncio.Transport, streams: int) -> None:
        self.transport = transport
        machine = self.machine
        values = {
            SettingCodes.INITIAL_WINDOW_SIZE: _WINDOW,
            SettingCodes.MAX_FRAME_SIZE: _FRAME,
            SettingCodes.MAX_CONCURRENT_STREAMS: streams,
            SettingCodes.MAX_HEADER_LIST_SIZE: self._header_size,
            SettingCodes.ENABLE_PUSH: 0,
        }
        machine.local_settings = Settings(machine.config.client_side, values)
        machine.initiate_connection()
        # Past its own limits the library drops the connection. They are set wide of those that
        # were announced, so that one request too many or too large gets an answer of its own.
        values[SettingCodes.MAX_CONCURRENT_STREAMS] = 2 * streams + 256
        machine.local_settings = Settings(machine.config.client_side, values)
        machine.decoder.max_header_list_size = self._header_size + _SPARE_HEAD
        machine.max_inbound_frame_size = _FRAME
        self._open_window()
        self.flush_soon()

    def data_received(self, data: bytes) -> None:
        if self.closed:
            return
        if len(data) >= FULL_READ:
            read_on(self.transport)
        self._unread += data
        if not self.behind:
            self._take_turn()

    def _parse(self) -> list[events.Event]:
        """Frame by frame, for one turn: a single read can hold seconds of the library's work."""
        data, at, until = self._unread, 0, time.thread_time() + TURN
        happened: list[events.Event] = []
        while len(data) - at > (0 if self._frame_left else 3):
            if at and time.thread_time() >= until:
                self.behind = True
                break
            if not self._frame_left:
                size, kind = int.from_bytes(data[at : at + 3]), data[at + 3]
                self._frame_left = 9 + size
                self._head_size = size + (self._head_size if kind == _CONTINUATION else 0)
                if kind in _HEAD_FRAMES and self._head_size > self._header_size + _SPARE_HEAD:
                    raise DenialOfServiceError
            piece = data[at : at + self._frame_left]
            at, self._frame_left = at + len(piece), self._frame_left - len(piece)
            happened += self.machine.receive_data(piece)
        self._unread = data[at:]
        return happened

    def _take_turn(self) -> None:
        was_behind, self.behind = self.behind, False
        if self.closed:
            return
        try:
            happened = self._parse()
        except ProtocolError as error:
            self.broken(type(error).__name__)  # Its text may quote a field, and so a key.
            return
        if self.behind:
            self.loop.call_soon(self._take_turn)
        if (self.behind or was_behind) and not (self._deaf or self.transport.is_closing()):
            (self.transport.pause_reading if self.behind else self.transport.resume_reading)()
        wake = False
        for event in _joined(happened):
            if self.closed:
                return
            if isinstance(event, events.WindowUpdated | events.RemoteSettingsChanged):
                wake = True
            else:
                self._handle(event)
        if wake:
            self._pump_all()
        if not self.closed:
            self._open_window()
            self.flush_soon()

    def _handle(self, event: events.Event) -> None:
        stream = self.streams.get(getattr(event, "stream_id", 0))
        if isinstance(event, events.DataReceived) and stream is not None:
            stream.received_end = event.stream_ended is not None
            stream.receive(event.data, stream.received_end, None)
            stream.consumed(event.flow_controlled_length)
        elif isinstance(event, events.TrailersReceived) and stream is not None:
            stream.received_end = True
            stream.receive(b"", True, pairs(event.headers))
        elif isinstance(event, events.StreamReset) and stream is not None:
            stream.close()
            name = getattr(event.error_code, "name", event.error_code)
            stream.lose(f"reset the stream ({name})", event.error_code == ErrorCodes.REFUSED_STREAM)
        else:
            self.handle(event, stream)
        if stream is not None and stream.received_end and stream.sent_end:
            stream.close()

    def handle(self, event: events.Event, stream: S | None) -> None:
        raise NotImplementedError

    def broken(self, why: str) -> None:
        raise NotImplementedError

    def forget(self, stream: S) -> None:
        self.streams.pop(stream.id, None)
        self.quiet = 0.0
        if self.ending:
            self.flush_soon()

    def _open_window(self) -> None:
        window = self.machine.inbound_flow_control_window
        if window < _CONNECTION_WINDOW // 2:
            self.machine.increment_flow_control_window(_CONNECTION_WINDOW - window)

    def _pump_all(self) -> None:
        for stream in [stream for stream in self.streams.values() if stream.blocked]:
            if self.blocked:
                return
            if stream.id in self.streams:  # To the back, so that streams take turns.
                self.streams[stream.id] = self.streams.pop(stream.id)
                stream.pump()

    def flush_soon(self) -> None:
        """All that one turn of the loop has to send leaves in one write."""
        if not self._flushing:
            self._flushing = True
            self.loop.call_soon(self._flush_now)

    def _flush_now(self) -> None:
        self._flushing = False
        self.flush()
        if self.ending and not self.streams and not self.closed:
            self.closed = True
            self.transport.close()

    def flush(self) -> None:
        data = self.machine.data_to_send()
        if data and not self.transport.is_closing():
            self.transport.write(data)
            if self.blocked and self.transport.get_write_buffer_size() > _UNSENT:
                self._deaf = True
                self.transport.pause_reading()

    def pause_writing(self) -> None:
        self.blocked = True

    def resume_writing(self) -> None:
        self.blocked, self.quiet = False, 0.0
        if self._deaf:
            self._deaf = False
            self.transport.resume_reading()
        self.loop.call_soon(self._pump_all)

    def lose_all(self, why: str) -> None:
        self.closed = True
        for stream in list(self.streams.values()):
            stream.close()
            stream.lose(why, False)

    def drop(self) -> None:
        self.flush()
        self.transport.abort()
        self.lose_all("closed the connection")


def _joined(happened: list[events.Event]) -> Iterator[events.Event]:
    """With each run of one stream's data as one event, which then costs one write."""
    for stream_id, group in groupby(happened, _data_stream):
        if not stream_id:
            yield from group
            continue
        run = cast(list[events.DataReceived], list(group))
        run[-1].data = b"".join([event.data for event in run])
        run[-1].flow_controlled_length = sum(event.flow_controlled_length for event in run)
        yield run[-1]


def _data_stream(event: events.Event) -> int:
    return event.stream_id if isinstance(event, events.DataReceived) else 0


def pairs(headers: Any) -> Headers:
    return [(name, value) for name, value in headers]
