"""The few rules, among thousands, that bear on one request or on one other rule.

A rule is filed under what it fixes: labels, segments and one query parameter, all blurred. So a
lookup may give too many rules and never too few, and the real decider has the last word.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, TypeVar

from sandbox_policy.decider import Decider
from sandbox_policy.matching import patterns
from sandbox_policy.readings import Query, decode, fold, literal, parse_query, readings, split
from sandbox_policy.rules import REFUSING, Rule
from sandbox_policy.sealed import Policy
from sandbox_policy.wildcards import GAP, STAR
from sandbox_tools.authoring.samples import Sample

T = TypeVar("T")
# By place: a segment's number, a label's counted down from -1, "" or a parameter's `?name`.
_Facts = dict[int | str, str]
_Places = tuple[int | str, ...]


class Index:
    def __init__(self, rules: Sequence[Rule]) -> None:
        self._filed: dict[_Places, list[tuple[_Facts, int]]] = defaultdict(list)
        self._tables: dict[tuple[_Places, _Places], dict[tuple[str, ...], list[int]]] = {}
        self._shapes: dict[str, set[_Places]] = defaultdict(set)  # By their parameter, or "".
        uses = Counter(pair for rule in rules for pair in _parameters(rule.query))
        for number, rule in enumerate(rules):
            rarest = sorted(_parameters(rule.query), key=uses.__getitem__)[:1]
            for pattern in patterns(rule):
                facts = _facts(rule, pattern) | dict(rarest)
                self._filed[tuple(facts)].append((facts, number))
                self._shapes[rarest[0][0] if rarest else ""].add(tuple(facts))

    def matching(self, sample: Sample) -> set[int]:
        """The numbers of the rules that might match some reading of a request."""
        found: set[int] = set()
        for reading in readings(sample.path) or [literal(sample.path)]:
            plain = _facts(sample, split(reading))
            for name, value in (("", plain[""]), *_parameters(parse_query(sample.query))):
                facts = plain | {name: value}
                for shape in self._shapes.get(name, ()):
                    if all(place in facts for place in shape):
                        found.update(self._agreeing(shape, facts))
        return found

    def meeting(self, rule: Rule, most: int) -> set[int] | None:
        """Those that might match a request that `rule` decides, unless that is over `most` work."""
        if len(self._filed) > most:
            return None
        # A deny is met by one value among several, so its parameters rule nothing out.
        asked = {} if rule.action in REFUSING else dict(_parameters(rule.query))
        found = [
            self._agreeing(shape, facts)
            for facts in (_facts(rule, pattern) | asked for pattern in patterns(rule))
            for shape in self._filed
        ]
        return set().union(*found) if sum(map(len, found)) <= most else None

    def _agreeing(self, shape: _Places, facts: _Facts) -> list[int]:
        shared = tuple(place for place in shape if place in facts)
        if (shape, shared) not in self._tables:
            table = self._tables[shape, shared] = defaultdict(list)
            for filed, number in self._filed[shape]:
                table[tuple(filed[place] for place in shared)].append(number)
        return self._tables[shape, shared].get(tuple(facts[place] for place in shared), [])


def narrowed(rules: Iterable[Rule], build: Callable[[Sequence[Rule]], T]) -> Callable[[Sample], T]:
    """For each sample, what `build` makes of just the rules that might match it, in their order."""
    distinct = list(dict.fromkeys(rules))
    index = Index(distinct)

    @lru_cache(maxsize=256)
    def of_rules(numbers: frozenset[int]) -> T:
        return build([distinct[number] for number in sorted(numbers)])

    @lru_cache(maxsize=256)
    def of_url(*url: Any) -> T:
        return of_rules(frozenset(index.matching(Sample("", *url))))

    return lambda sample: of_url(*sample[1:])


def decider_with(policy: Policy, rules: Sequence[Rule]) -> Decider:
    """As if the policy had those rules in place of its own."""
    return Decider(policy._replace(network=policy.network._replace(rules=tuple(rules))))


def deciders(policy: Policy) -> Callable[[Sample], Decider]:
    return narrowed(policy.network.rules, partial(decider_with, policy))


def positions(rules: Sequence[Rule]) -> dict[Rule, int]:
    """Where each rule first stands."""
    first: dict[Rule, int] = {}
    for number, rule in enumerate(rules):
        first.setdefault(rule, number)
    return first


def _facts(origin: Rule | Sample, segments: Sequence[str | None]) -> _Facts:
    # The empty label tells `a.test` from `b.a.test`.
    labels = origin.host[2:] if origin.host[:2] in ("*", "*.") else f".{origin.host}"
    facts: _Facts = {"": f"{origin.scheme}:{origin.port}"}
    named = enumerate(reversed(labels.split(".")) if labels else ())
    facts.update((~n, label) for n, label in named if "*" not in label)
    for n, segment in enumerate(segments):
        if segment is None or (isinstance(origin, Rule) and STAR in segment):
            if segment == GAP:  # What follows has no fixed place.
                break
        else:
            facts[n] = fold(segment)
    return facts


def _parameters(query: Query) -> Iterator[tuple[str, str]]:
    for name, value in query:
        yield "?" + _blur(fold(decode(name)).partition("[")[0]), _blur(fold(decode(value)))


def _blur(text: str) -> str:
    """Servers differ on the spaces, dots and underscores in a query."""
    return re.sub(r"[\s._]", "", text)
