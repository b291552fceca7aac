"""Responses over a WebSocket. Each `response.create` is checked and charged as its POST would be.

Calls go one at a time, whatever their lanes: the next waits for the end of the one before. So
every event belongs to the call under way, and no client can pass one's usage off as another's.
"""

from __future__ import annotations

import asyncio
import json
import re
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, cast

from wsproto.frame_protocol import CloseReason, FrameProtocol

from sandbox_gateway.http.answers import answer
from sandbox_gateway.http.messages import Refusal, Request
from sandbox_gateway.inspect import envelope, off_loop
from sandbox_gateway.inspect.document import fields, parse, quote, weight
from sandbox_gateway.inspect.inference import Account, Call
from sandbox_gateway.link.events import Event
from sandbox_gateway.proxy.inspection import Body, Held
from sandbox_gateway.proxy.outflow import Check, Part
from sandbox_policy.sealed import Backend

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from sandbox_gateway.proxy.forwarding import Forwarded

_HANDSHAKE = (b"sec-websocket-key", b"sec-websocket-version")  # A protocol's name can be a key.
_FIRST_TYPE = re.compile(rb'\s*\{\s*"type"\s*:\s*"([\w.]+)"')
_ENDS = ("response.completed", "response.failed", "response.incomplete")


class Handshake(Call):
    """The upgrade itself, which gets the key and costs nothing."""

    def __init__(
        self, backends: list[Backend], account: Account, limit: int, socket: Socket
    ) -> None:
        super().__init__(backends, None, account, limit)
        self.socket = socket

    async def check(self, request: Request, body: Body) -> None:
        kept = [field for field in request.headers if field[0] in _HANDSHAKE]
        envelope.trim(request, self._backends, True)
        request.headers.extend(kept)

    async def reserve(self, body: Body) -> None:
        pass

    def add_key(self, request: Request, secret: bytes) -> None:
        self.socket.new_call().add_key(request, secret)

    def reply_data(self, data: bytes) -> bytes:
        self.socket.server_data(data, False)
        return data

    def reply_end(self) -> bytes:
        self.socket.server_data(b"", True)
        return b""


class Socket(Check):
    _exchange: Forwarded

    def __init__(self, new_call: Callable[[], Call], thread: Executor) -> None:
        self.new_call, self._thread = new_call, thread
        self._outward, self._inward = bytearray(), bytearray()
        self._charged = 0
        self._call: Call | None = None
        self._has_begun = False
        self._is_free = asyncio.Event()
        self._is_free.set()

    def join(self, exchange: object) -> None:
        self._exchange = cast("Forwarded", exchange)

    def see(self, part: Part, data: bytes, end: bool) -> bytes | Awaitable[bytes]:
        if part != "message":
            return data
        self._outward += data
        self._charged += len(data)
        self._exchange.pipeline.memory.charge(len(data), len(self._outward), "a WebSocket message")
        if not end:
            return b""
        message, self._outward = Held(bytes(self._outward)), bytearray()
        return self._admit(message)

    async def _admit(self, message: Held) -> bytes:
        off_loop.thread.set(self._thread)
        asked, call = self._exchange.request, self.new_call()
        request = Request("POST", asked.scheme, asked.host, asked.port, asked.path, "", [])
        try:
            await self._is_free.wait()  # It may name that call's reply.
            await off_loop.by_size(weight(message.data), require_create, message.data)
            await call.check(request, message)
            await call.reserve(message)
        except Refusal as refusal:
            call.close(False)
            refusal.body, refusal.event["domain"] = None, "inference"
            self._tell(refusal)
            self._exchange.refuse(refusal)  # At once, or the client may leave before it is logged.
            raise
        except BaseException:
            call.close(False)
            raise
        finally:
            self._release()
        self._call, self._has_begun = call, False
        self._is_free.clear()
        return message.data

    def _tell(self, refusal: Refusal) -> None:
        """As the API's own error event, since the socket is about to be cut."""
        event: Event = {"domain": "inference", "method": "WS", "url": self._exchange.request.url}
        error = json.loads(answer(refusal, event, [])[1])["error"]
        error["code"] = "sandbox_gateway"
        text = json.dumps({"type": "error", "status": refusal.status, "error": error})
        frames = FrameProtocol(client=False, extensions=[])
        last = frames.send_data(text) + frames.close(CloseReason.POLICY_VIOLATION)
        self._exchange.client.send_data(bytes(last), False, None)

    def server_data(self, data: bytes, end: bool) -> None:
        if self._call is None:
            return
        self._inward += data[: self._exchange.pipeline.limits.body - len(self._inward)]
        if not end:
            return
        message, self._inward = bytes(self._inward), bytearray()
        kind = _type_of(message)
        if kind == "response.created" and not self._has_begun:
            self._has_begun = True
            self._call.reply_head(200)
        if self._has_begun:
            self._call.reply_data(b"data: %b\n" % message.replace(b"\n", b" "))
        elif kind == "error":  # It was turned away, so no model ran.
            self._call.reply_head(400)
        if kind == "error" or (self._has_begun and kind in _ENDS):
            self._call.reply_end()
            self._finish()

    def _finish(self) -> None:
        call, self._call = self._call, None
        self._is_free.set()
        if call is None:
            return
        event: Event = {
            "kind": "request",
            "domain": "inference",
            "decision": "allow",
            "reason": "a call on an open WebSocket",
            "method": "WS",
            "url": self._exchange.request.url,
        }
        if call.altered:
            event["altered"] = call.altered
        self._exchange.pipeline.verdicts.record(event | call.close(True))

    def _release(self) -> None:
        if self._charged:
            self._exchange.pipeline.memory.inspected -= self._charged
            self._charged = 0

    def close(self) -> Event:
        self._release()
        self._finish()
        return {}


def require_create(data: bytes) -> None:
    """The API's other events add input, or start a reply, outside any call that is charged."""
    document = parse(data)
    kind = document.get("type") if isinstance(document, dict) and fields(document) else None
    if kind != "response.create":
        raise Refusal(f"only response.create can be budgeted, and this event is {quote(kind)}")


def _type_of(message: bytes) -> object:
    if match := _FIRST_TYPE.match(message):
        return match[1].decode()
    try:
        return json.loads(message)["type"]
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
