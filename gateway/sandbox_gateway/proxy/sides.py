"""What an exchange and a session need of a connection, whichever protocol it speaks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from sandbox_gateway.http.framing import Reply
    from sandbox_gateway.http.messages import Headers, Refusal
    from sandbox_gateway.proxy.pipeline import Exchange


class Target:
    """Where a connection was opened to. Every request on it must agree.

    `host` is empty on a plain connection to the proxy, where each request has a whole URL.
    `fault` is the answer to every request, kept until the client can read it.
    """

    __slots__ = ("agreed", "fault", "host", "loopback", "port", "scheme")

    def __init__(self, host: str = "", port: int = 0, loopback: bool = False) -> None:
        self.scheme, self.host, self.port, self.loopback = "http", host, port, loopback
        self.fault: Refusal | None = None
        self.agreed: bytes | None = None  # The last Host that agreed, as it was spelled.


class Connection(Protocol):
    def tick(self, seconds: float) -> None:
        """That much time has passed. One sweep stands in for a timer on each connection."""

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


class Upstream(Side, Protocol):
    def send_request(
        self, exchange: Exchange, data: bytes, end: bool, trailers: Headers | None
    ) -> None: ...
