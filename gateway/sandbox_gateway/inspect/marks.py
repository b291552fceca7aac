"""`marks=` and `ask-after=`: once a sandbox has asked for untrusted content, a way out needs a yes.

A mark is set before its request leaves, so before any of the reply comes. What goes out unasked
was complete before the marks were looked at: a body is read whole first, and on a WebSocket they
are looked at again for each message.
"""

from collections.abc import Awaitable

from sandbox_gateway.http.messages import Refusal, Request
from sandbox_gateway.inspect.answers import Answers
from sandbox_gateway.inspect.tally import Tally, counted, key_for
from sandbox_gateway.proxy.inspection import Body
from sandbox_gateway.proxy.outflow import Check, Part
from sandbox_policy.matching import Decision


class Marking(Check):
    """One request's dealings with its sandbox's marks."""

    def __init__(
        self, tally: Tally, answers: Answers | None, request: Request, decisions: list[Decision]
    ) -> None:
        self._tally, self._answers, self._decisions = tally, answers, decisions
        # A copy, for a person to see: a key may be added to the request itself.
        place = request.scheme, request.host, request.port, request.path, request.query
        self._shown = Request(request.method, *place, list(request.headers))
        self._unasked = [each for each in decisions if each.rule and each.rule.ask_after]
        self.marked: list[str] = []  # Those that this request was the first to set.

    async def asking(self, body: Body) -> list[Decision]:
        """The decisions that have turned into an ask since this was last called."""
        if self._unasked:
            await body.whole()
        turned = [each for each in self._unasked if await self._is_marked(each)]
        self._unasked = [each for each in self._unasked if each not in turned]
        return [each._replace(action="ask") for each in turned]

    async def mark(self) -> None:
        for name in (name for each in self._decisions if each.rule for name in each.rule.marks):
            if not await counted(self._tally.count(key_for(f"mark {name}"), 1, 1)):
                self.marked.append(name)

    def see(self, part: Part, data: bytes, end: bool) -> bytes | Awaitable[bytes]:
        if self._unasked and part in ("message", "control"):
            return self._message(data)
        return data

    async def _message(self, data: bytes) -> bytes:
        if asking := await self.asking(body := _Message(data)):
            if self._answers is None:
                raise Refusal("its rule needs an approval, and nobody can be asked here")
            await self._answers.require(self._shown, asking, body)
        return data

    async def _is_marked(self, decision: Decision) -> bool:
        for name in decision.rule.ask_after if decision.rule else ():
            if await counted(self._tally.count(key_for(f"mark {name}"), 0, 1)):
                return True
        return False


class _Message:
    def __init__(self, data: bytes) -> None:
        self._data = data

    async def whole(self) -> bytes:
        return self._data

    more = whole

    def replace(self, body: bytes) -> None:
        raise NotImplementedError
