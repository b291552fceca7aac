"""An inspected request that is signed, may be answered with an event stream, or opens a socket."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from sandbox_gateway.http.messages import Headers, Request
from sandbox_gateway.inspect.clouds.eventstream import FrameScrubber
from sandbox_gateway.inspect.inspected import Inspected
from sandbox_gateway.proxy.inspection import Body

if TYPE_CHECKING:
    from sandbox_gateway.inspect.clouds.sigv4 import Signature
    from sandbox_gateway.inspect.key import Key
    from sandbox_gateway.inspect.responses_socket import Socket
    from sandbox_gateway.inspect.scrub import Patterns
    from sandbox_gateway.proxy.forwarding import Forwarded
    from sandbox_policy.sealed import Cloud

_UNSIGNED = b"awaits-its-signature"


class CloudInspected(Inspected):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.socket: Socket | None = getattr(self._call, "socket", None)
        self._host = b""  # As it will be sent.
        self._signer: tuple[Cloud, bytes] | None = None
        self._signature: Signature | None = None
        self._patterns: Patterns | None = None
        self._last: Signature | FrameScrubber | None = None  # The body's last mask.

    def join(self, exchange: object) -> None:
        super().join(exchange)
        self._host = cast("Forwarded", exchange).authority
        if self.socket:
            self.socket.join(exchange)

    async def _admit(self, request: Request, body: Body) -> None:
        await super()._admit(request, body)
        self.checks_messages |= self.socket is not None
        if self._signer:  # Last, since it covers the rest.
            from sandbox_gateway.inspect.clouds.sigv4 import sign  # noqa: PLC0415

            request.headers[:] = [field for field in request.headers if field[1] != _UNSIGNED]
            self._signature = await sign(request, body, self._host, *self._signer)

    async def _secret(self, request: Request, key: Key) -> bytes:
        secret = await super()._secret(request, key)
        if key.cloud and key.cloud.vendor == "aws":  # It signs, and is never sent.
            self._signer = key.cloud, secret
            return _UNSIGNED
        return secret

    def reply_head(self, status: int, headers: Headers) -> None:
        super().reply_head(status, headers)
        self._patterns = self._scrubber.patterns if self._scrubber else None
        self._last = self._signature
        self._mask_headers(headers)
        kind = dict(headers).get(b"content-type", b"")
        if self._patterns and kind.startswith(b"application/vnd.amazon.eventstream"):
            self._scrubber, self._last = None, FrameScrubber(self._mask)

    def reply_data(self, data: bytes) -> bytes:
        data = super().reply_data(data)
        return self._last.feed(data) if self._last else data

    def reply_end(self, trailers: Headers) -> bytes:
        rest = super().reply_end(trailers)
        self._mask_headers(trailers)
        return self._last.feed(rest) + self._last.end() if self._last else rest

    def server_message(self, message: bytes) -> bytes:
        if self.socket:
            self.socket.server_data(message, True)
        return self._mask(message)

    def server_control(self, payload: bytes) -> bytes:
        return self._mask(payload)  # A pong says what the client chose, so it is no event.

    def _mask(self, whole: bytes) -> bytes:
        whole = self._patterns.mask(whole) if self._patterns else whole
        return self._signature.mask(whole) if self._signature else whole

    def _mask_headers(self, headers: Headers) -> None:
        headers[:] = [(self._mask(name), self._mask(value)) for name, value in headers]
