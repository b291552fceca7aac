"""A remote sandbox's budget where there is no Valkey. Its sidecar keeps a copy of the counts.

A call leaves only once the sidecar has confirmed its charge, so another replica, or this one after
a restart, can go on from the sidecar's copy. The same goes for its tally.
"""

import asyncio
import collections
from typing import Any

from sandbox_gateway.http.messages import Refusal
from sandbox_gateway.inspect.budget import Answer, MemoryLedger
from sandbox_gateway.inspect.tally import MemoryTally
from sandbox_gateway.link.channel import Channel
from sandbox_policy.sealed import Budget

_PATIENCE = 10.0


class RemoteLedger:
    def __init__(self) -> None:
        self._here, self._tally = MemoryLedger(), MemoryTally()
        self._tokens = self._requests = 0  # In all.
        self._elsewhere = 0, 0  # The part of those that `_here` has not seen.
        self._channel: Channel | None = None
        self._unconfirmed: collections.deque[asyncio.Event] = collections.deque()

    def link(self, channel: Channel, spent: list[Any] | None) -> None:
        """`spent` can only raise the counts. A sidecar that sends none keeps no copy."""
        self._channel, self._unconfirmed = None if spent is None else channel, collections.deque()
        tokens, requests, *tally = spent or (0, 0)
        for key, count in tally[0].items() if tally else ():
            self._tally.counts[key] = max(count, self._tally.counts.get(key, 0))
        tokens, requests = max(0, tokens - self._tokens), max(0, requests - self._requests)
        self._elsewhere = self._elsewhere[0] + tokens, self._elsewhere[1] + requests
        self._add(tokens, requests)

    def confirm(self) -> None:
        if self._unconfirmed:
            self._unconfirmed.popleft().set()

    async def take(self, budget: Budget, least: int, most: int) -> Answer:
        tokens, requests = self._elsewhere
        rest = budget._replace(tokens=budget.tokens - tokens, requests=budget.requests - requests)
        answer = await self._here.take(rest, least, most)
        if answer.verdict == "granted":
            try:
                await asyncio.wait_for(self._add(answer.tokens, 1).wait(), _PATIENCE)
            except BaseException as error:
                self.settle(answer.lease, -answer.tokens, -1)
                if isinstance(error, TimeoutError):
                    reason = "the sidecar did not confirm this call's charge"
                    raise Refusal(reason, 503, violation=False) from None
                raise
        return answer

    async def count(self, key: str, more: int, most: int) -> int:
        """Even a look is confirmed: the sidecar may have gone on with another replica."""
        if self._channel is None:
            reason = "this sidecar is too old to keep the counts of send= and marks="
            raise Refusal(reason, 503, violation=False)
        before = self._tally.count(key, more, most)
        try:
            await asyncio.wait_for(self._add(0, 0).wait(), _PATIENCE)
        except TimeoutError:
            raise Refusal("the sidecar did not confirm a count", 503, violation=False) from None
        return before

    def settle(self, lease: str, tokens: int, requests: int) -> None:
        self._here.settle(lease, tokens, requests)
        self._add(tokens, requests)

    async def changed(self) -> None:
        await self._here.changed()

    def _add(self, tokens: int, requests: int) -> asyncio.Event:
        self._tokens += tokens
        self._requests += requests
        confirmed = asyncio.Event()
        if self._channel:
            self._unconfirmed.append(confirmed)
            tally = [self._tally.counts] if self._tally.counts else []
            self._channel.send("spent", spent=[self._tokens, self._requests, *tally])
        else:
            confirmed.set()
        return confirmed
