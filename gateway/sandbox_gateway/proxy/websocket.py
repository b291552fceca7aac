"""WebSocket messages, read whole if an inspection must see them. Other sockets pass unread."""

from __future__ import annotations

from collections.abc import Callable

from wsproto.frame_protocol import CloseReason, FrameProtocol, Opcode, ParseFailed

from sandbox_gateway.http.messages import Failure, Refusal
from sandbox_gateway.proxy.inspection import Inspection
from sandbox_gateway.proxy.memory import Memory


class Messages:
    """Each message is decoded and written again, so the peer gets only what the inspection saw."""

    def __init__(self, inspection: Inspection, memory: Memory) -> None:
        self._inspection, self._memory = inspection, memory
        self._client = FrameProtocol(client=False, extensions=[])
        self._server = FrameProtocol(client=True, extensions=[])
        self._outward, self._inward = bytearray(), bytearray()

    def outward(self, data: bytes) -> bytes:
        try:
            return self._pass(data, self._client, self._server, self._outward, self._check)
        except ParseFailed as error:
            raise Refusal(f"malformed WebSocket frame: {error}", 400) from None

    def inward(self, data: bytes) -> bytes:
        try:
            return self._pass(data, self._server, self._client, self._inward, self._filter)
        except ParseFailed as error:
            raise Failure(f"the upstream sent a malformed WebSocket frame: {error}") from None

    def release(self) -> None:
        self._empty(self._outward)
        self._empty(self._inward)

    def _check(self, payload: bytes, control: bool) -> bytes:
        if not control:
            self._inspection.client_message(payload)
        return payload

    def _filter(self, payload: bytes, control: bool) -> bytes:
        return self._inspection.server_message(payload)

    def _pass(
        self,
        data: bytes,
        source: FrameProtocol,
        sink: FrameProtocol,
        message: bytearray,
        through: Callable[[bytes, bool], bytes],
    ) -> bytes:
        out = bytearray()
        source.receive_bytes(data)
        for frame in source.received_frames():
            payload = frame.payload
            if isinstance(payload, tuple):
                code, reason = payload
                if code == CloseReason.NO_STATUS_RCVD:
                    out += sink.close()
                else:
                    out += sink.close(code, through(reason.encode(), True).decode(errors="ignore"))
                continue
            payload = payload.encode() if isinstance(payload, str) else bytes(payload)
            if frame.opcode.iscontrol():
                send = sink.ping if frame.opcode == Opcode.PING else sink.pong
                out += send(through(payload, True)[:125])
                continue
            message += payload
            self._memory.charge(len(payload), len(message), "a WebSocket message")
            if frame.message_finished:
                whole = through(self._empty(message), False)
                text = frame.opcode == Opcode.TEXT
                out += sink.send_data(whole.decode(errors="replace") if text else whole)
        return bytes(out)

    def _empty(self, message: bytearray) -> bytes:
        whole = bytes(message)
        self._memory.inspected -= len(whole)
        message.clear()
        return whole
