"""What an exchange and a session need of a connection, whichever protocol it speaks."""

from __future__ import annotations

import socket
from contextlib import suppress
from typing import Final, Protocol

from sandbox_gateway.http.framing import Reply
from sandbox_gateway.http.messages import Headers

Key = tuple[str, str, int]  # An upstream's scheme, host and port.
IDLE: Final = 50.0  # Below the minute after which most servers and balancers hang up.
MOST_IDLE: Final = 256
TURN: Final = 0.005  # Seconds of parsing, after which other connections go first.
LINGER: Final = 5.0  # For a client's connection that is closing.


class Connection(Protocol):
    def tick(self, seconds: float) -> None:
        """That much time has passed."""

    def busy(self) -> bool:
        """Whether closing now would lose something that is on its way."""

    def drain(self) -> None:
        """Take no new request, and close once those under way have ended."""

    def drop(self) -> None:
        """Close at once."""


class Side(Protocol):
    """One end of an exchange: an HTTP/1 connection or an HTTP/2 stream."""

    blocked: bool  # Whether what was sent to it is piling up.

    def send_data(self, data: bytes, end: bool, trailers: Headers | None) -> None: ...

    def pause(self, paused: bool) -> None:
        """Stop, or go on, handing this exchange what the peer sends."""

    def abort(self) -> None:
        """Leave the exchange, so that the peer sees an unfinished message as one."""


class Client(Side, Protocol):
    def send_interim(self, reply: Reply) -> None: ...

    def send_reply(
        self, reply: Reply, data: bytes, end: bool, trailers: Headers | None
    ) -> None: ...


def say(sock: socket.socket, reply: Reply, body: bytes) -> None:
    """A last word on a socket that has no transport. Its buffer is empty, so the word fits."""
    with suppress(OSError):
        sock.send(reply.written(b"Connection: close\r\n") + body)
