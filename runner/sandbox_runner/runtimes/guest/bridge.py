"""Carry `wire` messages, and the descriptors that ride on them, over one byte stream.

The same code runs at both ends. Each *lane* is a local Unix socket whose messages come out of the
matching socket at the far end. A descriptor becomes a *channel*: the far end makes a pipe or a
socket pair in its place, and both ends copy. Channels have credit, so a reader that stalls holds up
no other channel, and a hostile peer can make us hold only so much.
"""

import contextlib
import itertools
import json
import os
import select
import socket
import struct
from collections.abc import Collection, Sequence

from sandbox_gateway.link import wire
from sandbox_runner import linux

_HEADER = struct.Struct("!BII")  # Kind, lane or channel, length.
_MESSAGE, _DATA, _CREDIT, _END, _REFUSE, _DIAL = range(6)
_CHUNK = 1 << 16
_WINDOW = 1 << 18
_PIPE_MAX = 1 << 20  # All that a command can leave unread at its exit. It is sent without credit.
_MAX_FRAME = 16 << 20
_MAX_CHANNELS = 2048
_GONE = select.POLLHUP | select.POLLERR


class _Channel:
    def __init__(self, fd: int, mode: str, request: object) -> None:
        os.set_blocking(fd, False)
        self.fd, self.request, self.duplex = fd, request, mode == "rw"
        self.reading, self.writing = "r" in mode, "w" in mode
        self.credit = _WINDOW
        self.backlog = bytearray()
        self.written = 0
        self.ended = False  # Nothing will follow the backlog.


