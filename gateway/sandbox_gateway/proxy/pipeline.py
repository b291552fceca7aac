"""One request's way to its decision. forwarding.py takes on those that are allowed."""

from __future__ import annotations

import asyncio
import socket
from typing import TYPE_CHECKING

from httptools import HttpRequestParser

from sandbox_gateway.http.answers import answer
from sandbox_gateway.http.framing import Fields, Heads
from sandbox_gateway.http.messages import Headers, Refusal, Request, Target, origin
from sandbox_gateway.http.screen import canonical_request
from sandbox_gateway.link.events import Event
from sandbox_gateway.proxy.connections import Connections
from sandbox_gateway.proxy.memory import Memory
from sandbox_gateway.proxy.outbox import Outbox
from sandbox_gateway.proxy.sides import Client
from sandbox_gateway.proxy.verdicts import Verdicts
from sandbox_policy.matching import NO_RULE, Decision

if TYPE_CHECKING:
    from sandbox_gateway.proxy.inspection import Claims


class Upstreams:
    """A sandbox's way out. This one, for a policy that names no host, leads nowhere."""

    def exchange(self, pipeline: Pipeline, client: Client, h2: bool) -> Exchange:
        return Exchange(pipeline, client)

    async def tunnel(self, host: str, port: int) -> socket.socket:
        raise Refusal("the policy names no host")

    def tick(self, seconds: float) -> bool:
        """Returns whether any connection is left."""
        return False

    def close(self) -> None:
        pass


class Pipeline:
    """The parts of a sandbox that its requests pass through."""

    def __init__(
        self,
        verdicts: Verdicts,
        table: Connections,
        memory: Memory,
        pool: Upstreams,
        inspector: Claims | None,
    ) -> None:
        self.verdicts, self.table, self.memory = verdicts, table, memory
        self.pool, self.inspector = pool, inspector
        self.policy, self.limits = verdicts.policy, verdicts.policy.limits
        self.loop = asyncio.get_running_loop()
        self.outbox = Outbox(self.loop)
        self.heads = Heads(HttpRequestParser)
        self.rule_texts: dict[int, str] = {}  # By the index in the sandbox's own policy.


class Exchange:
    """One request and its reply. This one has no upstream, so `begin` always ends in a refusal."""

    request: Request
    fields: Fields
    ended: bool  # The whole request has arrived.

    def __init__(self, pipeline: Pipeline, client: Client) -> None:
        self.pipeline = pipeline
        self.client = client
        self.decision = NO_RULE
        self.done = False
        self._status = 0  # Of the reply, once its head has gone to the client.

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
        pipeline = self.pipeline
        self.fields, self.ended = fields, end
        self.expects = fields.expects and not end  # It waits for a 100 before it sends the body.
        try:
            request = canonical_request(method, url, fields, length, target, pipeline.policy)
        except Refusal as refusal:
            known: Event = {"method": method}
            if target.host:
                known["url"] = origin(target.scheme, target.host, target.port)
            self._answer(target.fault or refusal, known)
            return
        self.request = request
        try:
            decisions = pipeline.verdicts.decide(target, request, fields)
        except Refusal as refusal:
            self.refuse(refusal)
            return
        self._go(decisions, url, data)

    def _go(self, decisions: list[Decision], url: bytes, data: bytes) -> None:
        self.refuse(Refusal("the policy names no host"))

    def request_data(self, data: bytes, end: bool, trailers: Headers | None = None) -> None:
        pass

    def client_blocked(self, blocked: bool) -> None:
        pass

    def abandon(self, why: str = "the client hung up") -> None:
        pass

    def refuse(self, refusal: Refusal) -> None:
        if not self.done:
            self._answer(refusal, self._describe({}))

    def _answer(self, refusal: Refusal, known: Event) -> None:
        self.done = True
        event = self.pipeline.verdicts.deny(refusal, "request", known)
        self._tell(refusal, event)
        self.pipeline.verdicts.respond(event)

    def _tell(self, refusal: Refusal, event: Event) -> None:
        if self._status:
            self.client.abort()
            return
        reply, body = answer(refusal, event, list(self.fields))
        if event.get("method") == "HEAD":
            reply.length, body = 0, b""
        self.client.send_reply(reply, body, True, None)

    def _describe(self, learnt: Event) -> Event:
        request, domain = self.request, self.decision.domain
        event: Event = {"domain": domain, "method": request.method, "url": request.url, **learnt}
        if request.query:
            event["query"] = True
        return event
