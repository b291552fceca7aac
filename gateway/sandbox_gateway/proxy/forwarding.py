"""An allowed request's way to its upstream, and its reply's way back."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING, Final, Protocol

from sandbox_gateway.http.answers import would_allow
from sandbox_gateway.http.framing import Reply, lines, safe_trailers, well_formed
from sandbox_gateway.http.messages import Failure, Headers, Refusal, Request
from sandbox_gateway.link.events import Event
from sandbox_gateway.proxy.pipeline import Exchange, Pipeline
from sandbox_gateway.proxy.sides import Client, Side
from sandbox_policy.matching import Decision

if TYPE_CHECKING:
    from sandbox_gateway.proxy.backlog import Backlog
    from sandbox_gateway.proxy.inspection import Inspection
    from sandbox_gateway.proxy.outflow import Outflow
    from sandbox_gateway.proxy.paced import Paced
    from sandbox_gateway.proxy.push import Push
    from sandbox_gateway.proxy.websocket import Messages

_now: Final[Callable[[], float]] = monotonic  # Compiled code looks any other name up each time.
_IDEMPOTENT: Final = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE", "WS"})
_REPLAY: Final = 64 * 1024  # A body is kept for a retry up to this size.
_FRAMES: Final = 2048  # A slice of a WebSocket: up to a thousand frames.
_RETRIES: Final = 16  # For a request that an HTTP/2 server turned away unread.
_HEAD: Final = len("  HTTP/1.1\r\nHost: \r\n\r\n")  # A head is counted as HTTP/1 has it.
_UNLOGGED: Final = 10.0  # Seconds that a request may be under way before the log says so.


class Upstream(Side, Protocol):
    address: str  # That which was dialled.

    def send_request(
        self, exchange: Forwarded, data: bytes, end: bool, trailers: Headers | None
    ) -> None: ...


class Source(Protocol):
    def take(self, request: Request, h2: bool) -> Upstream | None:
        """A connection that is open already."""

    async def connect(self, request: Request, h2: bool) -> Upstream: ...


class Forwarded(Exchange):
    """Joins a client side to an upstream side. Once `done`, it ignores both."""

    def __init__(self, pipeline: Pipeline, client: Client, pool: Source, h2: bool) -> None:
        super().__init__(pipeline, client)
        self._pool, self.h2 = pool, h2
        self.inspection: Inspection | None = None
        self.upstream: Upstream | None = None
        self.bare_query = False  # The URL ends in "?".
        self._admitting = self._logged = self._upgraded = self._begun = False
        self._outflow: Outflow | None = None
        self._push: Push | None = None
        self._backlog: Backlog | None = None
        self._task: asyncio.Task[None] | None = None
        self._messages: Messages | None = None
        self._outward: Paced | None = None
        self._inward: Paced | None = None
        self._trailers: Headers | None = None
        self._reply_trailers: Headers | None = None
        self._replay: bytes | None = None
        self._retries = 0
        self._mended: tuple[str, ...] = ()  # What was wrong with the reply, until the log has it.
        self._age = self._quiet = 0.0
        self._started, self._address = _now(), ""
        self._head = self._sent = self._received = 0  # Bytes.

    def _go(self, decisions: list[Decision], url: bytes, data: bytes) -> None:
        pipeline, request, fields = self.pipeline, self.request, self.fields
        self.decision = decisions[0]
        try:
            self.inspection = pipeline.verdicts.inspection(pipeline.inspector, request, decisions)
            if self.inspection is None and pipeline.verdicts.probing:
                self._answer_probe()
                return
            if pipeline.inspector is not None and not pipeline.verdicts.probing:
                self._outflow = pipeline.inspector.outflow(request, decisions, self.inspection)
        except Refusal as refusal:
            self.refuse(refusal)
            return
        pipeline.table.exchanges.add(self)
        self.bare_query = url.endswith(b"?")
        self._head = _HEAD + len(request.method) + len(request.path) + len(self.authority)
        for line in fields.kept:
            self._head += len(line) + 2
        self._head += len(request.query) + 1 if request.query else 0
        if self._outflow is not None and not self._head_passes(self._outflow):
            self._wait(data)
        elif (
            self.inspection is None and (upstream := self._pool.take(request, self.h2)) is not None
        ):
            self._send(upstream, data)
        else:
            self._wait(data)

    @property
    def authority(self) -> bytes:
        """The client's own spelling, since URLs are often signed."""
        return self.fields.host or self.request.url.split("/")[2].encode()

    def invite_body(self) -> None:
        if self.expects:
            self.expects = False
            self.client.send_interim(Reply(100, [], 0))

    def _head_passes(self, outflow: Outflow) -> bool:
        """At once, that is."""
        outflow.begin_request(self, self.request, self.fields, self.authority)
        self._admitting = outflow.behind and not self._retries
        return not (self.done or outflow.behind)

    def _wait(self, data: bytes) -> None:
        from sandbox_gateway.proxy.backlog import Backlog  # noqa: PLC0415

        if self.done:
            return
        self._backlog = Backlog(self, self.pipeline.memory, data)
        self._task = self.pipeline.loop.create_task(self._inspect_and_dial(self._backlog))

    async def _inspect_and_dial(self, backlog: Backlog) -> None:
        request, pool = self.request, self._pool
        try:
            upstream = None
            if self._outflow is not None:
                await self._outflow.cleared()
                self._admitting = False
                self.pipeline.verdicts.check_open(counted=True)  # The wait may have been long.
            if not self._retries:
                if self.inspection is not None:
                    await self._admit(self.inspection, backlog)
                if self.pipeline.verdicts.probing:
                    self._task = None
                    self._answer_probe()
                    return
                upstream = pool.take(request, self.h2)
            upstream = upstream or await pool.connect(request, self.h2)
            self._task = None
            if self.done:
                upstream.abort()
                return
            self._send(upstream, backlog.take())
            if self.upstream is not None:
                self.upstream_blocked(self.upstream.blocked)
        except Refusal as refusal:
            self._task = None
            self.refuse(refusal)
        except Exception:
            self._task = None
            self.refuse(Refusal("the gateway failed on this request", 500, violation=False))
            raise

    async def _admit(self, inspection: Inspection, backlog: Backlog) -> None:
        self._admitting = True
        inspection.join(self)
        await inspection.admit(self.request, backlog)
        self._admitting = False
        headers = self.request.headers
        if not well_formed(headers):
            raise Refusal("a credential is not valid in a header field", 500, violation=False)
        if inspection.checks_messages:
            headers[:] = [field for field in headers if field[0] != b"sec-websocket-extensions"]
        self.pipeline.verdicts.check_open(counted=True)  # The wait may have been long.

    def _send(self, upstream: Upstream, data: bytes) -> None:
        self.upstream, self._begun = upstream, False
        if self.request.path.endswith("/git-receive-pack") and self.request.length != 0:
            from sandbox_gateway.proxy.push import Push  # noqa: PLC0415

            self._push = Push()
        self._replay = data if len(data) <= _REPLAY else None
        if self._outflow is None or self.request.length == 0:
            self.let_out(data, self.ended)
        else:
            self._outflow.add(data, self.ended, self._trailers)
        if self.client.blocked and self.upstream is upstream:
            upstream.pause(True)

    def _forward(self, data: bytes, end: bool) -> None:
        if self._outflow is None:
            self.let_out(data, end)
        else:
            self._outflow.add(data, end, self._trailers)

    def let_out(self, data: bytes, end: bool) -> None:
        """The one place at which a request's bytes leave."""
        upstream = self.upstream
        if upstream is None:
            return
        self._sent += len(data)
        if self._push is not None:
            self._push.add(data)
        if end and self._trailers:
            self._sent += len(lines(self._trailers))
        if self._begun:
            upstream.send_data(data, end, self._trailers)
            return
        self._begun, self._address = True, upstream.address
        self._sent += self._head
        if self.inspection is not None:
            self.inspection.sending()
        upstream.send_request(self, data, end, self._trailers)

    # From the client.

    def request_data(self, data: bytes, end: bool, trailers: Headers | None = None) -> None:
        if self.done:
            return
        self._quiet, self.ended = 0.0, end
        if trailers and self.inspection is None:  # An inspection has not seen them.
            self._trailers = safe_trailers(trailers, of_request=True)
        if self.upstream is None:
            assert self._backlog is not None
            self._backlog.add(data)
            return
        if self._replay is not None:
            fits = len(self._replay) + len(data) <= _REPLAY
            self._replay = self._replay + data if fits else None
        if self._outward is not None:
            self._outward.add(data, end)
        else:
            self._forward(data, end)

    def _pass_frames(self, data: bytes, end: bool) -> None:
        if self._messages is not None and self.upstream is not None:
            try:
                self._forward(self._messages.outward(data), end)
            except Refusal as refusal:
                self.refuse(refusal)

    def client_blocked(self, blocked: bool) -> None:
        if self._inward is not None:
            self._inward.hold(blocked)
        self._quiet = 0.0
        if self.upstream is not None:
            self.upstream.pause(blocked or (self._inward is not None and self._inward.behind))

    def abandon(self, why: str = "the client hung up") -> None:
        """End with no word to the client, which is gone or going."""
        if self.done:
            return
        if self._admitting:  # It was never let through, and the log must not say that it was.
            reason = f"{why} before the request was admitted"
            self.pipeline.verdicts.refuse(
                "request", reason, self._describe(self._finish()), violation=False
            )
        elif self._upgraded:
            self._log(self._finish())
        else:
            self._log({**self._finish(), "error": why})

    # From the upstream.

    def upstream_blocked(self, blocked: bool) -> None:
        self._quiet = 0.0
        blocked = blocked or (self._outflow is not None and self._outflow.behind)
        self.client.pause(blocked or (self._outward is not None and self._outward.behind))

    def mend(self, faults: tuple[str, ...]) -> None:
        self._mended = tuple(dict.fromkeys(self._mended + faults))

    def interim(self, reply: Reply) -> None:
        self._quiet = 0.0
        if reply.status == 100:
            self.invite_body()
        elif self.inspection is None and not self.client.blocked:
            self.client.send_interim(reply)

    def reply_head(self, reply: Reply, data: bytes, end: bool, trailers: Headers | None) -> None:
        """With `end`, the upstream side has already let go of this exchange."""
        if self.inspection is not None and self.inspection.takes(reply, data, end):
            return
        self._received += len(data)
        if end:
            self.upstream = None
        elif reply.status == 101:
            self._upgraded = True
        if trailers:
            trailers = safe_trailers(trailers, of_request=False)
        rest, ends = b"", end
        if self.inspection is not None:
            try:
                reply = self._filter_head(self.inspection, reply)
                step = self.inspection.step
                if step and not self._upgraded and (len(data) > step or not end):
                    self._inward = self._paced(self._pass_reply, step)
                if data and (self._upgraded or self._inward is not None):
                    rest, data, end = data, b"", False
                data = self._filter_data(self.inspection, data, end, trailers)
            except Refusal as refusal:
                self.refuse(refusal)
                return
        self._status, self._quiet, self._replay = reply.status, 0.0, None
        if end:
            self._log(self._finish(), news=True)
        elif self.inspection is None:
            self._log({}, news=True)
        self.client.send_reply(reply, data, end, trailers if end else None)
        if rest and not self.done:
            self._received -= len(rest)
            self.reply_data(rest, ends, trailers)

    def reply_data(self, data: bytes, end: bool, trailers: Headers | None = None) -> None:
        if self.inspection is not None and self.inspection.takes(None, data, end):
            return
        self._received += len(data)
        if self._inward is not None:
            if end and not self._upgraded:  # It may serve another request before we catch up.
                self.upstream, self._reply_trailers = None, trailers
            self._inward.add(data, end)
        else:
            self._pass_reply(data, end, trailers)

    def _pass_reply(self, data: bytes, end: bool, trailers: Headers | None = None) -> None:
        self._quiet = 0.0
        if end and not self._upgraded:
            self.upstream, trailers = None, trailers or self._reply_trailers
        if trailers:
            trailers = safe_trailers(trailers, of_request=False)
        if self.inspection is not None:
            try:
                data = self._filter_data(self.inspection, data, end, trailers)
            except Refusal as refusal:
                self.refuse(refusal)
                return
        if end:
            self._log(self._finish())
        self.client.send_data(data, end, trailers)

    def upstream_failed(self, failure: Failure, stale: bool = False, unseen: bool = False) -> None:
        """`stale`: a reused connection died before any reply. `unseen`: provably not acted on."""
        self.upstream = None
        if unseen:
            again = self._retries < _RETRIES
        else:
            again = stale and not self._retries and self.request.method in _IDEMPOTENT
        if again and self._replay is not None and not self.done:
            self._retries += 1
            if self._backlog is not None:
                self._backlog.release()
            if self._outflow is not None:
                self._head_passes(self._outflow)
            self._wait(self._replay)
        else:
            self.refuse(failure)

    def _filter_head(self, inspection: Inspection, reply: Reply) -> Reply:
        headers = [(name.lower(), value) for name, value in reply.headers]
        inspection.reply_head(reply.status, headers)
        length = reply.length
        if self._upgraded and inspection.checks_messages:
            from sandbox_gateway.proxy.websocket import Messages  # noqa: PLC0415

            self._messages = Messages(inspection, self.pipeline.memory)
            self._outward = self._paced(self._pass_frames, _FRAMES)
            self._inward = self._paced(self._pass_reply, _FRAMES)
        elif inspection.changes_length and length != 0:
            headers, length = [field for field in headers if field[0] != b"content-length"], None
        return Reply(reply.status, headers, length)

    def _paced(self, deliver: Callable[[bytes, bool], None], size: int) -> Paced:
        from sandbox_gateway.proxy.paced import Paced  # noqa: PLC0415

        return Paced(deliver, self.reconsider, size)

    def reconsider(self) -> None:
        if self.upstream is not None:
            self.upstream_blocked(self.upstream.blocked)
            self.client_blocked(self.client.blocked)

    def _filter_data(
        self, inspection: Inspection, data: bytes, end: bool, trailers: Headers | None
    ) -> bytes:
        if self._messages is not None:
            return self._messages.inward(data)
        if self._upgraded:
            return data
        data = inspection.reply_data(data) if data else data
        return data + inspection.reply_end([] if trailers is None else trailers) if end else data

    # Ends.

    def tick(self, seconds: float) -> None:
        if self._admitting and not (self._backlog and self._backlog.awaits_client):
            return  # An inspection keeps its own time.
        if not self._admitting:
            if self._age >= _UNLOGGED and not self._logged:
                self._log({})
            self._age += seconds
        policy = self.pipeline.policy
        limit = policy.model_reply if self.decision.backend else policy.limits.reply
        if self._quiet >= limit and not self._upgraded:
            self.refuse(Failure(f"nothing moved for {limit:g} s (network.limits.reply)", 504))
        self._quiet += seconds

    def refuse(self, refusal: Refusal) -> None:
        if self.done:
            return
        admitting, learnt = self._admitting, self._finish()
        if isinstance(refusal, Failure) and not admitting:
            learnt |= {"status": self._status or refusal.status, "error": refusal.reason}
            self._log(learnt)
            self._tell(refusal, self._describe({}))
        else:
            self._answer(refusal, self._describe(learnt))

    def _answer_probe(self) -> None:
        self._finish()
        self._log({"status": 200, "probe": True})
        self.client.send_reply(would_allow(), b"", True, None)

    def _finish(self) -> Event:
        """Let go of everything. Returns what the last event of this exchange adds to the log."""
        self.done = True
        self.pipeline.table.exchanges.discard(self)
        if self.upstream is not None:
            upstream, self.upstream = self.upstream, None
            upstream.abort()
        if self._backlog is not None:
            self._backlog.release()
            self._backlog = None
            if self._task is not None:
                self._task.cancel()
        learnt: Event = {}
        if self._address:
            ms, address = int((_now() - self._started) * 1000), self._address
            learnt = {"sent": self._sent, "received": self._received, "ms": ms, "address": address}
        if self._push is not None:
            learnt |= self._push.event()
        if self._outflow is not None:
            outflow, self._outflow = self._outflow, None  # It refers back to this object.
            learnt |= outflow.close()
        if self.inspection is None:
            return learnt
        if self._messages is not None:
            self._messages.release()
        for paced in (self._outward, self._inward):
            if paced is not None:
                paced.stop()
        self._outward = self._inward = None  # They refer back to this object.
        return learnt | self.inspection.close()

    def _log(self, learnt: Event, news: bool = False) -> None:
        """Record that the request was allowed or, if that is known, what has been learnt since."""
        if self._logged and not (learnt or news or self._mended):
            return
        request, decision = self.request, self.decision
        event: Event = {
            "kind": "reply" if self._logged else "request",
            "domain": decision.domain,
            "decision": "allow",
            "reason": decision.reason,
            "method": request.method,
            "url": request.url,
        }
        if decision.rule is not None:
            texts, key = self.pipeline.rule_texts, decision.index
            event["rule"] = texts.get(key) or texts.setdefault(key, str(decision.rule))
        if request.query:
            event["query"] = True
        if self._status:
            event["status"] = self._status
        if learnt:
            event |= learnt
        if self._mended:
            mended = [f"mended in the reply: {fault}" for fault in self._mended]
            event["altered"], self._mended = event.get("altered", []) + mended, ()
        self._logged = True
        self.pipeline.verdicts.record(event)
