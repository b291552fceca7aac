"""`age=` on anything but a download: the reply is held, and must be JSON."""

import asyncio
import time
from concurrent.futures import Executor

from sandbox_gateway.http.framing import Reply
from sandbox_gateway.http.messages import Headers, Refusal
from sandbox_gateway.inspect import off_loop
from sandbox_gateway.inspect.coding import Decoder, take_decoder
from sandbox_gateway.inspect.packages.dates import Calendar
from sandbox_gateway.inspect.packages.hiding import SIMPLE, hide, unreadable
from sandbox_gateway.inspect.packages.own import OwnRequest
from sandbox_gateway.link.events import Event
from sandbox_gateway.proxy.forwarding import Forwarded
from sandbox_policy.options import format_age
from sandbox_policy.packages import location

# Only these forms have dates: not PEP 503's HTML, nor npm's abbreviated packument.
ASKED = [(b"accept", SIMPLE + b", application/json;q=0.9"), (b"accept-encoding", b"gzip")]
# They describe the upstream's bytes, or would let a cache keep releases hidden after their time.
_STALE = frozenset(
    b"accept-ranges age cache-control content-digest content-length content-md5 content-type "
    b"digest etag expires last-modified repr-digest".split()
)
_GROWTH = 3  # Times `limits.body`, inflated. With its compressed form, that is all of `Memory`.
_NAMED = 5


class Listing:
    def __init__(
        self,
        exchange: Forwarded,
        age: int,
        calendar: Calendar,
        turn: asyncio.Lock,
        thread: Executor,
    ) -> None:
        self._exchange, self._age, self._calendar = exchange, age, calendar
        self._turn, self._thread = turn, thread
        self._memory = exchange.pipeline.memory
        self._own = isinstance(exchange.client, OwnRequest)
        self._reads_json = b"json" in (exchange.request.header(b"accept") or b"")
        self._headers: Headers = []
        self._kind = b""
        self._decoder: Decoder | None = None
        self._pieces: list[bytes] | None = None  # While the reply is held.
        self._task: asyncio.Task[None] | None = None
        self._status = self._received = self._charged = 0
        self.hidden: list[str] = []

    def takes(self, reply: Reply | None, data: bytes, end: bool) -> bool:
        if self._task is not None or (self._pieces is None and not self._is_held(reply)):
            return False
        if end:
            self._exchange.upstream = None  # It may serve another request by now.
        try:
            self._add(reply, data, end)
        except Refusal as refusal:
            self._exchange.refuse(refusal)
        return True

    def _is_held(self, reply: Reply | None) -> bool:
        return reply is not None and reply.status < 300 and reply.length != 0

    def _add(self, reply: Reply | None, data: bytes, end: bool) -> None:
        if reply is not None:
            self._headers = [(name.lower(), value) for name, value in reply.headers]
            kind = dict(self._headers).get(b"content-type", b"")
            self._kind = kind.partition(b";")[0].strip().lower()
            if not self._kind.endswith(b"json"):
                raise unreadable("it is neither a wheel, an sdist, an npm tarball nor a JSON index")
            most = _GROWTH * self._exchange.pipeline.limits.body
            self._decoder = take_decoder(self._headers, most, lambda why: unreadable(f"it {why}"))
            self._pieces, self._status = [], reply.status
        assert self._pieces is not None
        self._pieces.append(data)
        self._received += len(data)
        self._charge(len(data), self._received)
        if end:
            self._task = asyncio.create_task(self._pass_on(self._pieces))

    def _charge(self, more: int, size: int) -> None:
        self._charged += more
        self._memory.charge(more, size, "the index")

    async def _pass_on(self, pieces: list[bytes]) -> None:
        off_loop.thread.set(self._thread)
        try:
            async with self._turn:  # So that one index at a time is inflated and parsed.
                body = await self._shown(pieces)
            self._charge(len(body) - self._charged, 0)
        except Refusal as refusal:
            self._exchange.refuse(refusal)
            return
        except Exception:
            self._exchange.refuse(Refusal("the gateway failed on this index", 500, violation=False))
            raise
        headers = [field for field in self._headers if field[0] not in _STALE]
        headers += [(b"content-type", self._kind), (b"cache-control", b"no-store")]
        headers.append((b"content-length", b"%d" % len(body)))
        self._exchange.reply_head(Reply(self._status, headers, len(body)), body, True, None)

    async def _shown(self, pieces: list[bytes]) -> bytes:
        request = self._exchange.request
        body = await off_loop.in_thread(self._inflate, pieces)
        html = self._kind == SIMPLE and not (self._reads_json or self._own)
        job = body, request.url, self._kind, html, time.time() - self._age
        shown = await off_loop.by_size(len(body), hide, *job)
        if request.method == "GET" and not request.query:
            self._calendar.learn(location(request.url), shown.dates)
        if self._own:
            return b""
        self.hidden = shown.hidden
        if html:
            self._kind = b"text/html; charset=utf-8"
        return body if shown.body is None else shown.body

    def _inflate(self, pieces: list[bytes]) -> bytes:
        body = b"".join(pieces)
        pieces.clear()
        if self._decoder:
            body = self._decoder.feed(body)
            self._decoder.end()
        return body

    def close(self, event: Event) -> None:
        if self._task is not None and self._task is not asyncio.current_task():
            self._task.cancel()
        self._memory.inspected -= self._charged
        if self._pieces is not None:
            event["received"] = self._received
        if self._own:
            event["reason"] = "the gateway read this index, to date a download"
        if self.hidden:
            names = ", ".join(name[:100] for name in self.hidden[-_NAMED:])
            more = f" and {len(self.hidden) - _NAMED} more" if self.hidden[_NAMED:] else ""
            change = f"hid what is under {format_age(self._age)} old: {names}{more}"
            event["altered"] = [*event.get("altered", ()), change]
