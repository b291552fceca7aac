"""Every check on header fields and HTTP/1 framing, with no I/O. llhttp, in strict mode, parses.

Nothing that frames a request is passed on as it came: the gateway writes the length and the
chunks again, so an upstream cannot find a message boundary where the gateway saw none.
"""

import re
from collections.abc import Iterable, Iterator
from http import HTTPStatus
from typing import Final

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser, HttpResponseParser

from sandbox_gateway.http.messages import Failure, Headers, Refusal

END: Final = b"\r\n\r\n"
HAS_BODY: Final = ("POST", "PUT", "PATCH")  # Servers want a length for these, even one of 0.

# RFC 9110 section 7.6.1, and what is addressed to a proxy.
HOP_BY_HOP: Final = frozenset(
    b"connection http2-settings keep-alive proxy-authenticate proxy-authorization "
    b"proxy-connection te transfer-encoding upgrade".split()
)
METHOD_OVERRIDES: Final = frozenset(
    b"x-http-method x-http-method-override x-method-override".split()
)
# Some servers route by these in place of the URL that was decided.
URL_OVERRIDES: Final = frozenset(
    b"forwarded proxy x-envoy-original-path x-forwarded-host x-forwarded-method x-forwarded-path "
    b"x-forwarded-prefix x-forwarded-server x-forwarded-uri x-forwarded-url x-host "
    b"x-http-destinationurl x-http-host-override x-middleware-subrequest x-original-host "
    b"x-original-method x-original-uri x-original-url x-override-url x-rewrite-url".split()
)
# Behind CGI and PHP, these spellings of a name are all one.
_AS_CGI: Final = bytes(range(256)).lower().replace(b"_", b"-").replace(b".", b"-")
_OURS: Final = HOP_BY_HOP | {b"host", b"content-length", b"expect"}
_SPECIAL: Final = _OURS | METHOD_OVERRIDES | URL_OVERRIDES
_NOT_TRAILERS: Final = _SPECIAL | {
    b"authorization",
    b"cookie",
    b"content-encoding",
    b"content-type",
}
# An upstream may neither speak as the gateway nor send the client to another port.
NOT_REPLIED: Final = HOP_BY_HOP | {b"alt-svc", b"sandbox-gateway"}

_REPLY_SPECIAL: Final = NOT_REPLIED | {b"content-length"}
_STATUS_LINE: Final = re.compile(rb"HTTP/1\.[01] [1-9]\d\d(?: [\t -~\x80-\xff]*)?\r\n").match
_TOKEN: Final = re.compile(rb"[-!#$%&'*+.^_`|~0-9A-Za-z]+").fullmatch
_CONTROL: Final = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]").search


def _outline(name: bytes) -> int:
    """A name's length and first letter, which tell most fields from the special ones cheaply."""
    return len(name) * 32 + name[0] % 32


_OUTLINES: Final = frozenset(map(_outline, _SPECIAL | _REPLY_SPECIAL))


def malformed(what: object) -> Refusal:
    return Refusal(f"malformed request: {what}", 400)


class Heads:
    """llhttp, for one head after another. A parser is costly to make, so it is used again if it
    has seen a message to its end and would take another.
    """

    def __init__(self, kind: type[HttpRequestParser] | type[HttpResponseParser]) -> None:
        self._kind, self._parser = kind, kind(self)
        self._fields: Headers = []
        self._ready = True

    def on_header(self, name: bytes, value: bytes) -> None:
        self._fields.append((name, value.rstrip(b" \t") if value and value[-1] < 33 else value))

    def on_message_complete(self) -> None:
        self._ready = self._parser.should_keep_alive()

    def read(self, head: bytes) -> Headers:
        """The fields of one whole head. Raises ValueError if it is malformed."""
        if not self._ready:
            self._parser = self._kind(self)
        self._ready = False
        fields: Headers = []
        self._fields = fields
        try:
            self._parser.feed_data(head)
        except HttpParserUpgrade:
            self._ready = False
        except HttpParserError as error:
            self._ready = False
            raise ValueError(error) from None
        return fields

    def skip(self, body: bytes) -> None:
        """Take the whole body whose length the last head gave, to be ready for the next."""
        if not self._ready:
            self._parser.feed_data(body)


