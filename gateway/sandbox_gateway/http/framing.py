"""Every check on header fields and HTTP/1 framing, with no I/O. llhttp, in strict mode, parses.

Nothing that frames a request is passed on as it came: the gateway writes the length and the
chunks again, so an upstream cannot find a message boundary where the gateway saw none.
A request must be strict. A reply may be sloppy, and is then written anew too.
"""

import re
from collections.abc import Iterable, Iterator
from http import HTTPStatus
from typing import Final

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser, HttpResponseParser

from sandbox_gateway.http.messages import Failure, Headers, Refusal

END: Final = b"\r\n\r\n"
LARGEST_HEAD: Final = 256 * 1024  # Of a reply.
MOST_FIELDS: Final = 2000  # In one head: HTTP/2 takes tens of microseconds over each.
_BLOCK: Final = 16 * 1024
_CHUNKED_HEAD: Final = b"POST / HTTP/1.1\r\nConnection: close\r\nTransfer-Encoding: chunked" + END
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
_LOWER: Final = bytes(range(256)).lower()
# Behind CGI and PHP, these spellings of a name are all one.
_AS_CGI: Final = _LOWER.replace(b"_", b"-").replace(b".", b"-")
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
_STATUS_LINE: Final = re.compile(rb"HTTP/1\.[01] [1-9]\d\d(?: [\t -~\x80-\xff]*)?").fullmatch
_BLANK_LINE: Final = re.compile(rb"\n\r?\n").search
_TOKEN: Final = re.compile(rb"[-!#$%&'*+.^_`|~0-9A-Za-z]+").fullmatch
_CONTROL: Final = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]").search
_STANDARD: Final = {status.value: status.phrase.encode() for status in HTTPStatus}
_STANDARD_LINES: Final = {b"HTTP/1.1 %d %b" % pair: pair[0] for pair in _STANDARD.items()}
# For each first letter, the lengths of the special names, shortest first.
_SIZES: Final = [
    sorted({len(name) for name in _SPECIAL | _REPLY_SPECIAL if name[0] % 32 == letter})
    for letter in range(32)
]


def _special_name(line: bytes) -> bytes:
    """The field's name if it may be a special one. Most are passed over with nothing made."""
    for size in _SIZES[line[0] % 32]:
        if size < len(line) and line[size] == 58:
            return line[:size]
    return b""


def _pairs(fields: list[bytes]) -> Headers:
    parts = [line.partition(b":") for line in fields]
    return [(name, value.strip()) for name, _, value in parts]


def _without(fields: list[bytes], names: set[bytes]) -> list[bytes]:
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
        spelling = _special_name(line)
        if not spelling or (usual := spelling.translate(_AS_CGI)) not in _SPECIAL:
            kept.append(line)
            continue
        name, value = spelling.translate(_LOWER), line[len(spelling) + 1 :].strip()
        if name == b"host" and fields.host is None:
            fields.host = value
        elif usual in METHOD_OVERRIDES:
            overrides.append(value.decode("latin-1"))
            kept.append(line)
        elif name == b"connection":
            if value != b"keep-alive":
                dropped += _tokens(value)
        elif name == b"upgrade":
            fields.websocket |= b"websocket" in _tokens(value)
        elif name == b"te":
            if b"trailers" in _tokens(value):  # gRPC servers insist on it.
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
        fields.kept, fields.closes = _without(kept, set(dropped) - {b"te"}), b"close" in dropped
    if overrides:
        fields.overrides = tuple(overrides)
    return fields


def _tokens(value: bytes) -> list[bytes]:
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
    banned = _NOT_TRAILERS if of_request else _REPLY_SPECIAL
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
        phrase = self.head[13 : self.head.find(b"\r")] or _STANDARD.get(self.status, b"Unknown")
        fields = lines(self.headers)
        return b"HTTP/1.1 %d %b%b\r\n%b%b\r\n" % (self.status, phrase, self.note, fields, own)


def read_reply(heads: Heads, data: bytes, to_head: bool) -> Reply | None:
    """The HTTP/1 reply that `data` begins, once its head is whole. `to_head`: it answers a HEAD."""
    head, blank, rest = data.partition(END)
    if blank and len(head) <= LARGEST_HEAD:
        try:
            return _read_strictly(heads, head + blank, rest, to_head)
        except ValueError:
            pass
    end = _BLANK_LINE(data, 0, LARGEST_HEAD)
    if not b"HTTP/".startswith(data[:5]) or (end is None and len(data) > LARGEST_HEAD):
        raise Failure("the upstream's reply is not valid HTTP/1, or its head is too large")
    if end is None:
        return None
    from sandbox_gateway.http.sloppy import mend  # noqa: PLC0415

    try:
        head, rest = data[: end.end()], data[end.end() :]
        if head.count(b"\n") > MOST_FIELDS + 2:
            raise ValueError(f"it has over {MOST_FIELDS} fields")
        head, faults = mend(head)
        reply = _read_strictly(heads, head, rest, to_head)
    except ValueError as error:
        raise Failure(f"the upstream's reply is malformed: {error}") from None
    reply.faults, reply.closes = tuple(faults or ["a malformed framing field"]), True
    return reply


