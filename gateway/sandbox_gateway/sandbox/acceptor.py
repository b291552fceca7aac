"""A task for each connection to a listener, which processes may share."""

import asyncio
import socket
from collections.abc import Callable, Coroutine
from typing import Any

from sandbox_gateway.proxy.listeners import Listeners


class Acceptor(Listeners):
    def __init__(
        self, listener: socket.socket, serve: Callable[[socket.socket], Coroutine[Any, Any, None]]
    ) -> None:
        super().__init__(self._start)
        self.tasks: set[asyncio.Task[None]] = set()
        self._serve = serve
        self.add(listener, "link")

    def _start(self, sock: socket.socket, kind: str) -> None:
        task = asyncio.create_task(self._serve(sock))
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)
