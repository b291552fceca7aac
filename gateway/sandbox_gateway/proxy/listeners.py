"""One sandbox's listening sockets."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress

_ACCEPTS = 16  # In one turn of the loop.


class Listeners:
    def __init__(self, adopt: Callable[[socket.socket, str], None]) -> None:
        self._adopt, self._loop = adopt, asyncio.get_running_loop()
        self._kinds: dict[socket.socket, str] = {}
        self._waking: asyncio.TimerHandle | None = None

    def add(self, sock: socket.socket, kind: str) -> None:
        """Own a "proxy", "direct" or "loopback" listener, and accept on it."""
        sock.setblocking(False)
        self._kinds[sock] = kind
        self._loop.add_reader(sock.fileno(), self._accept, sock, kind)

    def discard_queued(self) -> None:
        for listener in self._kinds:
            with suppress(OSError):
                while True:
                    listener.accept()[0].close()

    def pause(self, seconds: float) -> None:
        for sock in self._kinds:
            self._loop.remove_reader(sock.fileno())
        if self._waking is not None:
            self._waking.cancel()
        self._waking = self._loop.call_later(seconds, self._listen)

    def close(self) -> None:
        listeners, self._kinds = self._kinds, {}
        for sock in listeners:
            self._loop.remove_reader(sock.fileno())
            with suppress(OSError):
                sock.close()

    def _listen(self) -> None:
        for sock, kind in self._kinds.items():
            self.add(sock, kind)

    def _accept(self, listener: socket.socket, kind: str) -> None:
        for _ in range(_ACCEPTS):
            try:
                sock, _ = listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError:  # Out of descriptors, and the listener would stay readable.
                self.pause(0.5)
                return
            self._adopt(sock, kind)