class Bridge:
    def __init__(
        self, stream: int, lanes: Sequence[socket.socket], ports: Collection[int] | None = None
    ) -> None:
        """The host's end gives `ports`: those of its loopback that the guest may be led to."""
        os.set_blocking(stream, False)
        self._stream, self._lanes = stream, lanes
        self._listeners: dict[int, socket.socket] = {}
        self._ports = ports or ()
        self._side = int(ports is None)
        self._numbers = itertools.count(self._side, 2)
        self._channels: dict[int, _Channel] = {}
        self._incoming, self._outgoing = bytearray(), bytearray()
        # Exit messages, each waiting until its channels have been written up to a mark.
        self._exits: list[tuple[int, wire.Message, list[tuple[_Channel, int]]]] = []

    def listen(self, listener: socket.socket) -> None:
        """In the guest: lead each connection to the same port on the outer sandbox's loopback."""
        listener.setblocking(False)
        self._listeners[listener.fileno()] = listener

    def run_until(self, lane: socket.socket) -> None:
        """Run until the other end of one of our lanes has a message to read."""
        while not select.select([lane], [], [], 0)[0]:
            self._turn()

    def run(self) -> None:
        """Return when the stream or a lane closes. Raise ValueError if the peer cheats."""
        try:
            while True:
                self._turn()
        except (ConnectionError, EOFError):
            with contextlib.suppress(OSError):  # A last message may say why.
                os.write(self._stream, self._outgoing)
        except (AttributeError, LookupError, RecursionError, TypeError, struct.error) as error:
            raise ValueError(f"a malformed frame ({error!r})") from None

    def _turn(self) -> None:
        poll = select.poll()
        poll.register(self._stream, select.POLLIN | (select.POLLOUT if self._outgoing else 0))
        for fd in (*(lane.fileno() for lane in self._lanes), *self._listeners):
            poll.register(fd, select.POLLIN)
        for channel in self._channels.values():
            reads = channel.reading and channel.credit > 0 and len(self._outgoing) < _WINDOW
            events = (select.POLLIN if reads else 0) | (select.POLLOUT if channel.backlog else 0)
            if events or (channel.writing and not channel.duplex):  # Or to see its reader leave.
                poll.register(channel.fd, events)
        ready = dict(poll.poll())

        for number, channel in list(self._channels.items()):
            if events := ready.get(channel.fd, 0):
                if channel.backlog:
                    self._write(number, channel)
                if events & _GONE and channel.writing:
                    self._stop_writing(number, channel)
                if channel.reading and channel.credit > 0:
                    self._read(number, channel)
        for lane, sock in enumerate(self._lanes):
            if sock.fileno() in ready:
                self._forward(lane, *wire.receive(sock))
        for fd in ready.keys() & self._listeners:
            self._accept(self._listeners[fd])
        if ready.get(self._stream, 0) & ~select.POLLOUT:
            self._receive()
        self._settle()
        if self._outgoing:
            with contextlib.suppress(BlockingIOError):
                del self._outgoing[: os.write(self._stream, self._outgoing)]
        if len(self._outgoing) > 4 * _MAX_FRAME:
            raise ValueError("it stopped reading")

    # From this side to the stream.

    def _send(self, kind: int, number: int, payload: bytes = b"") -> None:
        self._outgoing += _HEADER.pack(kind, number, len(payload)) + payload

    def _forward(self, lane: int, message: wire.Message, fds: list[int]) -> None:
        numbers = [next(self._numbers) for _ in fds]
        for number, fd, mode in zip(numbers, fds, message.get("fds", ()), strict=False):
            self._channels[number] = _Channel(fd, mode, (lane, message.get("id")))
        if message.get("op") == "exit":
            for number, channel in self._channels.items():
                if channel.request == (lane, message.get("id")):
                    while channel.credit > -_PIPE_MAX and self._read(number, channel):
                        pass
        self._send(_MESSAGE, lane, json.dumps([message, numbers]).encode())

    def _accept(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            client, number = listener.accept()[0], next(self._numbers)
            if len(self._channels) >= _MAX_CHANNELS // 2:  # The rest are kept for commands.
                client.close()
                return
            self._channels[number] = _Channel(client.detach(), "rw", None)
            self._send(_DIAL, number, listener.getsockname()[1].to_bytes(2, "big"))

    def _read(self, number: int, channel: _Channel) -> bool:
        if not channel.reading:
            return False
        try:
            data = os.read(channel.fd, _CHUNK)
        except BlockingIOError:
            return False
        except OSError:  # How a pty says that its last user has gone.
            data = b""
        channel.credit -= len(data)
        channel.reading = bool(data)
        self._send(_DATA if data else _END, number, data)
        return channel.reading

    # From the stream to this side.

    def _receive(self) -> None:
        try:
            data = os.read(self._stream, 4 * _CHUNK)
        except BlockingIOError:
            return
        if not data:
            raise EOFError
        self._incoming += data
        while len(self._incoming) >= _HEADER.size:
            kind, number, size = _HEADER.unpack_from(self._incoming)
            if size > _MAX_FRAME:
                raise ValueError("a frame that is too long")
            if len(self._incoming) < (end := _HEADER.size + size):
                return
            payload = bytes(self._incoming[_HEADER.size : end])
            del self._incoming[:end]
            self._handle(kind, number, payload)

    def _handle(self, kind: int, number: int, payload: bytes) -> None:
        if kind == _MESSAGE:
            self._deliver(number, *json.loads(payload))
        elif kind == _DIAL:
            self._dial(number, int.from_bytes(payload, "big"))
        elif not (channel := self._channels.get(number)):
            return  # It crossed with our own closing of the channel.
        elif kind == _DATA and channel.writing:
            channel.backlog += payload
            if len(channel.backlog) > _WINDOW + _PIPE_MAX + _CHUNK:
                raise ValueError("data without credit")
        elif kind == _CREDIT:
            channel.credit += struct.unpack("!I", payload)[0]
        elif kind == _END:
            channel.ended = True
        elif kind == _REFUSE:
            channel.reading = False

    def _deliver(self, lane: int, message: wire.Message, numbers: list[int]) -> None:
        sock, request = self._lanes[lane], (lane, message.get("id"))
        if message.get("op") == "exit":
            mine = (each for each in self._channels.values() if each.request == request)
            marks = [(each, each.written + len(each.backlog)) for each in mine]
            if marks:
                self._exits.append((lane, message, marks))
                if len(self._exits) > _MAX_CHANNELS or len(json.dumps(message)) > _CHUNK:
                    raise ValueError("too many exits")
                return
        fds = []
        for number, mode in zip(numbers, message.get("fds", ()), strict=False):
            if mode == "rw":
                theirs, ours = (each.detach() for each in socket.socketpair())
            else:
                theirs, ours = os.pipe()[:: {"r": 1, "w": -1}[mode]]
                with contextlib.suppress(OSError):
                    os.fchmod(ours, 0o666)  # Or /dev/stdout would not open for another uid.
            fds.append(theirs)
            self._adopt(number, _Channel(ours, {"r": "w", "w": "r"}.get(mode, mode), request))
        wire.send(sock, message, fds)
        for fd in fds:
            os.close(fd)

    def _dial(self, number: int, port: int) -> None:
        if port not in self._ports:
            raise ValueError(f"a connection to port {port}, which no rule names")
        sock = socket.socket()
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.connect_ex((b"127.0.0.1", port))  # A failure shows at the first read.
        self._adopt(number, _Channel(sock.detach(), "rw", None))

    def _adopt(self, number: int, channel: _Channel) -> None:
        if number % 2 == self._side or number in self._channels:
            raise ValueError("a channel that is not the peer's to open")
        if len(self._channels) >= _MAX_CHANNELS:
            raise ValueError("too many channels")
        self._channels[number] = channel

    def _write(self, number: int, channel: _Channel) -> None:
        try:
            count = os.write(channel.fd, channel.backlog[:_CHUNK])
        except BlockingIOError:
            return
        except OSError:
            self._stop_writing(number, channel)
            return
        del channel.backlog[:count]
        channel.written += count
        self._send(_CREDIT, number, count.to_bytes(4, "big"))

    def _stop_writing(self, number: int, channel: _Channel) -> None:
        channel.writing = False
        channel.backlog.clear()
        self._send(_REFUSE, number)

    def _settle(self) -> None:
        """Close what is finished, and pass on each exit whose output has all been written."""
        for number, channel in list(self._channels.items()):
            if channel.writing and channel.ended and not channel.backlog:
                channel.writing = False
                with contextlib.suppress(OSError):  # A pipe or a pty has no half to close.
                    linux.call("shutdown", channel.fd, socket.SHUT_WR)
            if not channel.reading and not channel.writing:
                os.close(self._channels.pop(number).fd)
        for waiting in list(self._exits):
            lane, message, marks = waiting
            if all(channel.written >= mark or not channel.writing for channel, mark in marks):
                self._exits.remove(waiting)
                wire.send(self._lanes[lane], message)
