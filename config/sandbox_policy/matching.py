"""What it means for a rule to match, and how the verdicts on a path's readings combine.

The trie and the plain scan differ only in how they find the first rule that matches.
"""

import re
from collections.abc import Callable
from typing import Literal, NamedTuple

from sandbox_policy.readings import (
    fold,
    is_unusual,
    query_may_have,
    query_surely_has,
    readings,
    split,
)
from sandbox_policy.rules import REFUSING, Action, Rule, covers_method
from sandbox_policy.sealed import Backend

Pattern = tuple[str | None, ...]  # None is any one segment, and NUL any other star.


class Decision(NamedTuple):
    action: Action
    reason: str
    rule: Rule | None = None
    index: int = -1  # type: ignore[assignment]  # Of the rule, from 0.
    domain: Literal["network", "inference"] = "network"
    backend: Backend | None = None
    endpoint: str | None = None


FirstMatch = Callable[[list[str], bool], Decision]
_SCOPE = re.compile(r"/(@[^/%]+)%2F").search
NO_RULE = Decision("deny", "no rule allows it")
AMBIGUOUS = Decision("deny", "servers read this URL in different ways, and not all are allowed")
_REASONS = {
    "allow": "allowed by a rule",
    "deny": "denied by a rule",
    "ask": "a rule asks for approval",
    "drop": "dropped by a rule",
}


def by_rule(rule: Rule, index: int) -> Decision:
    return Decision(rule.action, _REASONS[rule.action], rule, index)


def patterns(rule: Rule) -> list[Pattern]:
    """The readings of a rule's own path, the literal one first. `/a%2Fb` is `/a/b` to some."""
    path = "/" + "/".join(rule.segments)
    if "*" not in path and not is_unusual(path):
        return [rule.segments]
    # NUL is in no canonical path, so it can mark the wildcards while %2A is decoded.
    marked = path.replace("*", "\0")
    found = readings(marked) or [marked]
    return [tuple(None if s == "\0" else s for s in split(reading)) for reading in found]


def verdict(
    decision: Decision,
    pattern: Pattern,
    literal_pattern: bool,
    method: str,
    segments: list[str],
    literal_reading: bool,
    query: str,
) -> Decision | None:
    """What one rule says of one reading of a request to its host; None if it does not match."""
    rule = decision.rule
    assert rule is not None
    if len(segments) < len(pattern) or (rule.exact and len(segments) > len(pattern)):
        return None
    if not covers_method(rule, method):
        return None
    pairs = [(p, s) for p, s in zip(pattern, segments, strict=False) if p is not None and p != s]
    if pairs and not all(fold(p) == fold(s) for p, s in pairs):
        return None
    # Allowing /a%2Fb does not allow /a/b.
    return on_path(decision, not pairs and (literal_pattern or not literal_reading), query)


def on_path(decision: Decision, surely: bool, query: str) -> Decision | None:
    """The same, once the method and the path match: `surely`, or only in another spelling."""
    rule = decision.rule
    assert rule is not None
    refusing = rule.action in REFUSING
    if surely and not refusing and (not rule.query or query_surely_has(query, rule.query)):
        return decision
    if (refusing or rule.inspected) and (not rule.query or query_may_have(query, rule.query)):
        # Another spelling must not slip past an inspected rule to a plain allow below it.
        return decision if refusing else AMBIGUOUS
    return None


def _on_reading(path: str, literal: bool, first_match: FirstMatch) -> Decision:
    """npm writes the package `@scope/name` as one segment. A rule that names the scope has it."""
    decision = first_match(split(path), literal)
    if decision.action == "allow" or decision is AMBIGUOUS or (scope := _SCOPE(path)) is None:
        return decision
    scoped = first_match(split(f"{path[: scope.end(1)]}/{path[scope.end() :]}"), literal)
    if scoped.rule is None or scope[1] not in scoped.rule.segments:
        return decision
    return scoped if decision.rule is None or scoped.index < decision.index else decision


def over_readings(path: str, first_match: FirstMatch) -> Decision:
    """The strictest of the decisions on each reading of `path`."""
    found = readings(path)
    if found is None:
        return AMBIGUOUS
    result = _on_reading(found[0], True, first_match)
    if result.action in REFUSING:
        return result
    for reading in found[1:]:
        other = _on_reading(reading, False, first_match)
        if other.rule is None:
            return AMBIGUOUS
        if other.action in REFUSING:
            return other
        assert result.rule is not None
        if other.rule.inspected and other.rule.conditions != result.rule.conditions:
            if result.rule.inspected:
                return AMBIGUOUS
            result = other
    return result
