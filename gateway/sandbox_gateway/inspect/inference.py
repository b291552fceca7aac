"""One call to a pinned backend: its checks, its key and its share of the budget."""

import re
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from sandbox_gateway.http.messages import Refusal, Request
from sandbox_gateway.inspect import envelope, pinning, repeats
from sandbox_gateway.inspect.budget import Answer, Ledger, reserve
from sandbox_gateway.inspect.cost import Cost, Stored
from sandbox_gateway.inspect.document import read_plain, weight
from sandbox_gateway.inspect.off_loop import by_size, in_thread
from sandbox_gateway.inspect.usage import Meter
from sandbox_gateway.link.events import Event
from sandbox_gateway.proxy.inspection import Body
from sandbox_policy.sealed import Backend, Budget

# Some servers read JSON whatever type it claims; a form starts with its boundary.
_MAYBE_JSON = re.compile(rb"[\s\0\xef\xbb\xbf\xfe\xff]*+([{\[]|\Z)")
_TIMEOUTS = (408, 504, 524)  # Whoever answered gave up waiting, and the model may have gone on.
_MAY_NOT_COUNT = ("chat", "embed", None)  # Routes on which some honest servers report no usage.
_OAUTH_TOKEN, _OAUTH_BETA = b"sk-ant-oat", b"oauth-2025-04-20"
_REMEMBERED_IDS = 20_000
_HASHED_ON_LOOP = 1 << 20


class Account(NamedTuple):
    """What one sandbox's calls share."""

    ledger: Ledger
    budget: Budget
    patience: float
    stored_ids: dict[str, Stored]  # Oldest first.
    seen: repeats.Seen


