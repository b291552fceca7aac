"""What a client sends on a WebSocket, as pieces for an outflow, and those pieces as frames again.

The masks and the fragments are then the gateway's, so only what a check saw can leave.
"""

import codecs
from collections.abc import Iterator
from typing import NamedTuple

from wsproto.frame_protocol import CloseReason, Frame, FrameProtocol, Opcode, ParseFailed

from sandbox_gateway.http.messages import Refusal

_FRAGMENT = 128 << 10  # A longer message goes on in fragments.


class Piece(NamedTuple):
    data: bytes
    end: bool
    control: bool
    frame: Frame


class Frames:
    def __init__(self) -> None:
        self._client = FrameProtocol(client=False, extensions=[])
        self._server = FrameProtocol(client=True, extensions=[])
        self._text = codecs.getincrementaldecoder("utf-8")()  # A check may cut a character.
        self._message, self._out = bytearray(), bytearray()

    def read(self, data: bytes) -> Iterator[Piece]:
        self._client.receive_bytes(data)
        try:
            for frame in self._client.received_frames():
                payload = frame.payload[1] if isinstance(frame.payload, tuple) else frame.payload
                data = payload.encode() if isinstance(payload, str) else bytes(payload)
                if frame.opcode.iscontrol():
                    yield Piece(data, True, True, frame)
                    continue
                self._message += data
                if frame.message_finished or len(self._message) >= _FRAGMENT:
                    data, self._message = bytes(self._message), bytearray()
                    yield Piece(data, frame.message_finished, False, frame)
        except ParseFailed as error:
            raise Refusal(f"malformed WebSocket frame: {error}", 400) from None

    def write(self, piece: Piece, data: bytes) -> None:
        """`data` is what may leave of `piece`."""
        frame, server = piece.frame, self._server
        if isinstance(frame.payload, tuple):
            silent = frame.payload[0] == CloseReason.NO_STATUS_RCVD
            self._out += server.close() if silent else server.close(*frame.payload)
        elif piece.control:
            self._out += (server.ping if frame.opcode == Opcode.PING else server.pong)(data)
        elif data or piece.end:
            payload = self._text.decode(data, piece.end) if frame.opcode == Opcode.TEXT else data
            self._out += server.send_data(payload, piece.end)

    def take(self) -> bytes:
        out, self._out = bytes(self._out), bytearray()
        return out
