"""One budget for all the builds of a run.

A ledger goes by the sandbox, and a rebuild makes a new one. So what is charged is also added up in
the run's tally, and each build has what the earlier ones left.
"""

from sandbox_gateway.inspect.budget import Answer, Ledger, MemoryLedger, Store
from sandbox_gateway.inspect.tally import key_for
from sandbox_gateway.sandbox.shared_tally import FileTally
from sandbox_policy.sealed import Budget

_NO_BOUND = (1 << 63) - 1


def across_builds(store: Store | None, tally: FileTally) -> Store:
    return lambda sandbox: _Rebuilt(store(sandbox) if store else MemoryLedger(), tally, sandbox)


class _Rebuilt:
    def __init__(self, ledger: Ledger, tally: FileTally, sandbox: str) -> None:
        self._ledger, self._tally = ledger, tally
        self._earlier = [self._spent_before(sandbox, unit) for unit in ("tokens", "requests")]

    async def take(self, budget: Budget, least: int, most: int) -> Answer:
        tokens, requests = self._earlier
        left = Budget(budget.tokens - tokens, budget.requests - requests)
        answer = await self._ledger.take(left, least, most)
        if answer.verdict == "granted":
            self._add("budget tokens", answer.tokens)
            self._add("budget requests", 1)
        return answer

    def settle(self, lease: str, tokens: int, requests: int) -> None:
        self._ledger.settle(lease, tokens, requests)
        self._add("budget tokens", tokens)
        self._add("budget requests", requests)

    async def changed(self) -> None:
        await self._ledger.changed()

    def _spent_before(self, sandbox: str, unit: str) -> int:
        """Noted once, since a sandbox that is linked again keeps its ledger. 0 is no note yet."""
        note = f"budget {unit} before {sandbox}"
        if not self._add(note, 0):
            self._add(note, 1 + self._add(f"budget {unit}", 0))
        return self._add(note, 0) - 1

    def _add(self, name: str, more: int) -> int:
        return self._tally.count(key_for(name), more, _NO_BOUND)