class Call:
    """`backends` are the sandbox's and then, under a ceiling, the gateway's own."""

    def __init__(
        self, backends: Sequence[Backend], endpoint: str | None, account: Account, limit: int
    ) -> None:
        self._backends, self._api, self._endpoint = backends, backends[0].api, endpoint
        self._account, self._limit = account, limit
        self._reading = pinning.Reading()
        self._places: list[repeats.Place] = []  # Of the body's stretches that were not read again.
        self._grant: Answer | None = None
        self._bearer = False
        self._status = 0
        self._meter = Meter(self._api, limit)
        self.altered: list[str] = []  # What was changed in the body.

    @property
    def hides_usage(self) -> bool:
        """Whether the reply has a chunk that only the gateway asked for."""
        return self._reading.hides_usage and self._status < 300

    async def check(self, request: Request, body: Body) -> None:
        if request.method == "WS":
            raise Refusal("this WebSocket cannot be budgeted; set the client to use HTTP")
        data = await read_plain(request, body, self._limit)
        kind = request.header(b"content-type") or b""
        self._bearer = bool(request.header(b"authorization")) and not request.header(b"x-api-key")
        envelope.trim(request, self._backends, bool(self._endpoint))
        if self._endpoint == "models":
            if data:
                raise Refusal("a request for the list of models takes no body")
            return
        is_upload = kind.startswith(b"multipart/") or request.path.startswith("/upload/")
        if self._endpoint is None and (
            not data or is_upload and not _MAYBE_JSON.match(data, 0, 1024)
        ):
            return  # Nothing to read on one of the backend's own `routes`.
        request.headers[:] = [field for field in request.headers if field[0] != b"content-type"]
        request.headers.append((b"content-type", b"application/json"))
        self._reading = await self._read(request.path, data)

    async def _read(self, path: str, data: bytes) -> pinning.Reading:
        route, seen = (self._backends, self._endpoint, path), self._account.seen
        # Work that leaves the loop gets a copy, since replies add to these meanwhile.
        own = self._account.stored_ids.copy()
        if len(data) > repeats.STRETCH:
            if len(data) <= _HASHED_ON_LOOP:
                places = seen.find(self._api, data, own)
            else:
                places = await in_thread(seen.find, self._api, data, own)
            short = repeats.abridge(data, places)
            if read := await by_size(weight(short.data), repeats.read, *route, short, own):
                seen.keep(self._api, short.stretches + read[1])
                self._places = places
                return read[0]
        return await by_size(weight(data), pinning.read, *route, data, own)

    async def reserve(self, body: Body) -> None:
        account, cost, hides_usage = self._account, self._reading.cost, self._reading.hides_usage
        least, most = (cost.least, cost.most) if cost else (0, 0)
        named = cost.load.named if cost else ""
        why = named and f", since it names input whose size cannot be known ({named})"
        grant = await reserve(account.ledger, account.budget, least, most, account.patience, why)
        self._grant = grant
        fitted = cost if cost and cost.fit(grant.tokens) else None
        if fitted:
            self.altered.append(f"lowered the limit on the reply to {fitted.limit}")
        if fitted or hides_usage:
            data = await body.whole()
            short = repeats.abridge(data, self._places)
            pieces = await by_size(weight(short.data), repeats.rewrite, short, fitted, hides_usage)
            body.replace(repeats.restore(pieces, data, self._places))

    def add_key(self, request: Request, secret: bytes) -> None:
        field = b"authorization", b"Bearer " + secret
        if self._api == "gemini":
            field = b"x-goog-api-key", secret
        elif self._api == "anthropic" and secret.startswith(_OAUTH_TOKEN):
            # The client took its placeholder for an API key, so it left out this flag.
            flags = (request.header(b"anthropic-beta") or b"").replace(b" ", b"").split(b",")
            flags = list(dict.fromkeys(filter(None, [*flags, _OAUTH_BETA])))
            request.headers[:] = [f for f in request.headers if f[0] != b"anthropic-beta"]
            request.headers.append((b"anthropic-beta", b",".join(flags)))
        elif self._api == "anthropic" and not self._bearer:
            field = b"x-api-key", secret
        request.headers.append(field)

    def reply_head(self, status: int) -> None:
        self._status = status
        self._meter = Meter(self._api, self._limit, self.hides_usage)
        if 300 <= status < 400 and status != 304:
            raise Refusal(
                f"the backend answered with a redirect ({status}), which is never followed;"
                " give its final `url` in the policy",
                violation=False,
                event={"domain": "inference"},
            )

    def reply_data(self, data: bytes) -> bytes:
        if cost := self._reading.cost:
            data = self._meter.feed(data)
            if self._meter.ids:
                self._remember_ids(cost)
        return data

    def reply_end(self) -> bytes:
        rest = self._meter.end()
        if cost := self._reading.cost:
            self._remember_ids(cost)
        return rest

    def _remember_ids(self, cost: Cost) -> None:
        """At once, since a client may use an id before the stream that brought it has ended."""
        stored, meter = self._account.stored_ids, self._meter
        output, whole = cost.output, cost.input + cost.output
        if meter.tokens and self._is_settled(cost):
            output = meter.output or meter.tokens
            # What this call left out of its history, such as old reasoning, the next may load.
            whole = max(meter.tokens, cost.load.recalled + output)
        for name, is_output in meter.ids:
            stored[name[:256]] = Stored(output if is_output else whole, cost.load.hosted)
        meter.ids.clear()
        for name in list(islice(stored, max(len(stored) - _REMEMBERED_IDS, 0))):
            del stored[name]

    def close(self, sent: bool) -> Event:
        model, cost = self._reading.model, self._reading.cost
        event: Event = {"model": model} if model else {}
        if self._grant is None:
            return event
        tokens, exact = self._charge(cost) if sent and cost else (0, True)
        self._account.ledger.settle(self._grant.lease, tokens - self._grant.tokens, sent - 1)
        if sent and cost:
            event["tokens"] = tokens
            if not exact:
                event["estimated"] = True
            if self._status and (total := self._meter.tokens):
                output = self._meter.output
                cached = min(self._meter.cached, total - output)
                event["input_tokens"] = total - output - cached
                event["cached_tokens"], event["output_tokens"] = cached, output
        return event

    def _is_settled(self, cost: Cost) -> bool:
        """Of several candidates, one may finish while the others go on."""
        meter = self._meter
        return meter.final and not meter.failed and (meter.ended or cost.copies == 1)

    def _charge(self, cost: Cost) -> tuple[int, bool]:
        """The tokens to charge, and whether that is the provider's own figure."""
        meter = self._meter
        seen = meter.tokens or 0
        if self._is_settled(cost) or self._status >= 300 and self._status not in _TIMEOUTS:
            return seen, True
        is_whole = meter.ended and not (meter.failed or meter.unfinished or self._reading.runs_on)
        if is_whole and self._status < 300 and self._endpoint in _MAY_NOT_COUNT:
            guess = cost.unseen_input + min(meter.size // 4, cost.output)
            return seen or guess, bool(seen)
        # Usage comes last, and the provider may have gone on to the end unseen.
        if seen > meter.output and not cost.rounds:  # The input was reported.
            return max(seen, seen - meter.output + cost.output), False
        return max(seen, cost.most), False
