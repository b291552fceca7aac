"""The seam through which all that a sandbox sends passes before it leaves.

`Claims.outflow` gives an exchange or a tunnel an `Outflow`, or None, which costs nothing. It shows
each part to each `Check` in turn, and only what the last one returns is sent:

    head      once, whole: the request line and fields as the sandbox wrote them, with no key of
              ours; for a tunnel, `host:port`. It comes before inspection and before any look-up.
    body      in pieces, unchunked, in its Content-Encoding, as an inspection has left it.
    trailers  whole, as lines, after the body's end and before that end is sent.
    message   a WebSocket's, unmasked and never compressed. A long one comes in pieces.
    control   the payload of a ping, pong or close, whole. It may come inside a message.
    stream    a tunnel's bytes.

A check can do three things beside letting bytes pass:

    hold back  return less of a body, message or stream than it got, and the rest by its `end`.
    delay      return an awaitable of its answer. Order is kept, and the client is paused.
    refuse     raise Refusal, at once or from the awaitable. Nothing more is sent.

While checks answer at once, no task is made. A request that is tried again starts from its head
with new checks, since it leaves a second time.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Generator
from typing import TYPE_CHECKING, Literal, Protocol

from sandbox_gateway.http.framing import Fields, lines
from sandbox_gateway.http.messages import Headers, Refusal, Request
from sandbox_gateway.link.events import Event

if TYPE_CHECKING:
    from sandbox_gateway.proxy.frames import Frames

Part = Literal["head", "body", "trailers", "message", "control", "stream"]
_Steps = Generator[Awaitable[bytes], bytes, bytes]  # Yields what it waits for; returns its bytes.
_SLICE = 4096  # Of a WebSocket: under 700 frames, after which other connections go first.
_EXTENSIONS = b"sec-websocket-extensions"


class Check:
    """Sees one attempt at one request, or one tunnel. The defaults let everything through."""

    def see(self, part: Part, data: bytes, end: bool) -> bytes | Awaitable[bytes]:
        """What may leave now. `end`: this part is complete, and `data` may be empty.

        A head, trailers and a control frame go whole or not at all, so their answer is not used.
        """
        return data

    def close(self) -> Event:
        """Called once, however it ends. Returns fields for the audit event."""
        return {}


class Sink(Protocol):
    def let_out(self, data: bytes, end: bool) -> None:
        """Send this on. It follows each `add` at once, if only with nothing, and each delay."""

    def reconsider(self) -> None:
        """`behind` has changed."""

    def refuse(self, refusal: Refusal) -> None: ...


class Outflow:
    _sink: Sink

    def __init__(self, checks: Callable[[], list[Check]]) -> None:
        self._make = checks
        self._checks: list[Check] = []
        self._work: deque[tuple[_Steps, bool]] = deque()
        self._waiting: asyncio.Future[bytes] | None = None
        self._frames: Frames | None = None
        self._part: Part = "stream"
        self._head = b""
        self._learnt: Event = {}
        self.behind = False  # Something is delayed, so the sender must pause.

    def begin_request(self, sink: Sink, request: Request, fields: Fields, authority: bytes) -> None:
        if not self._head:
            target = f"{request.path}?{request.query}" if request.query else request.path
            line = f"{request.method} {target} HTTP/1.1".encode()
            self._head = b"\r\n".join([line, b"Host: " + authority, *fields.kept, b"", b""])
        self._part = "body"
        if request.method == "WS":
            from sandbox_gateway.proxy.frames import Frames  # noqa: PLC0415

            self._frames = Frames()
            fields.kept = [x for x in fields.kept if x.partition(b":")[0].lower() != _EXTENSIONS]
            request.headers[:] = [field for field in request.headers if field[0] != _EXTENSIONS]
        self.begin(sink, self._head)

    def begin(self, sink: Sink, head: bytes) -> None:
        """Check a head. Nothing may be dialled until `cleared` returns, or `behind` is false."""
        self.close()
        self._sink, self._checks = sink, self._make()
        self._start(self._whole("head", head), False)

    async def cleared(self) -> None:
        """After a refusal this returns too, but the sink has been told first."""
        while self._waiting is not None:
            await asyncio.wait([self._waiting])

    def add(self, data: bytes, end: bool, trailers: Headers | None = None) -> None:
        if self._frames is not None:
            self._start(self._messages(self._frames, data), end)
        else:
            self._start(self._piece(data, end, trailers), end)

    def close(self) -> Event:
        if self._waiting is not None:
            self._waiting.cancel()
        self._waiting, self.behind = None, False
        self._work.clear()
        checks, self._checks = self._checks, []
        for check in checks:
            self._learnt |= check.close()
        return self._learnt

    def _through(self, part: Part, data: bytes, end: bool) -> _Steps:
        for check in self._checks:
            answer = check.see(part, data, end)
            data = answer if isinstance(answer, bytes) else (yield answer)
        return data

    def _whole(self, part: Part, data: bytes) -> _Steps:
        for check in self._checks:
            if not isinstance(answer := check.see(part, data, True), bytes):
                yield answer
        return b""

    def _piece(self, data: bytes, end: bool, trailers: Headers | None) -> _Steps:
        data = yield from self._through(self._part, data, end)
        if end and trailers:
            yield from self._whole("trailers", lines(trailers))
        return data

    def _messages(self, frames: Frames, data: bytes) -> _Steps:
        count = 0
        for start in range(0, len(data), _SLICE):
            for piece in frames.read(data[start : start + _SLICE]):
                if piece.control:
                    yield from self._whole("control", piece.data)
                    frames.write(piece, piece.data)
                else:
                    frames.write(piece, (yield from self._through("message", *piece[:2])))
                if (count := count + 1) % 256 == 0:
                    yield asyncio.sleep(0, b"")
        return frames.take()

    def _start(self, steps: _Steps, end: bool) -> None:
        self._work.append((steps, end))
        if self._waiting is None:
            self._run(None)

    def _run(self, answered: asyncio.Future[bytes] | None) -> None:
        if answered is not self._waiting:  # Closed meanwhile.
            if answered is not None and not answered.cancelled():
                answered.exception()
            return
        self._waiting = None
        out, end, work = b"", False, self._work
        try:
            while work and self._waiting is None:
                steps, last = work[0]
                try:
                    awaited = steps.send(answered.result()) if answered else next(steps)
                except StopIteration as finished:
                    out, end, answered = out + finished.value, last, None
                    work.popleft()
                else:
                    self._waiting = asyncio.ensure_future(awaited)
                    self._waiting.add_done_callback(self._run)
                    if self._frames is not None:  # It may be waiting for the answer to one.
                        out += self._frames.take()
        except Refusal as refusal:
            self._sink.refuse(refusal)
            return
        except Exception:
            self._sink.refuse(Refusal("the gateway failed on this request", 500, violation=False))
            raise
        was_behind, self.behind = self.behind, self._waiting is not None
        self._sink.let_out(out, end)
        if self.behind != was_behind:
            self._sink.reconsider()
