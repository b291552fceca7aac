"""Every check on header fields and HTTP/1 framing, with no I/O. llhttp, in strict mode, parses.

Nothing that frames a request is passed on as it came: the gateway writes the length and the
chunks again, so an upstream cannot find a message boundary where the gateway saw none.
"""

import re
from collections.abc import Iterable, Iterator
from http import HTTPStatus
from typing import Final

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser, HttpResponseParser

from sandbox_gateway.http.messages import Headers, Refusal

LARGEST_HELLO: Final = 32 * 1024  # Of TLS.
END: Final = b"\r\n\r\n"
MOST_FIELDS: Final = 2000  # In one head.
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
LOWER: Final = bytes(range(256)).lower()
# Behind CGI and PHP, these spellings of a name are all one.
_AS_CGI: Final = LOWER.replace(b"_", b"-").replace(b".", b"-")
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

REPLY_SPECIAL: Final = NOT_REPLIED | {b"content-length"}
_TOKEN: Final = re.compile(rb"[-!#$%&'*+.^_`|~0-9A-Za-z]+").fullmatch
_CONTROL: Final = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]").search
PHRASES: Final = {status.value: status.phrase.encode() for status in HTTPStatus}
# For each first letter, the lengths of the special names, shortest first.
_SIZES: Final = [
    sorted({len(name) for name in _SPECIAL | REPLY_SPECIAL if name[0] % 32 == letter})
    for letter in range(32)
]


def special_name(line: bytes) -> bytes:
    """The field's name if it may be a special one. Most are passed over with nothing made."""
    for size in _SIZES[line[0] % 32]:
        if size < len(line) and line[size] == 58:
            return line[:size]
    return b""


def _pairs(fields: list[bytes]) -> Headers:
    parts = [line.partition(b":") for line in fields]
    return [(name, value.strip()) for name, _, value in parts]


def without(fields: list[bytes], names: set[bytes]) -> list[bytes]:
    return [line for line in fields if line.partition(b":")[0].lower() not in names]


def malformed(what: object) -> Refusal:
    return Refusal(f"malformed request: {what}", 400)


class Heads:
    """llhttp, for one head after another. A parser is costly to make, so it is used again if it
    has seen a message to its end.
    """

    def __init__(self, kind: type[HttpRequestParser] | type[HttpResponseParser]) -> None:
        self._kind, self._parser = kind, kind(self)
        self._ready = False

    def on_message_complete(self) -> None:
        self._ready = True

    def read(self, head: bytes) -> tuple[bytes, list[bytes]]:
        """One whole head's first line and the others. Raises ValueError if it is malformed.

        llhttp has then seen that each of the others is one field. A call back for each would
        cost more than all the parsing.
        """
        if not self._ready:
            self._parser = self._kind(self)
            # It serves many connections, so one's `close` must not end it.
            self._parser.set_dangerous_leniencies(lenient_keep_alive=True)
        self._ready = False
        try:
            self._parser.feed_data(head)
        except HttpParserUpgrade:
            self._ready = False
        except HttpParserError as error:
            self._ready = False
            raise ValueError(error) from None
        fields = head[:-4].split(b"\r\n")
        return fields.pop(0), fields

    def skip(self, body: bytes) -> None:
        """Take the whole body whose length the last head gave, to be ready for the next."""
        if not self._ready:
            self._parser.feed_data(body)


class Fields:
    """What a request's header fields say.

    `kept` has the end-to-end fields' lines as the client wrote them: some servers depend on their
    letter case. Iterating gives the same fields with lower-case names.
    """

    def __init__(self) -> None:
        self.host: bytes | None = None
        self.kept: list[bytes] = []
        self.length: int | None = 0
        self.declared = self.closes = self.expects = self.websocket = False
        self.overrides: tuple[str, ...] = ()

    def __iter__(self) -> Iterator[tuple[bytes, bytes]]:
        return iter([(name.lower(), value) for name, value in _pairs(self.kept)])


