"""Matches many values, or many shapes of key, in one pass over a piece of text."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

from sandbox_gateway.inspect.leaks.spellings import WINDOW, spellings
from sandbox_gateway.link.wire import LinkError

try:
    import hyperscan
except ImportError:
    raise LinkError(
        "network.leaks needs the Python module hyperscan, which the gateway lacks",
        "run install.sh again, or install this package with its [leaks] extra",
    ) from None

Hits = list[tuple[int, int]]  # Which expression, and where its match ends.

# How the keys in manuals and tests end.
_MADE_UP = re.compile(rb"(?i:example|123456|abcdef)|(.)\1{5}|[^A-Z0-9]{16}", re.DOTALL).search
_KEY_END = 24


def _note(index: int, start: int, end: int, flags: int, hits: object) -> None:
    assert isinstance(hits, list)
    hits.append((index, end))


class Finder:
    """Use it from one thread at a time."""

    def __init__(self, expressions: Sequence[bytes], flags: int) -> None:
        self._database = hyperscan.Database()
        self._database.compile(expressions, ids=list(range(len(expressions))), flags=flags)

    def hits(self, text: bytes) -> Hits:
        """Quick, and nearly always empty."""
        found: Hits = []
        self._database.scan(text, _note, 0, found)
        return found

    def names(self, text: bytes, hits: Hits) -> Iterator[str]:
        """What the hits really are. It yields "" after slow work that found nothing."""
        raise NotImplementedError


class Values(Finder):
    def __init__(self, values: Sequence[tuple[str, bytes]]) -> None:
        self._sought = [(name, each) for name, value in values for each in spellings(value)]
        flags = hyperscan.HS_FLAG_CASELESS | hyperscan.HS_FLAG_SINGLEMATCH
        super().__init__([each.expression for _, each in self._sought], flags)

    def names(self, text: bytes, hits: Hits) -> Iterator[str]:
        for index, end in hits:
            name, (_, whole) = self._sought[index]
            # The search goes on to the text's end, since an expression is reported only once.
            found = not whole or re.compile(whole, re.I).search(text, max(0, end - WINDOW))
            yield name if found else ""


class Shapes(Finder):
    def __init__(self, shapes: Sequence[tuple[str, str]]) -> None:
        self._names = [name for name, _ in shapes]
        super().__init__([expression.encode() for _, expression in shapes], 0)

    def names(self, text: bytes, hits: Hits) -> Iterator[str]:
        real = (n for n, end in hits if not _MADE_UP(text, max(0, end - _KEY_END), end))
        return (self._names[index] for index in dict.fromkeys(real))


shapes_finder = lru_cache(maxsize=2)(Shapes)  # Every run sends the same ones.
