"""Inflates what is compressed in a body, wherever it starts: gzip, zip's entries, and zlib."""

import struct
import zlib
from collections.abc import Iterator

STEP = 64 << 10
_GZIP, _ZIP = b"\x1f\x8b\x08", b"PK\x03\x04"
_ZLIB = (b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda")  # RFC 1950, with the usual window.
_ZIP_HEAD = struct.Struct("<8xH16xHH")  # Its method, and the lengths of the two fields after it.
_DEFLATED = 8


class Unpacker:
    """zlib's mark is too short to seek in every body, so `packed` says that this is a git pack.

    `coding` is the window of a Content-Encoding, as zlib takes it. Such a body starts at once.
    """

    def __init__(self, coding: int = 0, packed: bool = False) -> None:
        self._marks = _ZLIB if packed else (_GZIP, _ZIP)
        self._stream = zlib.decompressobj(coding) if coding else None
        self._declared = bool(coding)
        self._kept = b""  # It may be the start of a mark, or of a zip entry's head.
        self._skip = 0
        self.broken = False  # The body does not match its Content-Encoding.

    def feed(self, data: bytes) -> Iterator[bytes]:
        """Each piece, empty or not, took a short time to make."""
        data, self._kept = self._kept + data, b""
        at, ahead = 0, dict.fromkeys(self._marks, -1)
        while at < len(data):
            skipped = min(self._skip, len(data) - at)
            at, self._skip = at + skipped, self._skip - skipped
            if self._stream is None:
                at = self._seek(data, at, ahead)
                yield b""
                continue
            stream, rest = self._stream, data[at:]
            try:
                while plain := stream.decompress(rest, STEP):
                    yield plain
                    rest = stream.unconsumed_tail
                    if stream.eof:
                        break
            except zlib.error:  # Most often, bytes that only looked like a mark.
                self.broken |= self._declared
                self._stream, self._declared, at = None, False, at + 1
                continue
            at = len(data) - len(stream.unused_data)
            if stream.eof:
                self._stream, self._declared = None, False

    def _seek(self, data: bytes, at: int, ahead: dict[bytes, int]) -> int:
        """Open the next stream, and return where to go on. `ahead` saves searching twice."""
        for mark, place in ahead.items():
            if place < at:
                ahead[mark] = place if (place := data.find(mark, at)) >= 0 else len(data)
        mark = min(ahead, key=ahead.__getitem__)
        start = ahead[mark]
        if start == len(data):
            self._kept = data[max(at, len(data) - len(_ZIP) + 1) :]
            return len(data)
        if mark != _ZIP:
            self._stream = zlib.decompressobj(31 if mark == _GZIP else 15)
            return start
        if start + _ZIP_HEAD.size > len(data):
            self._kept = data[start:]
            return len(data)
        method, name, extra = _ZIP_HEAD.unpack_from(data, start)
        if method != _DEFLATED:
            return start + len(_ZIP)
        self._stream, self._skip = zlib.decompressobj(-15), name + extra
        return start + _ZIP_HEAD.size