def sort_fields(received: list[bytes]) -> Fields:
    """Act on the fields that are meant for the gateway, and keep the rest. All are well formed."""
    if len(received) > MOST_FIELDS:
        raise Refusal(f"the head has over {MOST_FIELDS} fields", 431, violation=False)
    fields = Fields()
    kept = fields.kept
    overrides: list[str] = []
    dropped: list[bytes] = []
    for line in received:
        spelling = special_name(line)
        if not spelling or (usual := spelling.translate(_AS_CGI)) not in _SPECIAL:
            kept.append(line)
            continue
        name, value = spelling.translate(LOWER), line[len(spelling) + 1 :].strip()
        if name == b"host" and fields.host is None:
            fields.host = value
        elif usual in METHOD_OVERRIDES:
            overrides.append(value.decode("latin-1"))
            kept.append(line)
        elif name == b"connection":
            if value != b"keep-alive":
                dropped += tokens(value)
        elif name == b"upgrade":
            fields.websocket |= b"websocket" in tokens(value)
        elif name == b"te":
            if b"trailers" in tokens(value):  # gRPC servers insist on it.
                kept.append(spelling + b": trailers")
        elif name == b"expect":
            if value.lower() != b"100-continue":
                raise Refusal("only Expect: 100-continue is supported", 417, violation=False)
            fields.expects = True
        elif name in (b"host", b"content-length", b"transfer-encoding"):
            if name == b"host" or fields.declared or fields.length is None:
                raise malformed(f"{name.decode()} repeats or contradicts another field")
            if name == b"transfer-encoding" and value.lower() != b"chunked":
                raise malformed("the only transfer coding allowed is chunked")
            fields.declared = name == b"content-length"
            if fields.declared and not (value.isdigit() and len(value) < 19):
                raise malformed("content-length is not a number")
            fields.length = int(value) if fields.declared else None
    if dropped:
        fields.kept, fields.closes = without(kept, set(dropped) - {b"te"}), b"close" in dropped
    if overrides:
        fields.overrides = tuple(overrides)
    return fields


def tokens(value: bytes) -> list[bytes]:
    return [token.strip(b" \t") for token in value.lower().split(b",")]


def read_fields(heads: Heads, block: bytes) -> Fields:
    """Parse an HTTP/1 request's head from the end of its first line to its blank line."""
    try:
        _, fields = heads.read(b"POST / HTTP/1.1" + block)
    except ValueError as error:
        raise malformed(error) from None
    return sort_fields(fields)


def is_git(headers: Iterable[tuple[bytes, bytes]]) -> bool:
    return any(name == b"user-agent" and v.startswith(b"git/") for name, v in headers)


def well_formed(headers: Headers) -> bool:
    """Whether fields that did not come through llhttp can be written as HTTP/1."""
    return all(_TOKEN(name) and not _CONTROL(value) for name, value in headers)


def safe_trailers(trailers: Headers, of_request: bool) -> Headers:
    """Without the fields that a recipient might merge into the head (RFC 9110 section 6.5.1)."""
    banned = _NOT_TRAILERS if of_request else REPLY_SPECIAL
    return [
        (name.lower(), value) for name, value in trailers if name.translate(_AS_CGI) not in banned
    ]


def as_lines(headers: Headers) -> list[bytes]:
    return [b"%b: %b" % (name, value) for name, value in headers]


def lines(headers: Headers) -> bytes:
    return b"".join([b"%b: %b\r\n" % (name, value) for name, value in headers])


class Reply:
    """A reply's head. `length` is that of the body that follows, or None if it is not known.

    `headers` are its end-to-end fields, Content-Length among them. If it came as HTTP/1, `kept`
    has their lines, `head` has its text, and `verbatim` says that this may go on as it is.
    `rest` is what came after it, and `faults` is what was mended in it.
    """

    def __init__(self, status: int, headers: Headers | None, length: int | None) -> None:
        self.status, self._headers, self.length = status, headers, length
        self.chunked = self.closes = self.verbatim = False
        self.head = self.note = b""  # The note follows the reason phrase.
        self.kept: list[bytes] = []
        self.rest = b""
        self.faults: tuple[str, ...] = ()

    @property
    def headers(self) -> Headers:
        return _pairs(self.kept) if self._headers is None else self._headers

    def written(self, own: bytes = b"") -> bytes:
        """The head as HTTP/1.1, with the gateway's `own` lines."""
        phrase = self.head[13 : self.head.find(b"\r")] or PHRASES.get(self.status, b"Unknown")
        fields = lines(self.headers)
        return b"HTTP/1.1 %d %b%b\r\n%b%b\r\n" % (self.status, phrase, self.note, fields, own)


def chunk(data: bytes, end: bool, trailers: Headers | None) -> bytes:
    text = b"%x\r\n%b\r\n" % (len(data), data) if data else b""
    return b"%b0\r\n%b\r\n" % (text, lines(trailers or [])) if end else text
