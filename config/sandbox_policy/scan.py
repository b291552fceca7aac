"""A plain first-match scan: the reference that the trie is tested and measured against."""

from collections.abc import Sequence
from functools import partial

from sandbox_policy.matching import NO_RULE, Decision, by_rule, over_readings, patterns, verdict
from sandbox_policy.rules import Rule, covers_host


class Scan:
    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = [(r, by_rule(r, n), patterns(r), r.globbed) for n, r in enumerate(rules)]

    def decide(
        self, method: str, scheme: str, host: str, port: int, path: str, query: str = ""
    ) -> Decision:
        first_match = partial(self.first_match, method.upper(), scheme, host, port, query=query)
        return over_readings(path, first_match)

    def first_match(
        self,
        method: str,
        scheme: str,
        host: str,
        port: int,
        segments: list[str],
        literal: bool,
        query: str,
    ) -> Decision:
        """The decision on one reading of a path."""
        for rule, decision, spellings, globbed in self._rules:
            if rule.scheme == scheme and rule.port == port and covers_host(rule.host, host):
                for n, pattern in enumerate(spellings):
                    if globbed:
                        from sandbox_policy.globbed import alone  # noqa: PLC0415

                        found = alone(decision, pattern, method, segments, query)
                    else:
                        found = verdict(decision, pattern, n == 0, method, segments, literal, query)
                    if found is not None:
                        return found
        return NO_RULE
