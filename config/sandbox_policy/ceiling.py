"""A policy under its ceiling. Whatever either of the two refuses is refused."""

from sandbox_policy.decider import Decider
from sandbox_policy.matching import Decision
from sandbox_policy.sealed import Budget, NetworkLimits, OnViolation

_CEILING = "the gateway's own policy: "
_MODEL_REPLY = 3600.0  # As long as the providers let one call take.
_MILDEST_FIRST = ("log", "rebuild", "quarantine")  # After a rebuild, the command runs again.


class Bounded:
    """Every answer that the gateway needs from a sandbox's policy and the ceiling, if it has one.

    `policies` has the sandbox's own first. Keys come from the last alone.
    """

    def __init__(self, own: Decider, ceiling: Decider | None = None) -> None:
        self.own = own
        self._above = [] if ceiling is None or ceiling is own else [ceiling]
        self.deciders = [own, *self._above]
        self.policies = [decider.policy for decider in self.deciders]
        first, last = self.policies[0], self.policies[-1]
        self.limits = NetworkLimits._make(map(min, first.network.limits, last.network.limits))
        # How long a model call may be silent. A seal does not tell a default from a written value.
        replies = first.network.limits.reply, last.network.limits.reply
        self.model_reply = min([_MODEL_REPLY if r == NetworkLimits().reply else r for r in replies])
        self.budget = Budget._make(map(min, first.inference.budget, last.inference.budget))
        self.on_violation = OnViolation._make(
            max(pair, key=_MILDEST_FIRST.index)
            for pair in zip(first.on_violation, last.on_violation, strict=True)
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
            if not refuses(decision):
                decision = ceiling.judge(method, scheme, host, port, path, query, overrides)
                if refuses(decision):
                    decision = decision._replace(reason=_CEILING + decision.reason)
                decisions.append(decision)
        return decisions

    def could_allow(self, host: str) -> bool:
        return all(decider.could_allow(host) for decider in self.deciders)

    def tunnel(self, host: str, port: int) -> bool:
        return all(decider.tunnel(host, port) for decider in self.deciders)

    def address_refusal(self, host: str, port: int, ip: str, own: bool) -> str | None:
        for decider in self.deciders:
            if reason := decider.address_refusal(host, port, ip, own):
                return reason if decider is self.own else _CEILING + reason
        return None

    def needs_inspector(self) -> bool:
        return any(decider.inspects for decider in self.deciders)


def refuses(decision: Decision) -> bool:
    return decision.action != "allow" and decision.action != "ask"
