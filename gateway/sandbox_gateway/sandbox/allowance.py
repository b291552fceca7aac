"""How much one sandbox may add to the logs. Past that it is made to wait; no event is dropped."""

import asyncio
import json
from collections.abc import Callable
from typing import Final

from sandbox_gateway.link.events import Event

_PERIOD: Final = 3600.0
_CHAIN, _REQUEST = 250, 270  # Bytes, about: what a writer adds, and an allow without its URL.
_NOTICE: Final = 60.0


class Allowance:
    """A bucket of `size` bytes that fills in an hour. `rest` takes the seconds to wait."""

    def __init__(
        self,
        size: int,
        rest: Callable[[float, bool], None],
        kept: "memoryview[float] | None" = None,
    ) -> None:
        """`kept` has what is left and when, by the machine's monotonic clock, or else zeros."""
        self._size, self._rest = float(size), rest
        self._loop = asyncio.get_running_loop()
        self._left, self._filled = float(size), self._loop.time()
        self._kept = kept
        if kept is not None and kept[1]:
            self._left, self._filled = kept[0], min(kept[1], self._filled)
        self._quiet_until = 0.0
        self._due = False

    def spend(self, event: Event) -> None:
        if "probe" in event:  # Ours, not the command's.
            return
        self._refill()  # First, or the time spent full would be paid out as a second burst.
        if event["decision"] == "allow":
            self._left -= _CHAIN + _REQUEST + len(event.get("url", ""))
            if "refs" in event:
                self._left -= len(json.dumps(event["refs"]))
        else:
            self._left -= _CHAIN + len(json.dumps(event, default=str))
        if self._kept is not None:
            self._kept[0], self._kept[1] = self._left, self._filled
        if self._left < 0 and not self._due:
            self._due = True
            self._loop.call_soon(self._overdrawn)  # The event's own request is answered first.

    def wait(self) -> float:
        """Seconds until the sandbox may go on; 0 if it may now."""
        self._refill()
        return max(0.0, -self._left * _PERIOD / self._size)

    def _refill(self) -> None:
        now: float = self._loop.time()
        self._left = min(self._size, self._left + (now - self._filled) * self._size / _PERIOD)
        self._filled = now

    def _overdrawn(self) -> None:
        if seconds := self.wait():
            news = self._filled >= self._quiet_until
            if news:
                self._quiet_until = self._filled + max(_NOTICE, seconds)
            self._rest(seconds, news)
        self._due = False
