"""The seam at which a request is inspected: what the data path asks of `inspect`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from sandbox_gateway.http.framing import Reply
    from sandbox_gateway.http.messages import Headers, Request
    from sandbox_gateway.link.events import Event
    from sandbox_gateway.proxy.outflow import Outflow
    from sandbox_policy.decider import Decision


class Body(Protocol):
    """A request's body. Whatever is read is kept, and sent on once the request is admitted."""

    async def more(self) -> bytes:
        """The next piece, or b"" at the end. Past `limits.body`, raises a Refusal (413)."""

    async def whole(self) -> bytes:
        """All of it, the pieces that `more` gave included, within the same limit."""

    def replace(self, body: bytes) -> None:
        """Send this instead. Only after `whole`; the gateway corrects the length."""


class Held:
    """A `Body` that is all at hand, and belongs to no request."""

    def __init__(self, data: bytes) -> None:
        self.data = data

    async def more(self) -> bytes:
        return b""

    async def whole(self) -> bytes:
        return self.data

    def replace(self, body: bytes) -> None:
        self.data = body


class Inspection:
    """What one request must still pass after its rule. The defaults let everything through.

    Any method but `close` may raise Refusal. Once the reply's head has gone to the client, a
    refusal can only break the stream; it is audited all the same.
    """

    changes_length = False  # Read after `reply_head`. If true, Content-Length is dropped.
    step = 0  # Read after `reply_head`. If set, no piece for `reply_data` is longer.
    checks_messages = False  # Read after `admit`. If true, a WebSocket is read, uncompressed.

    def join(self, exchange: object) -> None:
        """Just before `admit`, unless the request is only being explained."""

    async def admit(self, request: Request, body: Body) -> None:
        """Runs before anything is resolved or dialled; is cancelled if the client leaves.

        May edit `request.headers` and `request.query`, and nothing else of the request.
        """

    def sending(self) -> None:
        """The request is about to leave on an open connection. A retry calls this again."""

    def takes(self, reply: Reply | None, data: bytes, end: bool) -> bool:
        """Whether it keeps this head or piece back, to hand the exchange a reply later."""
        return False

    def reply_head(self, status: int, headers: Headers) -> None:
        """The final reply, or a 101. May edit `headers`, which are in the form of a request's.

        The upstream's reason phrase and its other 1xx replies never reach the client.
        """

    def reply_data(self, data: bytes) -> bytes:
        """A piece of the reply's body, unchunked. Returns what to pass on now."""
        return data

    def reply_end(self, trailers: Headers) -> bytes:
        """The reply is complete. May edit `trailers`; returns whatever was kept back."""
        return b""

    def server_message(self, message: bytes) -> bytes:
        """A whole WebSocket message on its way in.

        A message that comes in pieces goes through `reply_data` and `reply_end` instead.
        """
        return message

    def server_control(self, payload: bytes) -> bytes:
        """That of a ping, pong or close, which may come inside a message."""
        return self.server_message(payload)

    def close(self) -> Event:
        """Called exactly once, however the exchange ends. Returns fields for its audit event."""
        return {}


class Claims(Protocol):
    def claim(self, request: Request, decisions: list[Decision]) -> Inspection | None:
        """The inspection for a request that each policy allows or asks about. May raise Refusal.

        An "ask" that gets no inspection is refused.
        """

    def outflow(
        self, request: Request, decisions: list[Decision], inspection: Inspection | None
    ) -> Outflow | None:
        """What all of that request must pass on its way out, if anything."""

    def tunnel_outflow(self, host: str, port: int) -> Outflow | None: ...
