"""Runs finders over one stream of bytes, across its pieces, in steps that are each short."""

from collections.abc import Iterator, Sequence

from sandbox_gateway.inspect.leaks.finder import Finder
from sandbox_gateway.inspect.leaks.spellings import WINDOW
from sandbox_gateway.inspect.leaks.unpack import STEP, Unpacker


def names_in(finders: Sequence[Finder], text: bytes) -> Iterator[str]:
    """With "" for a step that found nothing."""
    for finder in finders:
        if hits := finder.hits(text):
            yield from finder.names(text, hits)


class Search:
    """It keeps the end of what it has seen, so its memory does not grow with the stream."""

    def __init__(self, finders: Sequence[Finder], unpacker: Unpacker) -> None:
        self._finders, self.unpacker = finders, unpacker
        self._raw = self._inflated = b""

    def feed(self, data: bytes) -> Iterator[str]:
        """Each name that is found, perhaps again, and "" after each step."""
        for start in range(0, len(data), STEP):
            piece = data[start : start + STEP]
            self._raw = self._raw[-WINDOW:] + piece
            yield from names_in(self._finders, self._raw)
            for plain in self.unpacker.feed(piece):
                if plain:
                    self._inflated = self._inflated[-WINDOW:] + plain
                    yield from names_in(self._finders, self._inflated)
                yield ""
