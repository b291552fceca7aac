"""Folding ids, versions and long listings into `*`. Hosts and methods are never widened."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from sandbox_policy.readings import is_unusual
from sandbox_policy.rules import Rule

READS = frozenset({"GET", "HEAD", "OPTIONS"})
_MANY = 8  # More names than this in one place of a download's path are a listing.
_VARIABLE = re.compile(
    r"\d+"
    r"|(?=.*\d)[0-9a-fA-F-]{7,}"  # A hash or a UUID.
    r"|.*\d\.\d.*"  # A version, or a file named for one.
    r"|(?:[a-z]+[_-])?(?=(?:.*\d){2})(?=.*[A-Z])[A-Za-z0-9]{16,}"  # An opaque id.
)
_PAIR = re.compile(r"@?[\w.-]*\w%2F\w[\w.-]*(?<!\.)")  # @scope%2Fname: two segments to some.
_Segments = tuple[str, ...]


def generalise(exact: Iterable[Rule]) -> list[Rule]:
    """Fewer rules that cover `exact`, each of which names one method and one path."""
    paths: defaultdict[Rule, set[_Segments]] = defaultdict(set)
    for rule in exact:
        paths[rule._replace(segments=())].add(_fold_ids(rule.segments))
    methods: defaultdict[Rule, set[str]] = defaultdict(set)
    for root, found in paths.items():
        for segments in _fold_listings(found) if root.methods <= READS else found:
            kind = READS if root.methods <= READS else frozenset()
            methods[root._replace(methods=kind, segments=segments)] |= root.methods
    rules = [rule._replace(methods=frozenset(names)) for rule, names in methods.items()]
    # Names go before `*`, or they would be shadowed.
    return sorted(
        rules, key=lambda r: (r.host, r.port, [(s == "*", s) for s in r.segments], str(r))
    )


def _fold_ids(segments: _Segments) -> _Segments:
    folded, in_hash = list(segments), False
    # The first segment names the service, as in /v1.2, and is never taken for an id.
    for n in range(len(segments) - 1, 0, -1):
        # Stores spread their files by a hash's first digits: /ab/cd/ef01….
        digits = "[0-9a-f]{2}" if in_hash else "[0-9a-f]{30,}"
        in_hash = bool(re.fullmatch(digits, segments[n]))
        if in_hash or (_VARIABLE.fullmatch(segments[n]) and _is_plain(segments[n])):
            folded[n] = "*"
    return tuple(folded)


def _fold_listings(paths: set[_Segments]) -> Iterator[_Segments]:
    pending: list[tuple[_Segments, set[_Segments]]] = [((), paths)]
    while pending:
        prefix, tails = pending.pop()
        if () in tails:
            yield prefix
        many = len({tail[0] for tail in tails if tail}) > _MANY
        below: defaultdict[str, set[_Segments]] = defaultdict(set)
        pairs = {tail[0] for tail in tails if tail and _PAIR.fullmatch(tail[0])}
        for head, *rest in filter(None, tails):
            if len(pairs) > _MANY and head in pairs:
                below["*"] |= {tuple(rest), ("*", *rest)}
            else:
                below["*" if many and _is_plain(head) else head].add(tuple(rest))
        pending += [((*prefix, head), rest) for head, rest in below.items()]


def _is_plain(segment: str) -> bool:
    """Whether every server reads it as one segment, so that `*` can stand for it."""
    return not is_unusual(segment.replace("%2B", "").replace("%20", "_"))
