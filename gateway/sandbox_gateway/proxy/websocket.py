"""WebSocket messages, read if an inspection must see them. Other sockets pass unread."""

from __future__ import annotations

from collections.abc import Callable

from wsproto.frame_protocol import CloseReason, Frame, FrameProtocol, Opcode, ParseFailed

from sandbox_gateway.http.messages import Failure, Refusal
from sandbox_gateway.proxy.inspection import Inspection
from sandbox_gateway.proxy.memory import Memory

_FRAGMENT = 1 << 20  # A longer message goes on in fragments: to write it whole would stall others.


class Messages:
    """Each message is decoded and written again, so the peer gets only what the inspection saw."""

    def __init__(self, inspection: Inspection, memory: Memory) -> None:
        self._inspection, self._memory = inspection, memory
        self._client = FrameProtocol(client=False, extensions=[])
        self._server = FrameProtocol(client=True, extensions=[])
        self._outward, self._inward = bytearray(), bytearray()
        self._in_pieces = False  # The server's message under way.

    def outward(self, data: bytes) -> bytes:
        out = bytearray()
        try:
            self._client.receive_bytes(data)
            for frame in self._client.received_frames():
                if frame.opcode.iscontrol():
                    out += _control(frame, self._server, bytes)
                else:
                    out += self._pass(frame, _payload(frame), self._outward, self._server)
        except ParseFailed as error:
            raise Refusal(f"malformed WebSocket frame: {error}", 400) from None
        return bytes(out)

    def inward(self, data: bytes) -> bytes:
        out = bytearray()
        try:
            self._server.receive_bytes(data)
            for frame in self._server.received_frames():
                if frame.opcode.iscontrol():
                    out += _control(frame, self._client, self._inspection.server_control)
                else:
                    out += self._pass(frame, self._filter(frame), self._inward, self._client)
        except ParseFailed as error:
            raise Failure(f"the upstream sent a malformed WebSocket frame: {error}") from None
        return bytes(out)

    def release(self) -> None:
        self._empty(self._outward)
        self._empty(self._inward)

    def _filter(self, frame: Frame) -> bytes:
        inspection, payload = self._inspection, _payload(frame)
        begun, self._in_pieces = self._in_pieces, not frame.message_finished
        if self._in_pieces:
            return inspection.reply_data(payload)
        if begun:
            return inspection.reply_data(payload) + inspection.reply_end([])
        return inspection.server_message(payload)

    def _pass(self, frame: Frame, piece: bytes, message: bytearray, sink: FrameProtocol) -> bytes:
        message += piece
        self._memory.charge(len(piece), len(message), "a WebSocket message")
        if not frame.message_finished and len(message) < _FRAGMENT:
            return b""
        data = self._empty(message)
        payload = data.decode(errors="replace") if frame.opcode == Opcode.TEXT else data
        return bytes(sink.send_data(payload, frame.message_finished))

    def _empty(self, message: bytearray) -> bytes:
        whole = bytes(message)
        self._memory.inspected -= len(whole)
        message.clear()
        return whole


def _payload(frame: Frame) -> bytes:
    payload = frame.payload
    assert not isinstance(payload, tuple)
    return payload.encode() if isinstance(payload, str) else bytes(payload)


def _control(frame: Frame, sink: FrameProtocol, through: Callable[[bytes], bytes]) -> bytearray:
    if not isinstance(frame.payload, tuple):
        send = sink.ping if frame.opcode == Opcode.PING else sink.pong
        return send(through(_payload(frame))[:125])
    code, reason = frame.payload
    if code == CloseReason.NO_STATUS_RCVD:
        return sink.close()
    return sink.close(code, through(reason.encode()).decode(errors="ignore"))
