"""Bytes that are slow to read, handed on so that other clients get their turns."""

import asyncio
from collections.abc import Callable


class Paced:
    """Hands on one slice in each turn of the loop. `changed` is called when `behind` has."""

    def __init__(
        self, deliver: Callable[[bytes, bool], None], changed: Callable[[], None], size: int
    ) -> None:
        self._deliver, self._changed, self._size = deliver, changed, size
        self._data, self._end = bytearray(), False
        self._next: asyncio.Handle | None = None
        self.behind = self._held = False

    def add(self, data: bytes, end: bool) -> None:
        if not self.behind and len(data) <= self._size:
            self._deliver(data, end)
            return
        self._data += data
        self._end = end
        if not self.behind:
            self._step()

    def hold(self, held: bool) -> None:
        """While the reader is blocked. A slice can inflate a thousand times."""
        self._held = held
        if self.behind and not held and self._next is None:
            self._next = asyncio.get_running_loop().call_soon(self._step)

    def stop(self) -> None:
        if self._next is not None:
            self._next.cancel()

    def _step(self) -> None:
        self._next = None
        if self._held and self.behind:
            return
        piece = bytes(self._data[: self._size])
        del self._data[: self._size]
        was_behind, self.behind = self.behind, bool(self._data)
        if self.behind:
            self._next = asyncio.get_running_loop().call_soon(self._step)
        if self.behind != was_behind:
            self._changed()
        self._deliver(piece, self._end and not self.behind)
