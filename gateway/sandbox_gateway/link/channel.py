"""Control messages on the event loop."""

import asyncio
import socket
from types import TracebackType
from typing import NoReturn

from sandbox_gateway.link import wire
from sandbox_gateway.link.wire import SAME_RELEASE, LinkError, Message
from sandbox_policy.errors import PolicyError


class _Strict(Message):
    def __missing__(self, field: str) -> NoReturn:
        raise LinkError(f"the message {self['type']!r} has no {field!r}", SAME_RELEASE)


class Channel:
    """As a context manager it closes itself, and first tells the peer of what went wrong."""

    def __init__(self, limit: int = wire.MAX_MESSAGE) -> None:
        self.inbox = wire.Inbox(limit)
        self.ended = False
        self.arrived = asyncio.Event()

    def write(self, data: bytes) -> None:
        raise NotImplementedError

    def unsent(self) -> int:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def send(self, kind: str, **fields: object) -> None:
        if not self.ended:
            self.write(wire.encode(kind, **fields))

    async def expect(self, *kinds: str) -> Message:
        """The next message. Raises EOFError once the peer has closed."""
        while (message := self.inbox.next()) is None:
            if self.ended:
                raise EOFError
            self.arrived.clear()
            await self.arrived.wait()
        if message["type"] not in kinds:
            raise LinkError(f"the gateway did not expect {message['type']!r}", SAME_RELEASE)
        return _Strict(message)

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        known = isinstance(error, LinkError | PolicyError | EOFError)
        if isinstance(error, LinkError | PolicyError):
            self.send("error", cause=error.cause, fix=error.fix)
        elif isinstance(error, asyncio.CancelledError):
            fix = "start it, then the sandbox"
            self.send("error", cause="the gateway was stopped", fix=fix, stopped=True)
        elif error and not known:
            self.send("error", cause=f"the gateway failed: {error!r}", fix=SAME_RELEASE)
        self.close()
        self.ended = True
        return known


class UnixChannel(Channel):
    """Reads the socket itself, because a transport would drop the descriptors."""

    def __init__(self, sock: socket.socket) -> None:
        super().__init__()
        self._sock = sock
        self._loop = asyncio.get_running_loop()
        self._outbox = bytearray()
        sock.setblocking(False)
        self._loop.add_reader(sock.fileno(), self._read)

    def write(self, data: bytes) -> None:
        idle = not self._outbox
        self._outbox += data
        if idle:
            self._write()

    def unsent(self) -> int:
        return len(self._outbox)

    def close(self) -> None:
        self._loop.remove_reader(self._sock.fileno())
        self._loop.remove_writer(self._sock.fileno())
        self._sock.close()
        self.inbox.close()

    def _read(self) -> None:
        self.arrived.set()
        try:
            # To the end: if the peer died with data unread, uvloop calls this once and never again.
            while self.inbox.receive(self._sock) and not self.inbox.overflows():
                pass
        except BlockingIOError:
            return
        except OSError:
            pass
        self.ended = True
        self._loop.remove_reader(self._sock.fileno())

    def _write(self) -> None:
        try:
            del self._outbox[: self._sock.send(self._outbox)]
        except BlockingIOError:
            pass
        except OSError:
            self._outbox.clear()  # The peer has gone, as `_read` will find.
        if self._outbox:
            self._loop.add_writer(self._sock.fileno(), self._write)
        else:
            self._loop.remove_writer(self._sock.fileno())
