"""One inspected request, from its checks to the end of its reply."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from sandbox_gateway.http.messages import Headers, Refusal, Request
from sandbox_gateway.inspect import credentials, off_loop
from sandbox_gateway.inspect.coding import Decoder, take_decoder
from sandbox_gateway.inspect.inference import Call
from sandbox_gateway.inspect.scrub import Scrubber, patterns_for
from sandbox_gateway.link.events import Event
from sandbox_gateway.proxy.inspection import Body, Inspection
from sandbox_policy.canonical import is_loopback
from sandbox_policy.errors import PolicyError

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from sandbox_gateway.http.framing import Reply
    from sandbox_gateway.inspect.answers import Answers
    from sandbox_gateway.inspect.keys import Key
    from sandbox_gateway.inspect.marks import Marking
    from sandbox_gateway.inspect.mcp_list import ToolList
    from sandbox_gateway.inspect.packages.gate import Gate
    from sandbox_policy.decider import Decision
    from sandbox_policy.rules import Rule
    from sandbox_policy.sealed import Credential

_REWRITTEN = (b"accept-encoding", b"content-encoding", b"content-type")  # On every call.
_MAX_REMOVALS = 32


@dataclass(eq=False, repr=False)
class Inspected(Inspection):
    _decisions: list[Decision]
    _answers: Answers | None
    _call: Call | None
    _backend_key: Key | None
    _in_scope: list[tuple[Credential, Credential, Key | None]]
    _echoes: list[Key]
    _limit: int
    _thread: Executor
    marking: Marking | None = None
    gate: Gate | None = None

    def __post_init__(self) -> None:
        self._used: list[Key] = []
        self._altered: list[str] = []
        self._sent = self._head_only = False
        self._decoder: Decoder | None = None
        self._scrubber: Scrubber | None = None
        self._tools: ToolList | None = None

    def join(self, exchange: object) -> None:
        if self.gate:
            self.gate.join(exchange)

    async def admit(self, request: Request, body: Body) -> None:
        off_loop.thread.set(self._thread)
        try:
            await self._admit(request, body)
        except Refusal as refusal:
            if self._call:  # The domain gives it the body that the model SDKs read.
                refusal.body, refusal.event["domain"] = None, "inference"
            raise

    async def _admit(self, request: Request, body: Body) -> None:
        rules = [decision.rule for decision in self._decisions if decision.rule]
        for rule in rules:
            await self._check_option(rule, request, body)
        if any(rule.listed for rule in rules):
            from sandbox_gateway.inspect.mcp_list import tool_list  # noqa: PLC0415

            self._tools = await tool_list([rule for rule in rules if rule.tools], request, body)
        if self.gate:
            await self.gate.check(request)
        headers, query = list(request.headers), request.query
        chosen = self._choose_credentials(request) if self._in_scope else []
        if self._call:
            await self._call.check(request, body)
        self._altered = _removals(headers, query, request)
        asking = self._decisions + (await self.marking.asking(body) if self.marking else [])
        if any(decision.action == "ask" for decision in asking):
            if self._answers is None:
                raise Refusal("its rule needs an approval, and nobody can be asked here")
            await self._answers.require(request, asking, body)
        if self.marking:
            await self.marking.mark()
        if self._call:
            await self._call.reserve(body)
            if self._backend_key:
                self._call.add_key(request, await self._secret(request, self._backend_key))
        for credential, key, sent in chosen:
            value = credentials.header_value(credential, sent, await self._secret(request, key))
            request.headers.append((credential.header.encode(), value))
        if self._call or self._echoes or self._tools:
            unwanted = (b"accept-encoding", b"grpc-accept-encoding")
            request.headers[:] = [field for field in request.headers if field[0] not in unwanted]
            request.headers.append((b"accept-encoding", b"identity"))
        if self.gate:
            self.gate.ask_for_whole(request.headers)
        self.checks_messages = bool(self._echoes)
        self._head_only = request.method == "HEAD"

    async def _check_option(self, rule: Rule, request: Request, body: Body) -> None:
        # The GraphQL parser takes a tenth of a second to import.
        check = await off_loop.in_thread(_checker, rule) if rule.graphql else _checker(rule)
        if check is None:
            return
        try:
            await check(rule, request, body, self._limit)
        except Refusal as refusal:
            refusal.event.setdefault("rule", str(rule))
            raise

    def _choose_credentials(self, request: Request) -> list[tuple[Credential, Key, bytes]]:
        """One for each header: that whose placeholder the client sent, or else the first."""
        chosen: dict[str, tuple[Credential, Key, bytes]] = {}
        for wanted, credential, key in self._in_scope:
            sent = request.header(wanted.header.encode()) or b""
            if key and (credential.header not in chosen or credentials.carries(sent, wanted.env)):
                chosen[credential.header] = credential, key, sent
        credentials.drop_own(request, [item for entry in self._in_scope for item in entry[:2]])
        # A header that is still there holds the command's own, under `pass-own`.
        return [entry for name, entry in chosen.items() if request.header(name.encode()) is None]

    async def _secret(self, request: Request, key: Key) -> bytes:
        if request.scheme != "https" and not is_loopback(request.host):
            raise Refusal("a key is sent only over TLS or to loopback; use https", violation=False)
        try:
            secret = await key.value()
        except PolicyError as error:
            # The cause names host paths and commands, so it goes to the log and not to the command.
            raise Refusal(
                "the gateway could not read the key again; the audit log says why",
                503,
                violation=False,
                event={"error": error.cause},
            ) from None
        self._used.append(key)
        return secret

    def sending(self) -> None:
        self._sent = True

    def takes(self, reply: Reply | None, data: bytes, end: bool) -> bool:
        return self.gate is not None and self.gate.takes(reply, data, end)

    def reply_head(self, status: int, headers: Headers) -> None:
        if status == 401:
            for key in self._used:
                key.rejected()
        if secrets := tuple(value for key in self._echoes for value in key.values):
            kind = dict(headers).get(b"content-type", b"")
            self._scrubber = Scrubber(patterns_for(secrets), kind.startswith(b"application/grpc"))
            self._scrubber.patterns.mask_headers(headers)
        if self._call:
            self._call.reply_head(status)
        if self._tools and not self._tools.reads(status, headers):
            self._tools = None
        reads = self._call or secrets or self._tools
        if reads and not self._head_only and status not in (101, 204, 304):
            self._decoder = take_decoder(headers, self._limit, self._unreadable)
        # Each is a few milliseconds' work at worst, and gzip inflates up to 1,032 times.
        self.step = 128 if self._decoder else 16 << 10 if reads else 0
        if self.gate:
            step = self.gate.reply_head(status, headers)
            self.step = self.step or step
        self.changes_length = self._decoder is not None or self._tools is not None
        self.changes_length |= self._call is not None and self._call.hides_usage

    def reply_data(self, data: bytes) -> bytes:
        return self._filter(self.gate.reply_data(data) if self.gate else data)

    def _filter(self, data: bytes) -> bytes:
        data = self._decoder.feed(data) if self._decoder else data
        if self._call:
            data = self._call.reply_data(data)
        if self._tools:
            data = self._tools.feed(data)
        return self._scrubber.feed(data) if self._scrubber else data

    def reply_end(self, trailers: Headers) -> bytes:
        kept = self._filter(self.gate.reply_end()) if self.gate else b""
        if self._decoder:
            self._decoder.end()
        rest = self._call.reply_end() if self._call else b""
        if self._tools:
            rest = self._tools.feed(rest) + self._tools.end()
        if not self._scrubber:
            return kept + rest
        self._scrubber.patterns.mask_headers(trailers)
        return kept + self._scrubber.feed(rest) + self._scrubber.end()

    def server_message(self, message: bytes) -> bytes:
        return self._scrubber.patterns.mask(message) if self._scrubber else message

    def close(self) -> Event:
        event = self._call.close(self._sent) if self._call else {}
        if self.marking and self.marking.marked:
            event["marked"] = self.marking.marked
        if self._used:
            event["key_added"] = True
        if self._sent and (altered := self._altered + (self._call.altered if self._call else [])):
            event["altered"] = altered
            if self._in_scope:
                event["hint"] = "pass-own: true"
        if self._tools and (hidden := self._tools.altered):
            event["altered"] = event.get("altered", []) + hidden
        if self.gate:
            self.gate.close(event)
        return event

    def _unreadable(self, fault: str) -> Refusal:
        reason = f"the upstream's reply {fault}, so it cannot be checked"
        event: Event = {"domain": "inference"} if self._call else {}
        return Refusal(reason, 502, violation=False, event=event)


def _checker(rule: Rule) -> Callable[[Rule, Request, Body, int], Awaitable[None]] | None:
    if rule.tools:
        from sandbox_gateway.inspect.mcp import check  # noqa: PLC0415
    elif rule.refs:
        from sandbox_gateway.inspect.git import check  # noqa: PLC0415
    elif rule.graphql:
        from sandbox_gateway.inspect.graphql import check  # noqa: PLC0415
    else:
        return None
    return check


def _removals(headers: Headers, query: str, request: Request) -> list[str]:
    """What the request had and has lost, by name: a value may be a secret."""
    kept, pairs = set(request.headers), set(request.query.split("&"))
    lost = [
        f"header {name.decode('latin-1')}"
        for name, value in headers
        if (name, value) not in kept and name not in _REWRITTEN and credentials.is_own(value)
    ]
    lost += [
        f"parameter {pair.partition('=')[0] if '=' in pair else 'with no name'}"
        for pair in query.split("&")
        if pair not in pairs and credentials.is_own(pair.encode())
    ]
    return [f"removed the {name[:80]}" for name in dict.fromkeys(lost)][:_MAX_REMOVALS]
