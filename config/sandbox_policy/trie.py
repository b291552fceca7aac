"""The rules, compiled: a decision costs the URL's length and the wildcards on its way.

Nodes are keyed by folded segments, so one walk finds every rule that could match under any letter
case. Each rule found is then confirmed, and the earliest wins.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from sys import intern
from typing import Final

from sandbox_policy.collector import paused_collector
from sandbox_policy.matching import (
    NO_RULE,
    Decision,
    Pattern,
    by_rule,
    over_readings,
    patterns,
    verdict,
)
from sandbox_policy.readings import fold, is_unusual, split
from sandbox_policy.rules import METHODS, Action, Rule, covers_host, covers_method

# The rule's rank, its decision, one reading of its path, and whether that is the literal one.
_Entry = tuple[int, Decision, Pattern, bool]
_Origin = tuple[str, int, str]
_FirstMatch = Callable[[str, _Origin, list[str], str, int], tuple[int, Decision]]
_UNRANKED: Final = 1 << 29
_NO_METHODS: frozenset[str] = frozenset()


class _Node:
    """In a large trie a decision's time is mostly cache misses, and merely to read an attribute
    touches the object in it. So an ordinary walk reads neither `entries` nor `rank`, and an `only`
    child, which is what most nodes have, needs no dictionary.
    """

    __slots__ = ("children", "decision", "entries", "key", "methods", "only", "rank", "star")

    def __init__(self, key: str = "") -> None:
        self.key = intern(key)
        self.only: _Node | None = None
        self.children: dict[str, _Node] | None = None
        self.star: _Node | None = None
        self.entries: list[_Entry] | None = None
        # For these methods and a lower-case path, reaching this node matches its first entry.
        self.methods, self.rank, self.decision = _NO_METHODS, _UNRANKED, NO_RULE

    def child(self, key: str) -> "_Node":
        """Made if there is none yet."""
        if self.children is None:
            only = self.only = self.only or _Node(key)
            if only.key == key:
                return only
            self.children, self.only = {only.key: only}, None
        found = self.children.get(key) or _Node(key)
        self.children[found.key] = found
        return found


class Trie:
    def __init__(self, rules: Sequence[Rule], is_any: Callable[[str], bool] | None = None) -> None:
        """`is_any` says which hosts `*` covers, if not every public one."""
        self._is_any: Callable[[str], bool] = is_any or partial(covers_host, "*")
        self._has_any = False
        self._hosts: dict[_Origin, _Node] = {}
        self._suffixes: dict[_Origin, _Node] = {}  # `*.example.com` is under "example.com".
        self._globbed: _FirstMatch | None = None
        rank = self._depth = 0
        globbed: list[tuple[int, Decision]] = []
        with paused_collector():
            for index, rule in enumerate(rules):
                decision = by_rule(rule, index)
                for n, pattern in enumerate(patterns(rule)):
                    if rule.globbed:
                        globbed.append((rank, decision))
                    else:
                        self._insert(rule, rank, decision, pattern, n == 0)
                    rank += 1
            if globbed:
                from sandbox_policy.globbed import Globbed  # noqa: PLC0415

                self._globbed = Globbed(globbed, self._is_any).first_match

    def _insert(
        self, rule: Rule, rank: int, decision: Decision, pattern: Pattern, literal: bool
    ) -> None:
        table = self._suffixes if rule.host[0] == "*" else self._hosts
        origin = (rule.host.removeprefix("*."), rule.port, rule.scheme)
        self._has_any = self._has_any or rule.host == "*"
        node = table.get(origin) or table.setdefault(origin, _Node())
        self._depth = max(self._depth, len(pattern))
        simple = literal and not rule.exact and not rule.query
        for segment in pattern:
            if segment is None:
                node.star = node.star or _Node()
                node = node.star
            else:
                key = fold(segment)
                simple = simple and key == segment
                node = node.child(key)
        if node.entries is None:
            node.entries = []
            if simple:
                node.methods = _covered(rule.methods, rule.action)
                node.rank, node.decision = rank, decision
        node.entries.append((rank, decision, pattern, literal))

    def decide(
        self, method: str, scheme: str, host: str, port: int, path: str, query: str = ""
    ) -> Decision:
        """Decide on a canonical host and path and a raw query. An upgrade's method is "WS"."""
        origin = (host, port, scheme)
        if is_unusual(path):
            return self._decide_unusual(method, origin, path, query)
        lower = path.lower()
        keys = lower[1:].split("/")
        if not keys[-1]:
            keys.pop()
        return self._walk(method, origin, keys, keys if lower == path else split(path), True, query)

    def _decide_unusual(self, method: str, origin: _Origin, path: str, query: str) -> Decision:
        def first_match(segments: list[str], literal: bool) -> Decision:
            keys = [fold(segment) for segment in segments[: self._depth]]
            return self._walk(method, origin, keys, segments, literal, query)

        return over_readings(path, first_match)

    def _walk(
        self,
        method: str,
        origin: _Origin,
        keys: list[str],
        segments: list[str],
        literal: bool,
        query: str,
    ) -> Decision:
        reached: _Node | None = None  # The earliest of those that match by being reached.
        best, result, depth, end = _UNRANKED, NO_RULE, 0, len(keys)
        if self._globbed is not None:
            best, result = self._globbed(method, origin, segments, query, best)
        node = self._hosts.get(origin)
        pending = self._wildcard_roots(*origin) if self._suffixes else []
        while True:
            while node is not None:
                if method in node.methods and keys is segments:
                    if reached is None or node.rank < reached.rank:
                        reached = node
                elif node.entries is not None:
                    verb = method.upper()
                    for rank, decision, pattern, own in node.entries:
                        if rank > best:
                            break
                        if found := verdict(decision, pattern, own, verb, segments, literal, query):
                            best, result = rank, found
                            break
                if depth == end:
                    break
                if node.star is not None:
                    pending.append((node.star, depth + 1))
                if node.children is not None:
                    node = node.children.get(keys[depth])
                elif (node := node.only) is not None and node.key != keys[depth]:
                    break
                depth += 1
            if not pending:
                break
            node, depth = pending.pop()
        if reached is not None and (result is NO_RULE or reached.rank < best):
            return reached.decision
        return result

    def _wildcard_roots(self, host: str, port: int, scheme: str) -> list[tuple[_Node, int]]:
        roots = []
        if self._has_any and (node := self._suffixes.get(("*", port, scheme))):
            if self._is_any(host):
                roots.append((node, 0))
        while host := host.partition(".")[2]:
            if node := self._suffixes.get((host, port, scheme)):
                roots.append((node, 0))
        return roots


@cache
def _covered(methods: frozenset[str], action: Action) -> frozenset[str]:
    rule = Rule(methods, "", "", 0, (), action=action)
    return frozenset(method for method in METHODS if covers_method(rule, method))
