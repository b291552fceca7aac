"""The one framing: a length, a JSON object, and descriptors beside them.

The link's messages also carry a version and a type (`encode`, `Inbox.next`). Those between the
supervisor and a sandbox go bare (`send`, `receive`). Init imports this, so it imports little.
"""

import json
import os
import socket
import struct
from collections.abc import Mapping, Sequence
from typing import Any

VERSION = 1
MAX_MESSAGE = 64 << 20  # A sealed policy of 100,000 rules takes about 6 MiB.
SAME_RELEASE = "use the same release of sandbox-gateway on both sides"

Message = dict[str, Any]

_LENGTH = struct.Struct("!I")
_JSON = json.JSONEncoder(default=str, check_circular=False)
_AHEAD = 4 << 20
_FDS_PER_SEND = 200  # The kernel takes 253 at most.


class LinkError(Exception):
    """The gateway refused, or the link to it is lost."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(cause, fix)
        self.cause, self.fix = cause, fix

    def __str__(self) -> str:
        return f"{self.cause}\n  fix: {self.fix}"


class Unreachable(LinkError):
    """No gateway answered. One that is still starting may yet."""


class Stopped(Unreachable):
    """The gateway has let go of the sandbox without refusing it, so another may take over."""


def encode(kind: str, **fields: object) -> bytes:
    return _frame({"v": VERSION, "type": kind, **fields})


def send(sock: socket.socket, message: Mapping[str, object], fds: Sequence[int] = ()) -> None:
    """Send on a blocking socket. Each group of descriptors rides on one of the first bytes."""
    data, sent = _frame(message), 0
    for start in range(0, len(fds), _FDS_PER_SEND):
        group = fds[start : start + _FDS_PER_SEND]
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(group)}i", *group)
        end = sent + 1 if start + len(group) < len(fds) else None  # The last takes all the rest.
        sent += sock.sendmsg([data[sent:end]], [rights], socket.MSG_NOSIGNAL)
    if sent < len(data):
        sock.sendall(data[sent:], socket.MSG_NOSIGNAL)


def receive(sock: socket.socket) -> tuple[Message, list[int]]:
    """Read one message and no further. Raise EOFError if the peer has gone, or sent nonsense."""
    inbox = Inbox()
    try:
        while (message := inbox.take()) is None:
            if not inbox.receive(sock, inbox.missing()):
                raise EOFError
    except (ConnectionError, EOFError, LinkError):
        inbox.close()
        raise EOFError from None
    return message, inbox.fds


def _frame(message: Mapping[str, object]) -> bytes:
    body = _JSON.encode(message).encode()
    return _LENGTH.pack(len(body)) + body


def _nonsense(more: str = "") -> LinkError:
    return LinkError(
        f"the other side does not speak the gateway's protocol{more}",
        "use the address that `sandbox-gateway serve` printed",
    )


class Inbox:
    """Turns received bytes into messages, and holds descriptors until they are taken."""

    def __init__(self, limit: int = MAX_MESSAGE) -> None:
        self._limit = limit
        self._buffer = bytearray()
        self.fds: list[int] = []

    def receive(self, sock: socket.socket, size: int = 1 << 16) -> bool:
        """Read once. False at the end of the stream."""
        space = socket.CMSG_SPACE(4 * _FDS_PER_SEND)
        data, extras, _, _ = sock.recvmsg(size, space, socket.MSG_CMSG_CLOEXEC)
        for level, kind, packed in extras:
            if (level, kind) == (socket.SOL_SOCKET, socket.SCM_RIGHTS):
                self.fds += memoryview(packed).cast("i")
        self.feed(data)
        return bool(data)

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def overflows(self) -> bool:
        """Whether the peer sends on and on, without waiting for answers."""
        return len(self._buffer) > self._limit + _AHEAD

    def missing(self) -> int:
        """How many more bytes the first length, or else the first message, needs."""
        size = _LENGTH.unpack_from(self._buffer)[0] if len(self._buffer) >= _LENGTH.size else 0
        if _LENGTH.size + size > self._limit:
            self._buffer.clear()
            raise _nonsense(f", or sent a message of over {self._limit >> 10:,} KiB")
        return _LENGTH.size + size - len(self._buffer)

    def take(self, peek: bool = False) -> Message | None:
        if (missing := self.missing()) > 0:
            return None
        end = len(self._buffer) + missing
        try:
            message = json.loads(self._buffer[_LENGTH.size : end].decode())
        except (ValueError, RecursionError):
            message = None
        del self._buffer[: 0 if peek else end]
        if not isinstance(message, dict):
            raise _nonsense()
        return message

    def next(self) -> Message | None:
        if (message := self.take()) is None:
            return None
        if not isinstance(message.get("type"), str):
            raise _nonsense()
        if (version := message.get("v")) != VERSION:
            cause = f"the other side speaks version {version!r}, and this one {VERSION}"
            raise LinkError(cause, SAME_RELEASE)
        return message

    def close(self) -> None:
        while self.fds:
            os.close(self.fds.pop())