class Fields:
    """What a request's header fields say.

    `kept` has the end-to-end fields in the client's letter case, on which some servers depend.
    Iterating gives the same fields with lower-case names.
    """

    __slots__ = (
        "closes",
        "declared",
        "expects",
        "host",
        "kept",
        "length",
        "overrides",
        "websocket",
    )

    def __init__(self, host: bytes | None, kept: Headers, length: bytes | None) -> None:
        self.host, self.kept = host, kept
        self.declared = length is not None
        self.length: int | None = int(length) if length else 0
        self.closes = self.expects = self.websocket = False
        self.overrides: tuple[str, ...] = ()

    def __iter__(self) -> Iterator[tuple[bytes, bytes]]:
        return iter([(name.lower(), value) for name, value in self.kept])


def sort_fields(received: Headers) -> Fields:
    """Act on the fields that are meant for the gateway, and keep the rest. All are well formed."""
    kept: Headers = []
    single: dict[bytes, bytes] = {}
    overrides: list[str] = []
    dropped: list[bytes] = []
    expects = websocket = False
    for spelling, value in received:
        usual = spelling.translate(_AS_CGI) if _outline(spelling) in _OUTLINES else b""
        if usual not in _SPECIAL:
            kept.append((spelling, value))
            continue
        name = spelling.lower()
        if name == b"host" and name not in single:
            single[name] = value
        elif usual in METHOD_OVERRIDES:
            overrides.append(value.decode("latin-1"))
            kept.append((spelling, value))
        elif name == b"connection":
            if value != b"keep-alive":
                dropped += _tokens(value)
        elif name == b"upgrade":
            websocket |= b"websocket" in _tokens(value)
        elif name == b"te":
            if b"trailers" in _tokens(value):  # gRPC servers insist on it.
                kept.append((spelling, b"trailers"))
        elif name == b"expect":
            if value.lower() != b"100-continue":
                raise Refusal("only Expect: 100-continue is supported", 417, violation=False)
            expects = True
        elif name in (b"host", b"content-length", b"transfer-encoding"):
            if name in single or len(single) > (b"host" in single):
                raise malformed(f"{name.decode()} repeats or contradicts another field")
            if name == b"transfer-encoding" and value.lower() != b"chunked":
                raise malformed("the only transfer coding allowed is chunked")
            if name == b"content-length" and not (value.isdigit() and len(value) < 19):
                raise malformed("content-length is not a number")
            single[name] = value
    if dropped:
        named = set(dropped) - {b"te"}
        kept = [field for field in kept if field[0].lower() not in named]
    fields = Fields(single.get(b"host"), kept, single.get(b"content-length"))
    if b"transfer-encoding" in single:
        fields.length = None
    fields.closes, fields.expects, fields.websocket = b"close" in dropped, expects, websocket
    if overrides:
        fields.overrides = tuple(overrides)
    return fields


def rest_of_head(
    host: bytes, fields: bytes, length: int | None, declared: bool, expects: bool, websocket: bool
) -> bytes:
    if length is None:
        fields += b"Transfer-Encoding: chunked\r\n"
    elif length or declared:
        fields += b"Content-Length: %d\r\n" % length
    if expects:
        fields += b"Expect: 100-continue\r\n"
    if websocket:
        fields += b"Upgrade: websocket\r\nConnection: Upgrade\r\n"
    return b" HTTP/1.1\r\nHost: %b\r\n%b\r\n" % (host, fields)


def _tokens(value: bytes) -> list[bytes]:
    return [token.strip(b" \t") for token in value.lower().split(b",")]


def read_fields(heads: Heads, block: bytes) -> Fields:
    """Parse an HTTP/1 request's head from the end of its first line to its blank line."""
    try:
        return sort_fields(heads.read(b"POST / HTTP/1.1" + block))
    except ValueError as error:
        raise malformed(error) from None


def is_git(headers: Iterable[tuple[bytes, bytes]]) -> bool:
    return any(name.lower() == b"user-agent" and v.startswith(b"git/") for name, v in headers)


def well_formed(headers: Headers) -> bool:
    """Whether fields that did not come through llhttp can be written as HTTP/1."""
    return all(_TOKEN(name) and not _CONTROL(value) for name, value in headers)


def safe_trailers(trailers: Headers, of_request: bool) -> Headers:
    """Without the fields that a recipient might merge into the head (RFC 9110 section 6.5.1)."""
    banned = _NOT_TRAILERS if of_request else _REPLY_SPECIAL
    return [
        (name.lower(), value) for name, value in trailers if name.translate(_AS_CGI) not in banned
    ]


def lines(headers: Headers) -> bytes:
    return b"\r\n".join(map(b": ".join, headers)) + b"\r\n" if headers else b""


