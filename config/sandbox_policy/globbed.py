"""The rules that have `**` or a `*` inside a segment or label, compiled. The trie asks here.

One automaton finds those that match to the letter. Another finds, among those that refuse or
inspect, the ones that match in any spelling.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

from sandbox_policy.automaton import Hosts, Node, run
from sandbox_policy.matching import NO_RULE, Decision, on_path, patterns
from sandbox_policy.rules import REFUSING, covers_method
from sandbox_policy.wildcards import Parts, fits, fold_part, matches, may_fit

_Origin = tuple[str, int, str]


class Globbed:
    def __init__(
        self, ranked: Sequence[tuple[int, Decision]], is_any: Callable[[str], bool]
    ) -> None:
        self._decisions, self._is_any = dict(ranked), is_any
        self._strict: dict[_Origin, Node] = defaultdict(Node)
        self._loose: dict[_Origin, Node] = defaultdict(Node)
        for rank, decision in ranked:
            rule = decision.rule
            assert rule is not None
            origin, parts = (rule.host, rule.port, rule.scheme), patterns(rule)[0]
            ends = []
            if rule.action not in REFUSING:
                ends.append(self._strict[origin].add(parts))
            if rule.action in REFUSING or rule.inspected:
                ends.append(self._loose[origin].add(tuple(p and fold_part(p) for p in parts)))
            for node in ends:
                (node.at if rule.exact else node.below).append(rank)
        hosts = {host for host, _, _ in (*self._strict, *self._loose)}
        self._has_any = "*" in hosts
        self._hosts = Hosts(host for host in hosts if "*" in host and host != "*")

    def first_match(
        self, method: str, origin: _Origin, segments: list[str], query: str, unranked: int
    ) -> tuple[int, Decision]:
        """The rank and the decision of the earliest that matches one reading of a request."""
        host, port, scheme = origin
        names = [host, *self._hosts.covering(host)]
        if self._has_any and self._is_any(host):
            names.append("*")
        origins = [(name, port, scheme) for name in names]
        surely = run(filter(None, map(self._strict.get, origins)), segments)
        maybe = run(filter(None, map(self._loose.get, origins)), segments, loose=True)
        for rank in sorted(surely | maybe):
            decision = self._decisions[rank]
            assert decision.rule is not None
            if covers_method(decision.rule, method.upper()):
                if found := on_path(decision, rank in surely, query):
                    return rank, found
        return unranked, NO_RULE


def alone(
    decision: Decision, parts: Parts, method: str, segments: list[str], query: str
) -> Decision | None:
    """What one such rule says, found with no automaton. The plain scan asks here."""
    rule = decision.rule
    assert rule is not None
    if not covers_method(rule, method) or not matches(parts, segments, rule.exact, may_fit):
        return None
    return on_path(decision, matches(parts, segments, rule.exact, fits), query)
