"""A few requests that stand for all the requests that a rule matches.

Rules only ever ask for a value, never for its absence. So a request that has fresh values wherever
it is free matches another rule only if every request of its method and depth does. That makes a
question about all requests one about a handful, which the real decider then answers. With `**`
or a `*` inside a name, two rules meet in more than one way, and `meeting` finds those.
"""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple
from urllib.parse import quote

from sandbox_policy.apis import ROUTES, bases
from sandbox_policy.canonical import Url
from sandbox_policy.matching import Pattern, patterns
from sandbox_policy.readings import Query, fold, query_may_have
from sandbox_policy.rules import REFUSING, Rule, covers_host, covers_method, is_glob_host
from sandbox_policy.sealed import Backend
from sandbox_policy.wildcards import GAP, host_parts
from sandbox_tools.authoring.meeting import Sequences

_USUAL = ("GET", "POST", "PUT", "PATCH", "DELETE", "HEAD", "OPTIONS", "WS")


class Sample(NamedTuple):
    """In the order that `decide` takes."""

    method: str
    scheme: str
    host: str
    port: int
    path: str
    query: str = ""

    def __str__(self) -> str:
        return f"{self.method} {Url(*self[1:])}"


class Sampler:
    """Makes samples that are fresh with respect to `rules`."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        rules = list(rules)
        self._patterns = {rule: patterns(rule) for rule in rules}
        shapes = [pattern for found in self._patterns.values() for pattern in found]
        self._literals = {segment for pattern in shapes for segment in pattern if segment}
        self._depths = sorted({len(pattern) + extra for pattern in shapes for extra in (0, 1)})
        words = self._literals | {label for rule in rules for label in rule.host.split(".")}
        taken = {fold(word) for word in words} | {fold(v) for r in rules for _, v in r.query}
        self._fresh = next(w for n in itertools.count() if (w := f"x{n or ''}") not in taken)
        zone = self._fresh if any(rule.host == "*.example" for rule in rules) else "example"
        self._any_host = f"{self._fresh}.{zone}"
        named = sorted({method for rule in rules for method in rule.methods} - {"ANY", *_USUAL})
        self._methods = [*_USUAL, *named, "OTHER"]
        self._glob_hosts = self._glob_paths = None
        if any(is_glob_host(rule.host) for rule in rules):
            hosts = (host_parts(rule.host) for rule in rules if rule.host != "*")
            self._glob_hosts = Sequences(hosts, in_path=False)
        if any(rule._replace(host="").globbed for rule in rules):
            self._glob_paths = Sequences((p for r in rules for p in self._whole(r)), in_path=True)

    def is_ambiguous(self, rule: Rule) -> bool:
        """Whether servers read the rule's own path in more than one way."""
        return len(self._patterns.get(rule, ())) > 1

    def within(self, rule: Rule) -> Iterator[Sample]:
        """Samples that `rule` matches."""
        return self.between(rule, rule._replace(segments=(), exact=False, query=()))

    def between(self, rule: Rule, other: Rule) -> Iterator[Sample]:
        """Samples that `rule` matches to the letter, and `other` in any spelling."""
        if (rule.scheme, rule.port) != (other.scheme, other.port):
            return
        if not (hosts := self._hosts(rule, other)):
            return
        methods = [m for m in self._methods if covers_method(rule, m) and covers_method(other, m)]
        if not methods:
            return
        paths, queries = self._paths(rule, other), self._queries(rule, other)
        for host, path, query, method in itertools.product(hosts, paths, queries, methods):
            yield Sample(method, rule.scheme, host, rule.port, path, query)

    def _hosts(self, rule: Rule, other: Rule) -> list[str]:
        named = [each.host for each in (rule, other) if each.host != "*"]
        if self._glob_hosts and named:
            found = self._glob_hosts.between(host_parts(named[0]), host_parts(named[-1]), False)
            hosts = [".".join(reversed(labels)) for labels in found]
            return [host for host in hosts if named[1:] or covers_host("*", host)]
        if covers_host(rule.host, other.host):
            return [self._host(other)]
        return [self._host(rule)] if covers_host(other.host, rule.host) else []

    def _host(self, rule: Rule) -> str:
        return self._any_host if rule.host == "*" else rule.host.replace("*", self._fresh)

    def _whole(self, rule: Rule) -> list[Pattern]:
        found = self._patterns.get(rule) or patterns(rule)
        return [pattern if rule.exact else (*pattern, GAP) for pattern in found]

    def _paths(self, rule: Rule, other: Rule) -> Iterable[str]:
        if self._glob_paths is None:
            return self._plain_paths(rule, other)
        ways = (False, True) if other.action in REFUSING or other.inspected else (False,)
        pairs = itertools.product(self._whole(rule), self._whole(other), ways)
        paths = [self._path(found) for pair in pairs for found in self._glob_paths.between(*pair)]
        if self.is_ambiguous(rule) and not other.globbed:
            paths += self._plain_paths(rule, other)
        return dict.fromkeys(paths)

    def _plain_paths(self, rule: Rule, other: Rule) -> Iterator[str]:
        own = self._patterns.get(rule) or patterns(rule)
        for mine, theirs in itertools.product(own, self._patterns.get(other) or patterns(other)):
            pairs = list(itertools.zip_longest(mine, theirs))
            if any(a and b and fold(a) != fold(b) for a, b in pairs):
                continue
            ends = {len(p) for p, r in ((mine, rule), (theirs, other)) if r.exact}
            if ends - {len(pairs)}:
                continue
            depths = ends or {len(pairs), *(d for d in self._depths if d > len(pairs))}
            # A deny also catches /ADMIN, which an earlier allow of /admin does not.
            plain = tuple(a or b for a, b in pairs)
            shifted = tuple(a or (b and self._respell(b)) for a, b in pairs)
            for pattern in dict.fromkeys([plain, shifted]):
                for depth in sorted(depths):
                    yield self._path(pattern + (None,) * (depth - len(pattern)))
            if mine is not own[0]:
                # The rule's own spelling, with what the other asks of this later reading of it.
                asked = (b for a, b in pairs[: len(mine)] if a is None)
                filled = tuple(segment or next(asked, None) for segment in own[0])
                yield self._path(filled + plain[len(mine) :])

    def _path(self, pattern: Pattern) -> str:
        segments = (self._fresh if segment is None else segment for segment in pattern)
        return "/" + "/".join(_encode(segment) for segment in segments)

    def _respell(self, segment: str) -> str:
        padded = (segment + "." * n for n in itertools.count(1))
        spellings = itertools.chain([segment.swapcase(), segment.title()], padded)
        return next(s for s in spellings if s not in self._literals and s != segment)

    def _queries(self, rule: Rule, other: Rule) -> list[str]:
        own = as_query(rule.query)
        more = tuple(pair for pair in other.query if not query_may_have(own, (pair,)))
        # Given twice, a parameter meets a deny and no allow.
        doubt = tuple((name, self._fresh) for name, _ in more)
        return list(dict.fromkeys(map(as_query, (rule.query + more, rule.query + more + doubt))))


