"""Read a sandbox's datagrams without letting a flood of them hold up the event loop."""

import asyncio
import socket
from collections.abc import Hashable
from typing import Any

_PER_TURN = 16
_QUEUED = 1024  # More than a socket's default buffer holds.
_REPEAT_WINDOW = 1.0


class Datagrams:
    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        self._loop = asyncio.get_running_loop()
        self._recent: set[Hashable] = set()
        self._since = 0.0
        sock.setblocking(False)
        self._loop.add_reader(sock.fileno(), self._read, _PER_TURN)

    def received(self, data: bytes, sender: Any) -> None:
        raise NotImplementedError

    def is_repeat(self, key: Hashable) -> bool:
        """Whether `key` was seen just now. Clients retry, and ask for A and AAAA together."""
        if self._loop.time() > self._since + _REPEAT_WINDOW:
            self._since = self._loop.time()
            self._recent.clear()
        seen = key in self._recent
        self._recent.add(key)
        return seen

    def catch_up(self) -> None:
        """Handle all that is queued. What comes later is no repeat of it."""
        self._read(_QUEUED)
        self._recent.clear()

    def close(self) -> None:
        self._loop.remove_reader(self.sock.fileno())
        self.sock.close()

    def _read(self, most: int) -> None:
        for _ in range(most):
            try:
                data, sender = self.sock.recvfrom(512)
            except OSError:
                return
            self.received(data, sender)
