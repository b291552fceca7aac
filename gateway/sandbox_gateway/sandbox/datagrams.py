"""Read a sandbox's datagrams, and let no flood of them stall the event loop or fill the log."""

import asyncio
import socket
from collections import Counter
from collections.abc import Callable
from typing import Any, cast

from sandbox_gateway.link.events import Event, Kind
from sandbox_gateway.proxy.session import Session

_PER_TURN = 16
_QUEUED = 1024  # More than a socket's default buffer takes.
_WINDOW = 1.0
_PER_WINDOW = 100  # Each domain's violations, and apart from them the rest, so noise hides none.


class Datagrams:
    kind: Kind  # Of its events.

    def __init__(self, sock: socket.socket, session: Session, wait: Callable[[], float]) -> None:
        """`wait` is above 0 while the sandbox is past its allowance of log."""
        self.sock, self.session, self._wait = sock, session, wait
        self._loop = asyncio.get_running_loop()
        self._recent: set[tuple[object, ...]] = set()
        self._counts: Counter[object] = Counter()
        self._unlogged = 0
        self._window: asyncio.TimerHandle | None = None
        sock.setblocking(False)
        self._loop.add_reader(sock.fileno(), self._read, _PER_TURN)

    def received(self, data: bytes, sender: Any) -> None:
        raise NotImplementedError

    def refuse(self, reason: str, *, violation: bool = True, **fields: object) -> None:
        """Record a refusal unless it is a repeat: clients retry, and ask for A and AAAA at once."""
        key = (reason, violation, *fields.values())
        if key in self._recent:
            return
        self._window = self._window or self._loop.call_later(_WINDOW, self._end_window)
        group = violation and fields.get("domain", "network")
        if self._counts[group] >= (1 if self._wait() else _PER_WINDOW):
            self._unlogged += 1
            return
        self._counts[group] += 1
        self._recent.add(key)
        self.session.verdicts.refuse(self.kind, reason, cast(Event, fields), violation=violation)

    def catch_up(self) -> None:
        """Handle all that is queued. What comes later is no repeat of it."""
        self._read(_QUEUED)
        self._end_window()

    def close(self) -> None:
        self.catch_up()
        self._loop.remove_reader(self.sock.fileno())
        self.sock.close()

    def _end_window(self) -> None:
        if self._window:
            self._window.cancel()
        self._window = None
        unlogged, self._unlogged = self._unlogged, 0
        self._recent.clear()
        self._counts.clear()
        if unlogged:
            reason = f"{unlogged} more were refused in the same second"
            self.session.verdicts.refuse(self.kind, reason, {"count": unlogged}, violation=False)

    def _read(self, most: int) -> None:
        for _ in range(most):
            try:
                data, sender = self.sock.recvfrom(512)
            except OSError:
                return
            self.received(data, sender)
