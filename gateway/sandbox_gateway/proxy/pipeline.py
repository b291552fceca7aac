"""One request's way through the gateway, and its reply's way back."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING

from sandbox_gateway.http.answers import answer, would_allow
from sandbox_gateway.http.framing import Fields, Reply, safe_trailers, well_formed
from sandbox_gateway.http.messages import Event, Failure, Headers, Refusal, Request, origin
from sandbox_gateway.http.screen import canonical_request, decide
from sandbox_gateway.proxy.backlog import Backlog
from sandbox_gateway.proxy.inspection import Inspection

if TYPE_CHECKING:
    from sandbox_gateway.proxy.session import Session
    from sandbox_gateway.proxy.sides import Client, Target, Upstream
    from sandbox_gateway.proxy.websocket import Messages
    from sandbox_policy.decider import Decision

_IDEMPOTENT = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE", "WS"})
_REPLAY = 64 * 1024  # A body is kept for a retry up to this size.
_RETRIES = 16  # For a request that an HTTP/2 server turned away unread.
_UNLOGGED = 10.0  # Seconds that a request may be under way before the log says so.


class Exchange:
    """Joins a client side to an upstream side. Once `done`, it ignores both."""

    __slots__ = (
        "_age",
        "_backlog",
        "_holding",
        "_logged",
        "_messages",
        "_quiet",
        "_replay",
        "_retries",
        "_status",
        "_task",
        "_trailers",
        "_upgraded",
        "bare_query",
        "client",
        "decision",
        "done",
        "ended",
        "expects",
        "fields",
        "h2",
        "hold",
        "request",
        "session",
        "upstream",
    )

    request: Request
    fields: Fields
    decision: Decision
    ended: bool  # The whole request has arrived.

    def __init__(self, session: Session, client: Client, h2: bool) -> None:
        self.session = session
        self.client = client
        self.h2 = h2
        self.hold: Inspection | None = None
        self.upstream: Upstream | None = None
        self.bare_query = False  # The URL ends in "?".
        self.done = self._holding = self._logged = self._upgraded = False
        self._backlog: Backlog | None = None
        self._task: asyncio.Task[None] | None = None
        self._messages: Messages | None = None
        self._trailers: Headers | None = None
        self._replay: bytes | None = None
        self._status = 0  # Of the reply, once its head has gone to the client.
        self._retries = 0
        self._age = self._quiet = 0.0

    def begin(
        self,
        target: Target,
        method: str,
        url: bytes,
        fields: Fields,
        length: int | None,
        data: bytes,
        end: bool,
    ) -> None:
        """Decide and forward a request, of whose body `data` has arrived."""
        session = self.session
        self.fields, self.ended = fields, end
        self.expects = fields.expects and not end  # It waits for a 100 before it sends the body.
        try:
            if len(url) > session.longest_url:
                raise session.over("url-length", "the URL", 414)
            request = canonical_request(method, url, fields, length, target, session.decider)
        except Refusal as refusal:
            known = {"method": method}
            if target.host:
                known["url"] = origin(target.scheme, target.host, target.port)
            self._answer(target.fault or refusal, known)
            return
        self.request = request
        try:
            if target.fault is not None:
                raise target.fault.with_traceback(None)
            session.check_open(self)
            decision = self.decision = decide(session.decider, request, fields)
            above, asks = None, decision.action == "ask"
            if session.ceiling is not None:
                above = decide(session.ceiling, request, fields, session.CEILING)
                asks = asks or above.action == "ask"
            if session.holds is not None and not (asks and session.probing):
                self.hold = session.holds.claim(request, decision, above)
            if self.hold is None:
                if asks:
                    raise Refusal("the rule asks a person, and none can be asked", violation=False)
                if session.probing:
                    self._answer_probe()
                    return
        except Refusal as refusal:
            self.refuse(refusal)
            return
        session.exchanges.add(self)
        if url[-1] == 63:
            self.bare_query = True
        if self.hold is None and (upstream := session.pool.take(request, self.h2)) is not None:
            self._send(upstream, data)
        else:
            self._wait(data)

    @property
    def authority(self) -> bytes:
        """The client's own spelling, since URLs are often signed."""
        return self.fields.host or self.request.url.split("/")[2].encode()

    def _wait(self, data: bytes) -> None:
        self._backlog = Backlog(self, data)
        self._task = self.session.loop.create_task(self._hold_and_dial(self._backlog))

    async def _hold_and_dial(self, backlog: Backlog) -> None:
        request, pool = self.request, self.session.pool
        try:
            upstream = None
            if not self._retries:
                if self.hold is not None:
                    await self._admit(self.hold, backlog)
                if self.session.probing:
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
                self.client.pause(self.upstream.blocked)
        except Refusal as refusal:
            self._task = None
            self.refuse(refusal)
        except Exception:
            self._task = None
            self.refuse(Refusal("the gateway failed on this request", 500, violation=False))
            raise

    async def _admit(self, hold: Inspection, backlog: Backlog) -> None:
        self._holding = True
        await hold.admit(self.request, backlog)
        self._holding = False
        headers = self.request.headers
        if not well_formed(headers):
            raise Refusal("a credential is not valid in a header field", 500, violation=False)
        if hold.checks_messages:
            headers[:] = [field for field in headers if field[0] != b"sec-websocket-extensions"]
        self.session.check_open(self)  # The wait may have been long.

    def _send(self, upstream: Upstream, data: bytes) -> None:
        self.upstream = upstream
        if self.hold is not None:
            self.hold.sending()
        self._replay = data if len(data) <= _REPLAY else None
        upstream.send_request(self, data, self.ended, self._trailers)
        if self.client.blocked and self.upstream is upstream:
            upstream.pause(True)

    # From the client.

    def request_data(self, data: bytes, end: bool, trailers: Headers | None = None) -> None:
        if self.done:
            return
        self._quiet, self.ended = 0.0, end
        if trailers and self.hold is None:  # A hold has not seen them.
            self._trailers = safe_trailers(trailers, of_request=True)
        if self.upstream is None:
            assert self._backlog is not None
            self._backlog.add(data)
            return
        if self._replay is not None:
            fits = len(self._replay) + len(data) <= _REPLAY
            self._replay = self._replay + data if fits else None
        if self._messages is not None:
            try:
                data = self._messages.outward(data)
            except Refusal as refusal:
                self.refuse(refusal)
                return
        self.upstream.send_data(data, end, self._trailers)

    def client_blocked(self, blocked: bool) -> None:
        self._quiet = 0.0
        if self.upstream is not None:
            self.upstream.pause(blocked)

    def abandon(self, why: str = "the client hung up") -> None:
        """End with no word to the client, which is gone or going."""
        if self.done:
            return
        if self._holding:  # It was never let through, and the log must not say that it was.
            reason = f"{why} before the request was admitted"
            self.session.refuse(
                "request", reason, violation=False, **self._describe(self._finish())
            )
        elif self._upgraded:
            self._log(self._finish())
        else:
            self._log({**self._finish(), "error": why})

    # From the upstream.

    def upstream_blocked(self, blocked: bool) -> None:
        self._quiet = 0.0
        self.client.pause(blocked)

    def interim(self, reply: Reply) -> None:
        self._quiet = 0.0
        if reply.status == 100:
            if self.expects:
                self.expects = False
                self.client.send_interim(Reply(100, [], 0))
        elif self.hold is None and not self.client.blocked:
            self.client.send_interim(reply)

    def reply_head(self, reply: Reply, data: bytes, end: bool, trailers: Headers | None) -> None:
        """With `end`, the upstream side has already let go of this exchange."""
        if end:
            self.upstream = None
        elif reply.status == 101:
            self._upgraded = True
        if trailers:
            trailers = safe_trailers(trailers, of_request=False)
        if self.hold is not None:
            try:
                reply = self._filter_head(self.hold, reply)
                data = self._filter_data(self.hold, data, end, trailers)
            except Refusal as refusal:
                self.refuse(refusal)
                return
        self._status, self._quiet, self._replay = reply.status, 0.0, None
        if end:
            self._log(self._finish(), news=True)
        elif self.hold is None:
            self._log({}, news=True)
        self.client.send_reply(reply, data, end, trailers)

    def reply_data(self, data: bytes, end: bool, trailers: Headers | None = None) -> None:
        self._quiet = 0.0
        if end and not self._upgraded:
            self.upstream = None
        if trailers:
            trailers = safe_trailers(trailers, of_request=False)
        if self.hold is not None:
            try:
                data = self._filter_data(self.hold, data, end, trailers)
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
            self._wait(self._replay)
        else:
            self.refuse(failure)

    def _filter_head(self, hold: Inspection, reply: Reply) -> Reply:
        headers = [(name.lower(), value) for name, value in reply.headers]
        hold.reply_head(reply.status, headers)
        length = reply.length
        if self._upgraded and hold.checks_messages:
            from sandbox_gateway.proxy.websocket import Messages

            self._messages = Messages(hold, self.session)
        elif hold.changes_length and length != 0:
            headers, length = [field for field in headers if field[0] != b"content-length"], None
        return Reply(reply.status, headers, length)

    def _filter_data(
        self, hold: Inspection, data: bytes, end: bool, trailers: Headers | None
    ) -> bytes:
        if self._messages is not None:
            return self._messages.inward(data)
        if self._upgraded:
            return data
        data = hold.reply_data(data) if data else data
        return data + hold.reply_end([] if trailers is None else trailers) if end else data

    # Ends.

    def tick(self, seconds: float) -> None:
        if self._holding and not (self._backlog and self._backlog.awaits_client):
            return  # A hold keeps its own time.
        if not self._holding:
            if self._age >= _UNLOGGED and not self._logged:
                self._log({})
            self._age += seconds
        limit = self.session.limits.reply
        if self._quiet >= limit and not self._upgraded:
            self.refuse(Failure(f"nothing moved for {limit:g} s (network.limits.reply)", 504))
        self._quiet += seconds

    def refuse(self, refusal: Refusal) -> None:
        if self.done:
            return
        holding, learnt = self._holding, self._finish()
        if isinstance(refusal, Failure) and not holding:
            learnt |= {"status": self._status or refusal.status, "error": refusal.reason}
            self._log(learnt)
            self._tell(refusal, self._describe({}))
        else:
            self._answer(refusal, self._describe(learnt))

    def _answer_probe(self) -> None:
        self._finish()
        self._log({"status": 200, "probe": True})
        self.client.send_reply(would_allow(), b"", True, None)

    def _answer(self, refusal: Refusal, known: Event) -> None:
        self.done = True
        event = self.session.deny(refusal, "request", known)
        self._tell(refusal, event)
        self.session.respond(event)

    def _tell(self, refusal: Refusal, event: Event) -> None:
        if self._status:
            self.client.abort()
            return
        reply, body = answer(refusal, event, list(self.fields))
        if event.get("method") == "HEAD":
            reply.length, body = 0, b""
        self.client.send_reply(reply, body, True, None)

    def _describe(self, learnt: Event) -> Event:
        decision = getattr(self, "decision", None)
        domain = decision.domain if decision else "network"
        return {"domain": domain, "method": self.request.method, "url": self.request.url, **learnt}

    def _finish(self) -> Event:
        """Let go of everything. Returns what the hold has to add to the log."""
        self.done = True
        self.session.exchanges.discard(self)
        if self.upstream is not None:
            upstream, self.upstream = self.upstream, None
            upstream.abort()
        if self._backlog is not None:
            self._backlog.release()
            self._backlog = None
            if self._task is not None:
                self._task.cancel()
        if self.hold is None:
            return {}
        if self._messages is not None:
            self._messages.release()
        return self.hold.close()

    def _log(self, learnt: Event, news: bool = False) -> None:
        """Record that the request was allowed or, if that is known, what has been learnt since."""
        if self._logged and not (learnt or news):
            return
        request, decision = self.request, self.decision
        event: Event = {
            "kind": "reply" if self._logged else "request",
            "domain": decision.domain,
            "decision": "allow",
            "reason": decision.reason,
            "method": request.method,
            "url": origin(request.scheme, request.host, request.port) + request.path,
        }
        if decision.rule is not None:
            texts, key = self.session.rule_texts, id(decision.rule)  # The decider keeps it alive.
            event["rule"] = texts.get(key) or texts.setdefault(key, str(decision.rule))
        if self._status:
            event["status"] = self._status
        if learnt:
            event |= learnt
        self._logged = True
        self.session.record(event)
