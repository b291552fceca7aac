"""AWS event streams: a frame is two lengths, their CRC, headers, a payload and the whole's CRC.

botocore reads them but cannot write one, and a Bedrock API key needs no library.
"""

from collections.abc import Callable
from zlib import crc32

from sandbox_gateway.http.messages import Refusal

_PRELUDE, _CRC = 12, 4
_LARGEST = 25 << 20  # As botocore has it.


class Frames:
    def __init__(self) -> None:
        self.pending = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        """The frames that `data` completes."""
        pending, frames = self.pending, []
        pending += data
        while len(pending) >= _PRELUDE:
            size = int.from_bytes(pending[:4])
            is_sound = crc32(pending[:8]).to_bytes(4) == pending[8:_PRELUDE]
            if not (is_sound and _PRELUDE + _CRC <= size <= _LARGEST):
                raise _malformed()
            if len(pending) < size:
                break
            frames.append(bytes(pending[:size]))
            del pending[:size]
        return frames


def parts(frame: bytes) -> tuple[bytes, bytes]:
    """Its headers, undecoded, and its payload."""
    end = _PRELUDE + int.from_bytes(frame[4:8])
    return frame[_PRELUDE:end], frame[end:-_CRC]


class FrameScrubber:
    """Masks frame by frame, so that none waits for the next, and mends a changed one's CRC."""

    def __init__(self, mask: Callable[[bytes], bytes]) -> None:
        self._mask, self._frames = mask, Frames()

    def feed(self, data: bytes) -> bytes:
        return b"".join(map(self._masked, self._frames.feed(data)))

    def end(self) -> bytes:
        if self._frames.pending:
            raise _malformed()
        return b""

    def _masked(self, frame: bytes) -> bytes:
        original = frame[_PRELUDE:-_CRC]
        if (inner := self._mask(original)) == original:
            return frame
        start = frame[:_PRELUDE] + inner
        return start + crc32(start).to_bytes(_CRC)


def _malformed() -> Refusal:
    reason = "the upstream's event stream is malformed, so it cannot be checked"
    return Refusal(reason, 502, violation=False)