def _read_strictly(heads: Heads, head: bytes, rest: bytes, to_head: bool) -> Reply:
    first, fields = heads.read(head)
    status = _STANDARD_LINES.get(first) or (int(first[9:12]) if _STATUS_LINE(first) else 0)
    if not status or len(fields) > MOST_FIELDS:
        raise ValueError("it is not valid HTTP/1")
    reply = Reply(status, None, None)
    reply.head, reply.rest, reply.verbatim = head, rest, head[7] == ord("1")
    reply.closes = not reply.verbatim
    named: list[bytes] = []
    for line in fields:
        if line == b"Connection: keep-alive":  # In most replies, and it says nothing.
            continue
        name = _special_name(line)
        if not name or (name := name.translate(_LOWER)) not in _REPLY_SPECIAL:
            reply.kept.append(line)
            continue
        value = line[len(name) + 1 :].strip()
        if name == b"content-length":
            if not value.isdigit() or len(value) > 20:
                raise ValueError("its length is not a number")
            reply.length = int(value)
            reply.kept.append(line)
        elif name == b"transfer-encoding":
            if reply.chunked or value.lower() != b"chunked":
                raise ValueError("it has a transfer coding other than chunked")
            reply.chunked = True
        elif name != b"connection":
            reply.verbatim = False
        elif value != b"keep-alive":
            reply.verbatim = False
            named += _tokens(value)
    if named:
        dropped = set(named) - {b"content-length"}
        reply.closes |= b"close" in dropped
        reply.kept = _without(reply.kept, dropped)
    if status == 204 and (reply.length or reply.chunked):
        raise ValueError("a 204 has no body")
    if to_head or status < 200 or status == 204 or status == 304:
        reply.length, reply.chunked = 0, False
    elif reply.length is None and not reply.chunked:
        reply.closes, reply.verbatim = True, False
    elif rest and reply.length == len(rest):
        heads.skip(rest)
    return reply


class _Body:
    """llhttp, inside a chunked body. Its head says `close`, so it reads no message after it."""

    def __init__(self) -> None:
        self.done = False

    def on_message_complete(self) -> None:
        self.done = True

    def begin(self) -> HttpRequestParser:
        parser = HttpRequestParser(self)
        parser.feed_data(_CHUNKED_HEAD)
        return parser


class Chunked(_Body):
    """Decodes one chunked body. Raises ValueError if it is malformed.

    llhttp says neither where a message ended nor whether it had to be lenient. So a second, strict
    parser follows the one that reads, and takes the last block line by line.
    """

    def __init__(self, limit: int, lenient: bool = False) -> None:
        super().__init__()
        self.sloppy = False  # If so, what follows the body's end is not known.
        self.trailers: Headers = []
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append
        self._limit, self._lenient = limit, lenient
        self._overhead = self._trailer_size = 0
        self._strict = _Body()
        self._follower = self._strict.begin()
        parser = self.begin()
        # Not the switch for bare line feeds: with it, a chunk's data can lose its first byte.
        parser.set_dangerous_leniencies(lenient_spaces_after_chunk_size=lenient)
        self._parser: HttpRequestParser | None = parser
        self.trailers.clear()
        self._trailer_size = 0

    def on_header(self, name: bytes, value: bytes) -> None:
        self.trailers.append((name, value.rstrip(b" \t")))
        self._trailer_size += len(name) + len(value) + 4

    def feed(self, data: bytes) -> tuple[bytes, bytes]:
        """The body's bytes in `data`, and whatever follows the body's end."""
        assert self._parser is not None
        start, view = 0, memoryview(data)
        while start < len(data) and not self.done:
            stop = min(start + _BLOCK, len(data))
            try:
                self._parser.feed_data(view[start:stop])
            except (HttpParserError, HttpParserUpgrade) as error:
                if not self.done:
                    raise ValueError(f"bad chunked body: {error}") from None
            if self._trailer_size > self._limit or len(self.trailers) > MOST_FIELDS:
                raise ValueError("the trailers exceed network.limits.header-size, or are too many")
            while start < stop and not (self.sloppy or self._strict.done):
                step = (data.find(b"\n", start, stop) + 1 or stop) if self.done else stop
                self._follow(view[start:step])
                start = step
            if self.sloppy:
                start = stop
        body = b"".join(self._pieces)
        self._pieces.clear()
        self._overhead = 0 if body else self._overhead + start
        if self._overhead > self._limit:
            raise ValueError("chunk extensions or trailers exceed network.limits.header-size")
        if self.done:
            self._parser = None  # It refers back to this object.
        return body, data[start:]

    def _follow(self, data: memoryview) -> None:
        try:
            self._follower.feed_data(data)
        except (HttpParserError, HttpParserUpgrade) as error:
            if not self._lenient:
                raise ValueError(f"bad chunked body: {error}") from None
            self.sloppy = True


def chunk(data: bytes, end: bool, trailers: Headers | None) -> bytes:
    text = b"%x\r\n%b\r\n" % (len(data), data) if data else b""
    return b"%b0\r\n%b\r\n" % (text, lines(trailers or [])) if end else text
