"""Decode a chunked body, of a request or of a reply."""

from typing import Final

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser

from sandbox_gateway.http.framing import END, MOST_FIELDS
from sandbox_gateway.http.messages import Headers

_BLOCK: Final = 16 * 1024
_CHUNKED_HEAD: Final = b"POST / HTTP/1.1\r\nConnection: close\r\nTransfer-Encoding: chunked" + END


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
