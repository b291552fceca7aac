"""One request under `age=` or `lock=`. Each policy's rule is checked by that policy alone."""

import asyncio
from concurrent.futures import Executor

from sandbox_gateway.http.framing import Reply
from sandbox_gateway.http.messages import Headers, Refusal, Request
from sandbox_gateway.inspect.packages.dates import Calendar, python_indexes
from sandbox_gateway.inspect.packages.listing import ASKED, Listing
from sandbox_gateway.inspect.packages.lock import Verifier, hashes_for
from sandbox_gateway.link.events import Event
from sandbox_gateway.proxy.forwarding import Forwarded
from sandbox_policy.ceiling import Bounded
from sandbox_policy.decider import Decision
from sandbox_policy.packages import file_path, release_at

_PARTIAL = (b"range", b"if-range", b"accept-encoding")
_CACHED = (b"if-none-match", b"if-modified-since", b"accept")


class Offline(Exception):
    """The rest takes an index, and this request is only being explained."""


class Packages:
    """What one sandbox's gates share."""

    def __init__(self, policy: Bounded, thread: Executor) -> None:
        self.locked = [{row[:2]: row[2] for row in p.network.locked} for p in policy.policies]
        self.indexes = [python_indexes(each) for each in policy.policies]
        self.calendar, self.turn, self.thread = Calendar(), asyncio.Lock(), thread


class Gate:
    def __init__(self, shared: Packages, decisions: list[Decision]) -> None:
        self._shared = shared
        self._rules = [(level, each.rule) for level, each in enumerate(decisions) if each.rule]
        self._hashes: list[set[str]] = []
        self._listing: Listing | None = None
        self._verifier: Verifier | None = None
        self._exchange: Forwarded | None = None
        self._head_only = False

    def join(self, exchange: object) -> None:
        assert isinstance(exchange, Forwarded)
        self._exchange = exchange

    async def check(self, request: Request) -> None:
        shared, exchange = self._shared, self._exchange
        locks = [hashes_for(shared.locked[n], r, request) for n, r in self._rules if r.lock]
        self._hashes, self._head_only = list(filter(None, locks)), request.method == "HEAD"
        aged = [(level, rule) for level, rule in self._rules if rule.age]
        if not aged:
            return
        release = release_at(file_path(request.path))
        if release and release.kind == "cargo":
            raise Refusal("`age=` cannot date a crate; use `lock=`", violation=False)
        if release and request.query:
            raise Refusal("a query could make it another file than the one that is dated")
        if exchange is None:
            raise Offline
        if release:
            for level, rule in aged:
                indexes = shared.indexes[level]
                await shared.calendar.check(exchange.pipeline, indexes, rule, request, release)
        else:
            age = max(rule.age for _, rule in aged)
            self._listing = Listing(exchange, age, shared.calendar, shared.turn, shared.thread)

    def ask_for_whole(self, headers: Headers) -> None:
        """What is read or hashed must come in full, and in a form that is known."""
        if self._listing:
            headers[:] = [field for field in headers if field[0] not in _PARTIAL + _CACHED] + ASKED
        elif self._hashes:
            headers[:] = [field for field in headers if field[0] not in _PARTIAL]
            headers.append((b"accept-encoding", b"identity"))

    def takes(self, reply: Reply | None, data: bytes, end: bool) -> bool:
        return self._listing is not None and self._listing.takes(reply, data, end)

    def reply_head(self, status: int, headers: Headers) -> int:
        """Returns a `step`. A held reply goes on in steps, and is charged until it has."""
        if self._hashes:
            headers[:] = [field for field in headers if field[0] != b"accept-ranges"]
            if status < 300 and not self._head_only:
                self._verifier = Verifier(self._hashes)
        return 256 << 10 if self._listing else 0

    def reply_data(self, data: bytes) -> bytes:
        return self._verifier.feed(data) if self._verifier else data

    def reply_end(self) -> bytes:
        return self._verifier.end() if self._verifier else b""

    def close(self, event: Event) -> None:
        if self._listing:
            self._listing.close(event)
        self._listing = self._exchange = None  # The exchange refers back to this object.
