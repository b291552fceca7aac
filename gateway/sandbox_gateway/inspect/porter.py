"""A confined worker's side of its porter, which reads keys and starts programs for it.

A worker can name nothing but a key's place in the sealed policy. `serve/porter` is the other side.
"""

import socket
import threading
from collections.abc import Sequence

from sandbox_gateway.link import wire
from sandbox_policy.errors import PolicyError


class Porter:
    def __init__(self, sock: socket.socket) -> None:
        self._sock, self._lock = sock, threading.Lock()

    def read_key(self, index: int) -> bytes:
        """It blocks for as long as the key's command runs."""
        try:
            with self._order({"op": "key", "index": index}) as line:
                answer, _ = wire.receive(line)
        except (OSError, EOFError):
            cause = "the process that reads the gateway's keys has stopped"
            raise PolicyError(cause, "start the gateway again") from None
        if "cause" in answer:
            raise PolicyError(answer["cause"], answer["fix"])
        return bytes.fromhex(answer["value"])

    def keep_from(self, writable: Sequence[str]) -> None:
        """Take these folders out of the commands' PATH. No order puts one back."""
        self._order({"op": "keep_from", "writable": list(writable)}).close()

    def start_checker(self, stream: socket.socket) -> socket.socket:
        """Start `off_loop`'s process on `stream`. It is killed when the result is closed."""
        return self._order({"op": "check"}, stream.fileno())

    def _order(self, order: wire.Message, *fds: int) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs, self._lock:
            wire.send(self._sock, order, [theirs.fileno(), *fds])
        return ours


current: Porter | None = None  # Of this process, if it is a confined worker.