class Reply:
    """A reply's head. `length` is that of the body that follows, or None if it is not known.

    `headers` are its end-to-end fields, Content-Length among them.
    `head` is the HTTP/1 text that it came from, and `verbatim` says that it may go on as it is.
    """

    __slots__ = ("chunked", "closes", "head", "headers", "length", "phrase", "status", "verbatim")

    def __init__(
        self, status: int, headers: Headers, length: int | None, head: bytes = b""
    ) -> None:
        self.status, self.headers = status, headers
        self.length, self.head = length, head
        self.chunked = self.closes = self.verbatim = False
        self.phrase = b""

    def status_line(self) -> bytes:
        phrase = self.phrase or self.head[13 : self.head.find(b"\r")] or standard(self.status)
        return b"HTTP/1.1 %d %b\r\n" % (self.status, phrase)


def standard(status: int) -> bytes:
    try:
        return HTTPStatus(status).phrase.encode()
    except ValueError:
        return b"Unknown"


def read_reply(heads: Heads, head: bytes, to_head: bool) -> Reply:
    """Parse an HTTP/1 reply's head, blank line included. `to_head`: it answers a HEAD."""
    if _STATUS_LINE(head) is None:
        raise Failure("the upstream's reply is not valid HTTP/1")
    try:
        fields = heads.read(head)
    except ValueError as error:
        raise Failure(f"the upstream's reply is malformed: {error}") from None
    status = int(head[9:12])
    reply = Reply(status, [], None, head)
    reply.verbatim = head[7] == ord("1")
    reply.closes = not reply.verbatim
    named: list[bytes] = []
    for field in fields:
        name, value = field
        name = name.lower() if _outline(name) in _OUTLINES else b""
        if name not in _REPLY_SPECIAL:
            reply.headers.append(field)
        elif name == b"content-length":
            if not value.isdigit() or len(value) > 20:
                raise Failure("the upstream's reply has a malformed length")
            reply.length = int(value)
            reply.headers.append(field)
        elif name == b"transfer-encoding":
            if reply.chunked or value.lower() != b"chunked":
                raise Failure("the upstream used a transfer coding other than chunked")
            reply.chunked = True
        elif name != b"connection":
            reply.verbatim = False
        elif value != b"keep-alive":
            reply.verbatim = False
            named += _tokens(value)
    if named:
        dropped = set(named) - {b"content-length"}
        reply.closes |= b"close" in dropped
        reply.headers = [field for field in reply.headers if field[0].lower() not in dropped]
    if to_head or status < 200 or status == 204 or status == 304:
        reply.length, reply.chunked = 0, False
    elif reply.length is None and not reply.chunked:
        reply.closes, reply.verbatim = True, False
    return reply


class Chunked:
    """Decodes one chunked body. Raises ValueError if it is malformed."""

    def __init__(self, limit: int) -> None:
        self.done = False
        self.trailers: Headers = []
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append
        self._limit, self._overhead = limit, 0
        self._parser: HttpRequestParser | None = HttpRequestParser(self)
        self._parser.feed_data(b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n")
        self.trailers.clear()

    def on_header(self, name: bytes, value: bytes) -> None:
        self.trailers.append((name, value.rstrip(b" \t")))

    def on_message_complete(self) -> None:
        self.done = True

    def feed(self, data: bytes) -> tuple[bytes, bytes]:
        """The body's bytes in `data`, and whatever follows the body's end."""
        assert self._parser is not None
        # llhttp does not say where a message ended. It can only be after a blank line, which may
        # have begun in the last read, so it is fed no further than that at a time.
        start, view = 0, memoryview(data)
        while start < len(data) and not self.done:
            if start < 3:
                stop = start + 1
            else:
                stop = data.find(END, start - 3) + 4
                stop = stop if stop > 3 else len(data)
            try:
                self._parser.feed_data(view[start:stop])
            except (HttpParserError, HttpParserUpgrade) as error:
                raise ValueError(f"bad chunked body: {error}") from None
            start = min(stop, len(data))
        body = b"".join(self._pieces)
        self._pieces.clear()
        self._overhead = 0 if body else self._overhead + start
        if self._overhead > self._limit or len(lines(self.trailers)) > self._limit:
            raise ValueError("chunk extensions or trailers exceed network.limits.header-size")
        if self.done:
            self._parser = None  # It refers back to this object.
        return body, data[start:]


def chunk(data: bytes, end: bool, trailers: Headers | None) -> bytes:
    text = b"%x\r\n%b\r\n" % (len(data), data) if data else b""
    return b"%b0\r\n%b\r\n" % (text, lines(trailers or [])) if end else text
