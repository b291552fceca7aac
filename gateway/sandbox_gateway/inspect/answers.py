"""The answers that one sandbox has had under `for=`, each for one host within one rule."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from sandbox_gateway.http.messages import Refusal, Request
from sandbox_gateway.proxy.inspection import Body
from sandbox_policy.matching import Decision

# Given the request, the decision that asks and the whole body. Returns, or raises Refusal.
Ask = Callable[[Request, Decision, bytes], Awaitable[None]]


@dataclass
class _Question:
    """Requests take turns, so that if the one that asks is withdrawn, the next asks."""

    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    refusal: Refusal | None = None


class Answers:
    def __init__(self, ask: Ask) -> None:
        self._ask = ask
        self._until: dict[object, float] = {}
        self._open: WeakValueDictionary[object, _Question] = WeakValueDictionary()

    async def require(self, request: Request, decisions: list[Decision], body: Body) -> None:
        """Return once a yes covers the request. Of two rules that ask, the briefer one binds."""
        asking = [each for each in reversed(decisions) if each.action == "ask"]
        decision = min(asking, key=_lasts)
        if not _lasts(decision):
            await self._ask(request, decision, await body.whole())
            return
        key = request.host, *(each.rule for each in asking)
        if self._covers(key):
            return
        whole = await body.whole()
        question = self._open.setdefault(key, _Question())
        async with question.turn:
            if no := question.refusal:
                raise Refusal(no.reason, no.status, violation=False, event=no.event.copy())
            if self._covers(key):
                return
            try:
                await self._ask(request, decision, whole)
            except Refusal as refusal:
                question.refusal = refusal  # For those that wait now. A later one asks anew.
                del self._open[key]
                raise
            self._until[key] = _now() + _lasts(decision)

    def _covers(self, key: object) -> bool:
        return _now() < self._until.get(key, 0)


def _lasts(decision: Decision) -> int:
    return decision.rule.lasts if decision.rule else 0


def _now() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)  # It runs on while a laptop sleeps.
