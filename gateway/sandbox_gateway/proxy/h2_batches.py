"""Cut an HTTP/2 peer's bytes into batches that are each quick to parse and act on.

The engine takes all that it is given, and one read can hold seconds of work: a byte of a head can
stand for a field of 4 KiB. This looks only at how each frame begins, and changes nothing.
"""

from typing import Final

from ngh2 import ErrorCode

_PREFACE: Final = 24  # RFC 9113 section 3.4.
_DATA: Final = 0
_HEADERS: Final = 1
_PRIORITY: Final = 2
_RST_STREAM: Final = 3
_PUSH_PROMISE: Final = 5
_CONTINUATION: Final = 9
_END_STREAM: Final = 1
_FRAMES: Final = 64
_HEAD_BYTES: Final = 4096
_REMEMBERED: Final = 1024


class Breach(Exception):
    """The connection must end, with `code`."""

    def __init__(self, why: str, code: int) -> None:
        super().__init__(why)
        self.why, self.code = why, code


class Batches:
    def __init__(self, of_client: bool, largest_head: int) -> None:
        self._of_client = of_client
        self._left = _PREFACE if of_client else 0  # Of a frame that has begun.
        self._largest_head, self._head = largest_head, 0
        self._sending: set[int] = set()  # Streams above `_floor` that the client has not ended.
        self._floor = self._highest = 0
        self.frames = 0  # A count, for the owner to reset.
        self.late = 0  # A stream that has had data after its end, for the owner to reset.

    def end(self, data: bytes, at: int) -> int:
        """Where the batch that starts at `at` ends. It is empty if more bytes must come first."""
        size, frames, heads = len(data), 0, 0
        at += self._left
        while at + 9 <= size and frames < _FRAMES and heads < _HEAD_BYTES:
            length, kind = data[at] * 65536 + data[at + 1] * 256 + data[at + 2], data[at + 3]
            if kind == _PRIORITY and length == 5:
                if at + 14 > size:
                    break
                if _stream_at(data, at + 5) in (0, _stream_at(data, at + 9)):
                    raise Breach("a PRIORITY frame is not valid", ErrorCode.PROTOCOL_ERROR)
            elif kind == _HEADERS or kind == _CONTINUATION or kind == _PUSH_PROMISE:
                self._head = length + (self._head if kind == _CONTINUATION else 0)
                if self._head > self._largest_head:
                    raise Breach(
                        "DenialOfService: a head is too large", ErrorCode.ENHANCE_YOUR_CALM
                    )
                heads += length
            if self._of_client and (kind == _DATA or kind == _HEADERS or kind == _RST_STREAM):
                ends = kind == _RST_STREAM or data[at + 4] & _END_STREAM != 0
                self._follow(_stream_at(data, at + 5), kind, ends)
            frames += 1
            at += 9 + length
        self.frames += frames
        self._left = max(0, at - size)
        return min(at, size)

    def _follow(self, stream: int, kind: int, ends: bool) -> None:
        """The engine forgets a closed stream, and drops its frames without a word. RFC 9113
        section 5.1 has errors for those that come after the client's own end.
        """
        if stream > self._highest:
            if kind == _HEADERS:
                if len(self._sending) >= _REMEMBERED:  # One that we reset may never be ended.
                    self._floor, self._sending = self._highest, set()
                self._highest = stream
                if not ends:
                    self._sending.add(stream)
        elif stream in self._sending:
            if ends:
                self._sending.remove(stream)
        elif stream > self._floor and kind == _DATA:
            self.late = stream
        elif stream > self._floor and kind == _HEADERS:
            raise Breach("a head came on a closed stream", ErrorCode.STREAM_CLOSED)


def _stream_at(data: bytes, at: int) -> int:
    return ((data[at] % 128 * 256 + data[at + 1]) * 256 + data[at + 2]) * 256 + data[at + 3]
