"""A plain first-match scan: the reference that the trie is tested and measured against."""

from collections.abc import Sequence
from functools import partial

from sandbox_policy.matching import NO_RULE, Decision, by_rule, over_readings, patterns, verdict
from sandbox_policy.rules import Rule, covers_host


class Scan:
    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = [(rule, by_rule(rule, n), patterns(rule)) for n, rule in enumerate(rules)]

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
        for rule, decision, spellings in self._rules:
            if rule.scheme == scheme and rule.port == port and covers_host(rule.host, host):
                for n, pattern in enumerate(spellings):
                    found = verdict(decision, pattern, n == 0, method, segments, literal, query)
                    if found is not None:
                        return found
        return NO_RULE
