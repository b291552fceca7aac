"""Content codings. A body that is to be read is decoded within a cap or refused, never skipped."""

import zlib
from collections.abc import Callable

from sandbox_gateway.http.messages import Headers, Refusal

_WINDOW = {b"gzip": 31, b"x-gzip": 31, b"deflate": 15}
Refuse = Callable[[str], Refusal]  # Given text that continues "the body ...".


class Decoder:
    """Inflates one body, piece by piece; no piece may grow past `limit` bytes."""

    def __init__(self, window: int, limit: int, refuse: Refuse) -> None:
        self._stream, self._limit, self._refuse = zlib.decompressobj(window), limit, refuse
        self._started = False

    def feed(self, data: bytes) -> bytes:
        self._started |= bool(data)
        try:
            plain = self._stream.decompress(data, self._limit + 1)
        except zlib.error:
            raise self._refuse("does not match its Content-Encoding") from None
        if len(plain) > self._limit:
            raise self._refuse(f"inflates past {self._limit} bytes (network.limits.body)")
        if self._stream.unused_data:  # Some readers would take a second gzip member, some not.
            raise self._refuse("goes on after the end of its compressed data")
        return plain

    def end(self) -> None:
        if self._started and not self._stream.eof:
            raise self._refuse("ends in the middle of its compressed data")


def take_decoder(headers: Headers, limit: int, refuse: Refuse) -> Decoder | None:
    """Remove Content-Encoding from `headers` and return what undoes it, if anything must."""
    coding = b",".join(value for name, value in headers if name == b"content-encoding")
    coding = coding.strip().lower()
    if coding in (b"", b"identity"):
        return None
    if coding not in _WINDOW:
        raise refuse("has a Content-Encoding other than gzip or deflate")
    headers[:] = [field for field in headers if field[0] != b"content-encoding"]
    return Decoder(_WINDOW[coding], limit, refuse)
