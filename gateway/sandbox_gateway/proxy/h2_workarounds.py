"""All that reaches past the public interface of h2. test_libraries.py fails if that changes."""

from typing import Any

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from hpack import Encoder


class _Plain(Encoder):
    """The library's Huffman coder takes time by the square of a field's length."""

    def encode(self, headers: Any, huffman: bool = False) -> bytes:
        return super().encode(headers, huffman)


class Machine(H2Connection):
    def __init__(self, config: H2Configuration) -> None:
        super().__init__(config)
        self.encoder = _Plain()

    def _receive_goaway_frame(self, frame: Any) -> tuple[list[Any], list[events.Event]]:
        """The library would close at once, but streams up to the named one go on (RFC 9113 6.8)."""
        event = events.ConnectionTerminated()
        event.error_code, event.last_stream_id = frame.error_code, frame.last_stream_id
        return [], [event]


def leave_length_unchecked(machine: H2Connection, stream_id: int) -> None:
    """The library would drop the whole connection when a client, told no, stops short."""
    if (state := machine.streams.get(stream_id)) is not None:
        state._expected_content_length = None
