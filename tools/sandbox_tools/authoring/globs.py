"""Exact questions about globs, answered by running them side by side as one automaton."""

import re
import string
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

_TOKEN = re.compile(r"\[!?\]?[^\]]*\]|.", re.DOTALL)
_ALPHABET = "x" + string.ascii_letters + string.digits + string.punctuation + " \u00e9"

_State = frozenset[tuple[int, int]]  # A glob, and how many of its tokens are matched.


def classes(globs: Sequence[str], without: str = "") -> dict[frozenset[str], str]:
    """For each set of `globs` that some name matches while matching no other, a shortest name."""
    tokens = [_TOKEN.findall(glob) for glob in globs]
    tests = {token for row in tokens for token in row} - {"*"}
    letters: dict[frozenset[str], str] = {}  # Letters that pass the same tests are alike.
    for letter in dict.fromkeys(_ALPHABET + "".join(globs)):
        if letter not in without:
            letters.setdefault(frozenset(t for t in tests if fnmatchcase(letter, t)), letter)

    def closed(positions: Iterable[tuple[int, int]]) -> _State:
        found = set()
        for n, at in positions:
            found.add((n, at))
            while tokens[n][at : at + 1] == ["*"]:
                at += 1
                found.add((n, at))
        return frozenset(found)

    result: dict[frozenset[str], str] = {}
    seen: set[_State] = set()
    queue = [("", closed((n, 0) for n in range(len(globs))))]
    for name, state in queue:
        for passed, letter in letters.items():
            after = closed(
                (n, at + (token != "*"))
                for n, at in state
                for token in tokens[n][at : at + 1]
                if token == "*" or token in passed
            )
            if after not in seen:
                seen.add(after)
                queue.append((name + letter, after))
                matched = frozenset(globs[n] for n, at in after if at == len(tokens[n]))
                result.setdefault(matched, name + letter)
    return result


def uncovered(old: Sequence[str], new: Sequence[str]) -> list[str]:
    """For each glob in `new` that matches a name that none in `old` does, one such name."""
    found = []
    for glob in new:
        if glob not in old:
            names = classes([glob, *old])
            if name := names.get(frozenset({glob})):
                found.append(name)
    return found
