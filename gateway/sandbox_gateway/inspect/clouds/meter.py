"""Reads token counts out of Bedrock's replies, by restating them as Anthropic's events."""

import base64
import contextlib
import json
from typing import Any

from sandbox_gateway.inspect.clouds import eventstream
from sandbox_gateway.inspect.usage import Meter

_CONVERSE = {
    "inputTokens": "input_tokens",
    "outputTokens": "output_tokens",
    "cacheReadInputTokens": "cache_read_input_tokens",
    "cacheWriteInputTokens": "cache_creation_input_tokens",
}
_FAILED = b":message-type\x07\x00\x09exception", b":message-type\x07\x00\x05error"
_LONGEST_EVENT = 256 << 10  # None that has counts is as long.


class BedrockMeter(Meter):
    def __init__(self, limit: int) -> None:
        super().__init__("anthropic", limit)
        self._frames: eventstream.Frames | None = None

    def feed(self, data: bytes) -> bytes:
        if self._frames is None:
            if self.size or not data.startswith((b"\0", b"\1")):  # How a frame's length starts.
                return super().feed(data)
            self._frames = eventstream.Frames()
        for frame in self._frames.feed(data):
            headers, payload = eventstream.parts(frame)
            self.failed |= any(kind in headers for kind in _FAILED)
            if len(payload) <= _LONGEST_EVENT:
                super().feed(b"data: %b\n" % _unwrapped(payload).replace(b"\n", b" "))
        return data

    def _read(self, text: bytearray) -> list[dict[str, Any]]:
        events = super()._read(text)
        for usage in (event.get("usage") for event in events):
            if isinstance(usage, dict) and "inputTokens" in usage:
                restated = {ours: usage.get(theirs) for theirs, ours in _CONVERSE.items()}
                self._anthropic_event({"usage": restated})
        return events


def _unwrapped(payload: bytes) -> bytes:
    """InvokeModel's frames have the model's own event in base64, and Converse's are plain."""
    with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
        return base64.b64decode(json.loads(payload)["bytes"])
    return payload
