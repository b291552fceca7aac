"""Matches many values, or many shapes of key, in one pass over a piece of text."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

from sandbox_gateway.inspect.leaks.spellings import LINE, WRAPPED, Readings, spellings, unwrapped
from sandbox_gateway.link.wire import LinkError
from sandbox_policy.extras import how_to_install

try:
    import hyperscan
except ImportError:
    raise LinkError(
        "network.leaks needs the Python module hyperscan, which the gateway lacks",
        how_to_install("leaks"),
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
    """The matcher knows only each value's end. The whole is then looked up by its hash, which takes
    as long for a guess that is nearly right as for any other.
    """

    def __init__(self, values: Sequence[tuple[str, bytes]]) -> None:
        ends: dict[tuple[bytes, Readings], dict[bytes, list[str]]] = {}
        for name, value in values:
            for expression, readings, whole in spellings(value):
                ends.setdefault((expression, readings), {}).setdefault(whole, []).append(name)
        self._sought = [(key[1], {*map(len, named)}, named) for key, named in ends.items()]
        super().__init__([expression for expression, _ in ends], hyperscan.HS_FLAG_CASELESS)

    def hits(self, text: bytes) -> Hits:
        """Those in the text without its line breaks have the complement of their index."""
        found = super().hits(text)
        if _line.hits(text) and _wrapped.hits(text):  # The first is much the quicker.
            found += [(~index, end) for index, end in super().hits(unwrapped(text))]
        return found

    def names(self, text: bytes, hits: Hits) -> Iterator[str]:
        joined = unwrapped(text) if hits and hits[-1][0] < 0 else b""
        for index, end in hits:
            readings, sizes, named = self._sought[max(index, ~index)]
            for reading in readings(joined if index < 0 else text, end, max(sizes)):
                for size in sizes:
                    yield from named.get(reading[-size:], ())
            yield ""


class Shapes(Finder):
    def __init__(self, shapes: Sequence[tuple[str, str]]) -> None:
        self._names = [name for name, _ in shapes]
        super().__init__([expression.encode() for _, expression in shapes], 0)

    def names(self, text: bytes, hits: Hits) -> Iterator[str]:
        real = (n for n, end in hits if not _MADE_UP(text, max(0, end - _KEY_END), end))
        return (self._names[index] for index in dict.fromkeys(real))


_ONCE = hyperscan.HS_FLAG_CASELESS | hyperscan.HS_FLAG_SINGLEMATCH
_line, _wrapped = Finder([LINE], _ONCE), Finder([WRAPPED], _ONCE)
shapes_finder = lru_cache(maxsize=2)(Shapes)  # Every run sends the same ones.