def _encode(text: str, safe: str = "%!$&'()*+,;=:@\\") -> str:
    return quote(text, safe=safe, errors="surrogateescape")


def as_query(pairs: Query) -> str:
    return "&".join(f"{_encode(name, '')}={_encode(value, '')}" for name, value in pairs)


def backend_rules(backend: Backend) -> list[Rule]:
    """A backend's routes as rules, to sample from. They match a little more than the routes do."""
    rules = list(backend.routes)
    for method, regex, _name in ROUTES[backend.api]:
        below = _expand(re.sub(r"\[[^\]]*\]\[[^\]]*\]\*", "x", regex))
        for path in (base + each for each in below for base in bases(backend)):
            named = tuple(path.split("/")[1:])
            free = tuple("*" if s.partition(":")[0] == "x" else s for s in named)
            origin = (backend.scheme, backend.host, backend.port)
            rules += [Rule(frozenset({method}), *origin, s, exact=True) for s in (named, free)]
    return list(dict.fromkeys(rules))


def _expand(regex: str) -> Iterator[str]:
    """The texts that a route's groups can give, with each optional one taken at most once."""
    group = re.search(r"\(\?:([^()]*)\)([?*]?)", regex)
    if not group:
        yield regex
        return
    for choice in [""] * bool(group[2]) + group[1].split("|"):
        yield from _expand(regex[: group.start()] + choice + regex[group.end() :])
