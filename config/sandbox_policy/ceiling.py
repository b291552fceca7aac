"""A policy under its ceilings. Whatever one of them refuses is refused.

This half answers for each request. `ceiling_keys` has the half that is settled at creation.
"""

from functools import lru_cache
from typing import Final

from sandbox_policy.decider import Decider
from sandbox_policy.matching import NO_RULE, Decision
from sandbox_policy.sealed import Budget, NetworkLimits, OnViolation, from_json

CEILING: Final = "the ceiling: "
_GATEWAYS: Final = "the gateway's own policy: "
_MODEL_REPLY = 3600.0  # As long as the providers let one call take.
_MILDEST_FIRST = ("log", "rebuild", "quarantine")  # After a rebuild, the command runs again.


def _compile(sealed: str) -> Decider:
    return Decider(from_json(sealed))


_compiled: Final = lru_cache(maxsize=8)(_compile)


class Bounded:
    """Every answer that the gateway needs from a sandbox's policy and its ceilings.

    `policies` has the sandbox's own, those sealed into it, then a shared gateway's `ceiling`. Keys
    come from the one at `keeper` alone, and `whose` starts each one's reasons.
    """

    def __init__(self, own: Decider, ceiling: Decider | None = None) -> None:
        self.own = own
        self._sealed = [_compiled(text) for _, text in own.policy.ceilings]
        shared = [] if ceiling is None or ceiling is own else [ceiling]
        self._above = [*self._sealed, *shared]
        self.deciders = [own, *self._above]
        self.whose = ["", *[CEILING] * len(self._sealed), *[_GATEWAYS] * len(shared)]
        self.keeper = -1 if shared else 0
        self.policies = every = [decider.policy for decider in self.deciders]
        limits = [policy.network.limits for policy in every]
        self.limits = NetworkLimits._make(map(min, limits[0], *limits))
        # How long a model call may be silent. A seal does not tell a default from a written value.
        replies = [each.reply for each in limits]
        self.model_reply = min([_MODEL_REPLY if r == NetworkLimits().reply else r for r in replies])
        budgets = [policy.inference.budget for policy in every]
        self.budget = Budget._make(map(min, budgets[0], *budgets))
        self.on_violation = OnViolation._make(
            max(responses, key=_MILDEST_FIRST.index)
            for responses in zip(*[policy.on_violation for policy in every], strict=True)
        )

    def judge(
        self,
        method: str,
        scheme: str,
        host: str,
        port: int,
        path: str,
        query: str,
        overrides: tuple[str, ...],
    ) -> list[Decision]:
        """Each policy's decision, as far as the first that refuses, which is then the last."""
        decision = self.own.judge(method, scheme, host, port, path, query, overrides)
        decisions = [decision]
        for ceiling in self._above:
            # Where a sealed ceiling refuses too, advice to add a rule would mislead.
            unlisted = decision is NO_RULE and ceiling in self._sealed
            if unlisted or not refuses(decision):
                found = ceiling.judge(method, scheme, host, port, path, query, overrides)
                if refuses(found):
                    whose = self.whose[self.deciders.index(ceiling)]
                    found = found._replace(reason=whose + found.reason)
                elif unlisted:
                    continue
                decision = found
                decisions.append(decision)
        return decisions

    def could_allow(self, host: str) -> bool:
        return all(decider.could_allow(host) for decider in self.deciders)

    def tunnel(self, host: str, port: int) -> bool:
        return all(decider.tunnel(host, port) for decider in self.deciders)

    def address_refusal(self, host: str, port: int, ip: str, own: bool) -> str | None:
        for decider, whose in zip(self.deciders, self.whose, strict=True):
            if reason := decider.address_refusal(host, port, ip, own):
                return whose + reason
        return None

    def needs_inspector(self) -> bool:
        return any(decider.inspects for decider in self.deciders)


def refuses(decision: Decision) -> bool:
    return decision.action != "allow" and decision.action != "ask"
