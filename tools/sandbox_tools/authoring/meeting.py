"""Samples where two patterns meet, for policies that have `**` or a `*` inside a name.

The two are walked together, and all the other patterns are run beside them. A text is dropped
when another, at the same place in the two, has left fewer of the others alive. So for any text
that both match, some sample is matched by no pattern that does not match that text too.
"""

import itertools
import string
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cache

from sandbox_policy.automaton import Node, run, start, step
from sandbox_policy.errors import PolicyError
from sandbox_policy.readings import fold
from sandbox_policy.wildcards import GAP, STAR, Parts, fits, fold_part, host_parts, may_fit, uncased

_Text = tuple[str, ...]
_Alive = frozenset[Hashable]
_PADDING = STAR * 3  # Like GAP, but of the dots and spaces that some servers drop from a name.
_IN_HOSTS = "xzqjkvwy" + string.ascii_lowercase + string.digits + "_-"
_MOST_STATES = 20_000


class Names:
    """Segments or labels that two parts match, among all the `parts` of some patterns."""

    def __init__(self, parts: Iterable[str], *, in_path: bool) -> None:
        self._strict, self._loose = Node(), Node()
        parts = sorted(set(parts) - {GAP})
        for number, part in enumerate(parts):
            self._strict.add(_letters(part)).at.append(number)
            self._loose.add(_letters(fold_part(part))).at.append(~number)
        used = set(uncased("".join(part for part in parts if STAR in part)))
        more = map(chr, itertools.count(0x4E00)) if in_path else ()
        unused = (letter for letter in itertools.chain(_IN_HOSTS, more) if letter not in used)
        self._fillers = next(unused, _IN_HOSTS)
        self.between = cache(self._between)

    def _between(self, mine: str | None, theirs: str | None, loose: bool) -> list[str]:
        if mine is not None and STAR not in mine:
            return [mine] if (may_fit if loose else fits)(theirs or STAR, mine) else []

        def fill(a: str | None, b: str | None) -> Iterable[str]:
            if b == _PADDING:
                return ". " if a is None else [] if fold(a) else [a]
            if a is None:
                return self._fillers if b is None else _cases(b) if loose else [b]
            return [a] if b is None or b == (uncased(a) if loose else a) else []

        other = theirs or STAR
        second = (*_letters(fold_part(other)), _PADDING) if loose else _letters(other)
        found = _walk(_letters(mine or STAR), second, fill, self._alive, self._fillers)
        names = [name for name in map("".join, found) if name not in ("", ".", "..")]
        least: dict[str, set[int]] = {}
        for name in names:
            matched = run([self._strict], name) | run([self._loose], fold(name))
            matched |= run([self._loose], uncased(name))
            if not any(earlier <= matched for earlier in least.values()):
                least[name] = matched
        return list(least)

    def _alive(self, text: _Text) -> _Alive:
        name = "".join(text)
        ways = (self._strict, name), (self._loose, uncased(name)), (self._loose, fold(name))
        return frozenset((n, node) for n, way in enumerate(ways) for node in _after(*way))


class Sequences:
    """Paths or hosts that two patterns match, among all of `patterns`. Each is matched whole."""

    def __init__(self, patterns: Iterable[Parts], *, in_path: bool) -> None:
        self._strict, self._loose = Node(), Node()
        patterns = set(patterns)
        for parts in patterns:
            self._strict.add(parts)
            self._loose.add(tuple(part and fold_part(part) for part in parts))
        self._names = Names((p for parts in patterns for p in parts if p), in_path=in_path)
        self.between = cache(self._between)

    def _between(self, mine: Parts, theirs: Parts, loose: bool) -> list[_Text]:
        """`mine` matches to the letter. If `loose`, `theirs` may match in another spelling."""

        def fill(a: str | None, b: str | None) -> list[str]:
            return self._names.between(a, b, loose)

        return list(_walk(mine, theirs, fill, self._alive))

    def _alive(self, text: _Text) -> _Alive:
        return frozenset(_after(self._strict, text) | _after(self._loose, text, loose=True))


def hosts_meet(one: str, other: str) -> bool:
    """Whether some host is covered by both."""
    if "*" in (one, other):
        return True
    pair = host_parts(one), host_parts(other)
    return bool(Sequences(pair, in_path=False).between(*pair, False))


def _letters(part: str) -> Parts:
    return tuple(GAP if letter == STAR else letter for letter in part)


def _cases(letter: str) -> list[str]:
    spellings = letter, letter.upper(), "\N{LATIN SMALL LETTER DOTLESS I}"
    return [each for each in dict.fromkeys(spellings) if uncased(each) == letter]


def _after(root: Node, texts: Sequence[str], loose: bool = False) -> set[Node]:
    live = start([root])
    for text in texts:
        live = step(live, text, loose)
    return live


def _walk(
    mine: Parts,
    theirs: Parts,
    fill: Callable[[str | None, str | None], Iterable[str]],
    alive: Callable[[_Text], _Alive],
    fillers: str = "",
) -> Iterator[_Text]:
    """Shortest first. Where both have a gap it gets one of the `fillers`, if there are any."""
    seen: dict[tuple[int, int, bool], list[_Alive]] = defaultdict(list)
    queue: list[tuple[int, int, _Text]] = [(0, 0, ())]
    for i, j, text in queue:
        if len(queue) > _MOST_STATES:
            raise PolicyError(
                "these rules' wildcards overlap in too many ways to be compared",
                "use fewer `*` and `**` in one rule",
            )
        a, b = (parts[n] if n < len(parts) else "" for parts, n in ((mine, i), (theirs, j)))
        # An empty star could spell a host that is closed for another reason, and hide the rest.
        owed = bool(fillers) and a == b == GAP and not (text and text[-1] in fillers)
        state, earlier = alive(text), seen[i, j, owed]
        if any(other <= state for other in earlier):
            continue
        earlier.append(state)
        a_stays, b_stays = a == GAP, b in (GAP, _PADDING)
        if a == b == "":
            yield text
        if a_stays and not owed:
            queue.append((i + 1, j, text))
        if b_stays and not owed:
            queue.append((i, j + 1, text))
        if a != "" != b:
            for item in fill(None if a_stays else a, None if b == GAP else b):
                queue.append((i + (not a_stays), j + (not b_stays), (*text, item)))
