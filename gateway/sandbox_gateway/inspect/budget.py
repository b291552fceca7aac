"""A sandbox's budget. A call is charged the most it can cost, then refunded what it did not use.

So neither concurrent calls nor a lost gateway can spend a token twice. A call that does not fit
beside those under way waits for their refunds; alone, it may have whatever is left.
"""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol

from sandbox_gateway.http.messages import Refusal
from sandbox_policy.sealed import Budget


class Answer(NamedTuple):
    """`tokens` is what was granted, or else what is left."""

    verdict: Literal["granted", "wait", "tokens", "requests"]
    tokens: int
    lease: str = ""


class Ledger(Protocol):
    """One sandbox's counters."""

    async def take(self, budget: Budget, least: int, most: int) -> Answer:
        """Atomically charge a request and `most` tokens or, with no call under way, the rest."""

    def settle(self, lease: str, tokens: int, requests: int) -> None:
        """Add these corrections, which are negative for a refund, and end the lease."""

    async def changed(self) -> None:
        """Returns when `take` is worth trying again."""


Store = Callable[[str], Ledger]  # From a sandbox's id.


def judge(budget: Budget, tokens: int, requests: int, busy: bool, least: int, most: int) -> Answer:
    """What to tell a call, given what is charged so far and whether others are under way."""
    left = budget.tokens - tokens
    if requests >= budget.requests:
        return Answer("requests", left)
    if not most or most <= left:
        return Answer("granted", most)
    return Answer("wait" if busy else "tokens" if least > left else "granted", left)


class MemoryLedger:
    def __init__(self) -> None:
        self._tokens = self._requests = self._under_way = 0
        self._settled = asyncio.Event()

    async def take(self, budget: Budget, least: int, most: int) -> Answer:
        answer = judge(budget, self._tokens, self._requests, self._under_way > 0, least, most)
        if answer.verdict == "granted":
            self._tokens += answer.tokens
            self._requests += 1
            self._under_way += 1
        return answer

    def settle(self, lease: str, tokens: int, requests: int) -> None:
        self._tokens += tokens
        self._requests += requests
        self._under_way -= 1
        self._settled.set()
        self._settled.clear()

    async def changed(self) -> None:
        await self._settled.wait()


async def reserve(
    ledger: Ledger, budget: Budget, least: int, most: int, patience: float, why: str = ""
) -> Answer:
    """A granted answer, or a Refusal. Running out is a limit reached, so it is no violation."""
    deadline = asyncio.get_running_loop().time() + patience
    while (answer := await ledger.take(budget, least, most)).verdict == "wait":
        if asyncio.get_running_loop().time() >= deadline:
            raise Refusal(
                "calls still under way have reserved the rest of this sandbox's token budget",
                429,
                violation=False,
            )
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                await ledger.changed()
    if answer.verdict == "granted":
        return answer
    reason = f"this sandbox's budget of {getattr(budget, answer.verdict)} {answer.verdict} is spent"
    if answer.verdict == "tokens":
        reason += f": {max(answer.tokens, 0)} are left, and this call needs about {least}{why}"
    raise Refusal(reason, violation=False, event={"rule": f"inference.budget.{answer.verdict}"})
