"""One vocabulary for HTTP/1, HTTP/2 and WebSocket, and the seam at which requests are held."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING, Any, Protocol

from sandbox_policy.canonical import DEFAULT_PORTS, join_authority

if TYPE_CHECKING:
    from sandbox_policy.decider import Decision

Headers = list[tuple[bytes, bytes]]
Event = dict[str, Any]


class Request:
    """A request in canonical form: what is decided is what is sent.

    `method` is "WS" for a WebSocket upgrade. `query` is raw, without its "?". `headers` has
    lower-case names and only end-to-end fields: the gateway itself writes Host, Content-Length,
    Transfer-Encoding, Expect and the hop-by-hop fields. `length` is the body's size: 0 for no
    body, None if it is not known in advance.
    """

    __slots__ = ("headers", "host", "length", "method", "path", "port", "query", "scheme")

    def __init__(
        self,
        method: str,
        scheme: str,
        host: str,
        port: int,
        path: str,
        query: str,
        headers: Headers,
        length: int | None = 0,
    ) -> None:
        self.method = method
        self.scheme, self.host, self.port = scheme, host, port
        self.path, self.query = path, query
        self.headers, self.length = headers, length

    @property
    def url(self) -> str:
        """The URL without its query, which may hold a secret."""
        return origin(self.scheme, self.host, self.port) + self.path

    def header(self, name: bytes) -> bytes | None:
        """Every value of a field, joined as RFC 9110 section 5.3 says, or None."""
        values = [value for key, value in self.headers if key == name]
        return b", ".join(values) if values else None


@lru_cache(1024)
def origin(scheme: str, host: str, port: int) -> str:
    return f"{scheme}://{join_authority(host, port, DEFAULT_PORTS[scheme])}"


class Refusal(Exception):
    """The gateway answers in place of the upstream.

    `reason` goes to the caller and the audit log. `body` replaces the standard JSON body, and
    `headers` are added to the reply. `violation` is false for what is not the sandbox's fault.
    `event` adds or overrides audit fields, such as `domain`, `rule`, `hint` and `model`.
    """

    def __init__(
        self,
        reason: str,
        status: int = 403,
        *,
        body: bytes | None = None,
        headers: Headers | None = None,
        violation: bool = True,
        event: Event | None = None,
    ) -> None:
        super().__init__(reason)
        self.reason, self.status, self.body = reason, status, body
        self.headers, self.violation, self.event = headers or [], violation, event or {}


class Failure(Refusal):
    """The request was allowed, and the upstream let it down."""

    def __init__(self, reason: str, status: int = 502) -> None:
        super().__init__(reason, status, violation=False)


class Body(Protocol):
    """A held request's body. Whatever is read is kept, and sent on once the hold admits it."""

    async def more(self) -> bytes:
        """The next piece, or b"" at the end. Past `limits.body`, raises a Refusal (413)."""

    async def whole(self) -> bytes:
        """All of it, the pieces that `more` gave included, within the same limit."""

    def replace(self, body: bytes) -> None:
        """Send this instead. Only after `whole`; the gateway corrects the length."""


class Hold:
    """What one request must still pass after its rule. The defaults let everything through.

    Any method but `close` may raise Refusal. Once the reply's head has gone to the client, a
    refusal can only break the stream; it is audited all the same.
    """

    changes_length = False  # Read after `reply_head`. If true, Content-Length is dropped.
    checks_messages = False  # Read after `admit`. If true, a WebSocket is read, uncompressed.

    async def admit(self, request: Request, body: Body) -> None:
        """Runs before anything is resolved or dialled; is cancelled if the client leaves.

        May edit `request.headers` and `request.query`, and nothing else of the request.
        """

    def sending(self) -> None:
        """The request is about to leave on an open connection. A retry calls this again."""

    def reply_head(self, status: int, headers: Headers) -> None:
        """The final reply, or a 101. May edit `headers`, which are in the form of a request's.

        The upstream's reason phrase and its other 1xx replies never reach a held request's client.
        """

    def reply_data(self, data: bytes) -> bytes:
        """A piece of the reply's body, unchunked. Returns what to pass on now."""
        return data

    def reply_end(self, trailers: Headers) -> bytes:
        """The reply is complete. May edit `trailers`; returns whatever was kept back."""
        return b""

    def client_message(self, message: bytes) -> None:
        """A whole WebSocket message, text or binary, on its way out."""

    def server_message(self, message: bytes) -> bytes:
        """A whole WebSocket message, or a control frame's payload, on its way in."""
        return message

    def close(self) -> Event:
        """Called exactly once, however the exchange ends. Returns fields for its audit event."""
        return {}


class Claims(Protocol):
    def claim(self, request: Request, decision: Decision, above: Decision | None) -> Hold | None:
        """The hold for a request whose decisions are "allow" or "ask". May raise Refusal.

        `above` is the decision of the gateway's own policy, where that is a ceiling. An "ask"
        that gets no hold is refused.
        """
