"""Exact questions about globs, answered by running them side by side as one automaton."""

import re
import string
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import TypeVar

_TOKEN = re.compile(r"\[!?\]?[^\]]*\]|.", re.DOTALL)
_ALPHABET = "x" + string.ascii_letters + string.digits + string.punctuation + " \u00e9"
_Owner = TypeVar("_Owner")


def skip_stars(
    pending: Iterable[tuple[_Owner, tuple[str, ...]]], star: str
) -> frozenset[tuple[_Owner, tuple[str, ...]]]:
    """Patterns with what each has yet to match, and again past each `star` that matches nothing."""
    found = set()
    for owner, rest in pending:
        found.add((owner, rest))
        while rest[:1] == (star,):
            rest = rest[1:]
            found.add((owner, rest))
    return frozenset(found)


def classes(globs: Sequence[str], without: str = "") -> dict[frozenset[str], str]:
    """For each set of `globs` that some name matches while matching no other, a shortest name."""
    tokens = [tuple(_TOKEN.findall(glob)) for glob in globs]
    tests = {token for row in tokens for token in row} - {"*"}
    letters: dict[frozenset[str], str] = {}  # Letters that pass the same tests are alike.
    for letter in dict.fromkeys(_ALPHABET + "".join(globs)):
        if letter not in without:
            letters.setdefault(frozenset(t for t in tests if fnmatchcase(letter, t)), letter)

    result: dict[frozenset[str], str] = {}
    seen = set()
    queue = [("", skip_stars(zip(globs, tokens, strict=True), "*"))]
    for name, state in queue:
        for passed, letter in letters.items():
            stayed = [(glob, rest) for glob, rest in state if rest[:1] == ("*",)]
            moved = [(glob, rest[1:]) for glob, rest in state if rest and rest[0] in passed]
            if (after := skip_stars(stayed + moved, "*")) not in seen:
                seen.add(after)
                queue.append((name + letter, after))
                matched = frozenset(glob for glob, rest in after if not rest)
                result.setdefault(matched, name + letter)
    return result


def uncovered(old: Sequence[str], new: Sequence[str]) -> list[str]:
    """For each glob in `new` that matches a name that none in `old` does, one such name."""
    names = (classes([glob, *old]).get(frozenset({glob})) for glob in new if glob not in old)
    return list(filter(None, names))
