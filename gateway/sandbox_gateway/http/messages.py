"""One vocabulary for HTTP/1, HTTP/2 and WebSocket."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache

from sandbox_gateway.link.events import Event
from sandbox_policy.canonical import DEFAULT_PORTS, join_authority
from sandbox_policy.sealed import NetworkLimits

Headers = list[tuple[bytes, bytes]]


class Request:
    """A request in canonical form: what is decided is what is sent.

    `method` is "WS" for a WebSocket upgrade. `query` is raw, without its "?". `headers` has
    lower-case names and only end-to-end fields: the gateway itself writes Host, Content-Length,
    Transfer-Encoding, Expect and the hop-by-hop fields. `length` is the body's size: 0 for no
    body, None if it is not known in advance.
    """

    def __init__(
        self,
        method: str,
        scheme: str,
        host: str,
        port: int,
        path: str,
        query: str,
        headers: Iterable[tuple[bytes, bytes]],
        length: int | None = 0,
    ) -> None:
        self.method = method
        self.scheme, self.host, self.port = scheme, host, port
        self.path, self.query = path, query
        self._given, self.length = headers, length
        self._headers: Headers | None = None

    @property
    def headers(self) -> Headers:
        """A list of its own, made when first asked for: most requests go on without one."""
        if self._headers is None:
            self._headers = list(self._given)
        return self._headers

    @property
    def url(self) -> str:
        """The URL without its query, which may hold a secret."""
        return origin(self.scheme, self.host, self.port) + self.path

    def header(self, name: bytes) -> bytes | None:
        """Every value of a field, joined as RFC 9110 section 5.3 says, or None."""
        values = [value for key, value in self.headers if key == name]
        return b", ".join(values) if values else None


class Target:
    """Where a connection was opened to. Every request on it must agree.

    `host` is empty on a plain connection to the proxy, where each request has a whole URL.
    `fault` is the answer to every request, kept until the client can read it.
    """

    def __init__(self, host: str = "", port: int = 0, loopback: bool = False) -> None:
        self.scheme, self.host, self.port, self.loopback = "http", host, port, loopback
        self.fault: Refusal | None = None
        self.agreed: bytes | None = None  # The last Host that agreed, as it was spelled.

    def place(self) -> Event:
        return {"host": self.host, "port": self.port} if self.host else {}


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


def over(limits: NetworkLimits, limit: str, what: str, status: int) -> Refusal:
    value = getattr(limits, limit.replace("-", "_"))
    return Refusal(f"{what} exceeds network.limits.{limit} ({value})", status, violation=False)
