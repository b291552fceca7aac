"""The host's end of the conversation with init (see `inside.init` for the messages)."""

import itertools
import os
import socket
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from typing import TYPE_CHECKING, Any, Literal

from sandbox_gateway.link import wire
from sandbox_gateway.link.events import Event
from sandbox_runner.errors import SandboxError

if TYPE_CHECKING:
    from sandbox_runner.inside.messages import Signal

Stream = int | Literal["null", "pty"]  # A descriptor, or something for init to open.
Whom = Literal["process", "group", "tree"]


class Request(AbstractContextManager["Request"]):
    """Something asked of init. As a file it is readable when there is news: call `poll` then."""

    def __init__(self, init: "Init", number: int, argv: Sequence[str] = ()) -> None:
        self.init, self.number, self.argv = init, number, argv
        self.answer: wire.Message | None = None  # Stays None if the sandbox ends first.
        self.fd: int | None = None  # A pty's master or a dialled socket, for the caller to close.
        self._news, self._teller = socket.socketpair()

    def fileno(self) -> int:
        return self._news.fileno()

    def poll(self) -> Literal["started", "stopped", "done"]:
        """Wait for the next piece of news."""
        news = self._news.recv(1)
        return "done" if not news else "started" if news == b"a" else "stopped"

    def wait(self, timeout: float | None = None) -> wire.Message | None:
        """Wait for the answer. Raise TimeoutError after `timeout` seconds without news."""
        self._news.settimeout(timeout)
        while self.poll() != "done":
            pass
        return self.answer

    def signal(self, number: int, whom: Whom = "process") -> None:
        message: Signal = {"id": self.number, "signal": number, "whom": whom}
        self.init.tell({"op": "signal", **message})

    def __exit__(self, *_: object) -> None:
        self._news.close()

    def _announce(self, news: bytes) -> None:
        with suppress(OSError):  # The caller has stopped listening.
            self._teller.send(news, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)


class Init:
    """Any thread may ask. One thread calls `receive` whenever this is readable."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._numbers = itertools.count(1)
        self._pending: dict[int, Request] = {}
        self._sending = threading.Lock()
        self._closed = False
        self.scratch_full = False  # Whether it was, when any command ended.

    def fileno(self) -> int:
        return self._channel.fileno()

    def spawn(self, stdio: Sequence[Stream], **fields: Any) -> Request:
        """Start `argv` with `env`, or the `job` on `path`, in `cwd`."""
        fds = {number: each for number, each in enumerate(stdio) if isinstance(each, int)}
        message = {
            "op": "spawn",
            "stdio": ["fd" if isinstance(each, int) else each for each in stdio],
            "fds": ["w" if number else "r" for number in fds],
            **fields,
        }
        return self.ask(message, list(fds.values()))

    def commands(self) -> list[Request]:
        """Those that are running, the oldest first."""
        return [request for request in list(self._pending.values()) if request.argv]

    def ask(self, message: wire.Message, fds: Sequence[int] = ()) -> Request:
        request = Request(self, next(self._numbers), message.get("argv", ()))
        self._pending[request.number] = request
        if not self.tell({**message, "id": request.number}, fds):
            self._finish(request.number)
        return request

    def tell(self, message: wire.Message, fds: Sequence[int] = ()) -> bool:
        """Send a message. Return False if init has gone, which `receive` will report."""
        with self._sending:
            if self._closed:
                return False
            try:
                wire.send(self._channel, message, fds)
            except ConnectionError:
                return False
        return True

    def receive(self) -> list[Event]:
        """Handle one message. Raise EOFError if init has gone."""
        message, fds = wire.receive(self._channel)
        op, number = message.get("op"), message.get("id")
        request = self._pending.get(number) if isinstance(number, int) else None
        if request and fds and request.fd is None:
            request.fd = fds.pop()
        for fd in fds:
            os.close(fd)
        if op == "event":
            return [message["event"]]
        if op == "error":
            raise SandboxError(str(message.get("cause")), str(message.get("fix", "")))
        if request and op in ("started", "stopped"):
            request._announce(b"a" if op == "started" else b"s")
        elif request:
            request.answer = message
            self.scratch_full |= bool(message.get("scratch_full"))
            self._finish(request.number)
        return []

    def close(self) -> None:
        """Wake every waiter."""
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)  # A sender may be blocked, with the lock.
        with self._sending:
            self._closed = True
            self._channel.close()
        for number in list(self._pending):
            self._finish(number)

    def _finish(self, number: int) -> None:
        if request := self._pending.pop(number, None):
            request._teller.close()
