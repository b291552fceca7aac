"""Messages on a control socket: a length, versioned JSON, and descriptors beside them."""

import json
import os
import socket
import struct
from typing import Any

VERSION = 1
MAX_MESSAGE = 64 << 20  # A sealed policy of 100,000 rules takes about 6 MiB.

Message = dict[str, Any]

_LENGTH = struct.Struct("!I")
_FDS_PER_SEND = 200  # The kernel takes 253 at most.


class LinkError(Exception):
    """The gateway refused, or the link to it is lost."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(cause, fix)
        self.cause, self.fix = cause, fix

    def __str__(self) -> str:
        return f"{self.cause}\n  fix: {self.fix}"


def encode(kind: str, **fields: object) -> bytes:
    body = json.dumps({"v": VERSION, "type": kind, **fields}, default=str).encode()
    return _LENGTH.pack(len(body)) + body


def send(sock: socket.socket, data: bytes, fds: list[int]) -> None:
    """Send on a blocking socket. Each group of descriptors rides on one of the first bytes."""
    sent = 0
    for start in range(0, len(fds), _FDS_PER_SEND):
        sent += socket.send_fds(sock, [data[sent : sent + 1]], fds[start : start + _FDS_PER_SEND])
    sock.sendall(data[sent:])


class Inbox:
    """Turns received bytes into messages, and holds descriptors until they are taken."""

    def __init__(self, limit: int = MAX_MESSAGE) -> None:
        self._limit = limit
        self._buffer = bytearray()
        self._fds: list[int] = []

    def receive(self, sock: socket.socket) -> bool:
        """Read once from a Unix socket. False at the end of the stream."""
        space = socket.CMSG_SPACE(4 * _FDS_PER_SEND)
        data, extras, _, _ = sock.recvmsg(1 << 16, space, socket.MSG_CMSG_CLOEXEC)
        for level, kind, packed in extras:
            if (level, kind) == (socket.SOL_SOCKET, socket.SCM_RIGHTS):
                self._fds += memoryview(packed).cast("i")
        self.feed(data)
        return bool(data)

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def next(self) -> Message | None:
        if len(self._buffer) < _LENGTH.size:
            return None
        end = _LENGTH.size + _LENGTH.unpack_from(self._buffer)[0]
        if end <= self._limit and len(self._buffer) < end:
            return None
        try:
            message = json.loads(self._buffer[_LENGTH.size : end]) if end <= self._limit else None
        except (ValueError, RecursionError):
            message = None
        del self._buffer[:end]
        if not isinstance(message, dict) or not isinstance(message.get("type"), str):
            raise LinkError(
                "the other side does not speak the gateway's protocol",
                "use the address that `sandbox-gateway serve` printed",
            )
        if message.get("v") != VERSION:
            raise LinkError(
                f"the other side speaks version {message.get('v')!r}, and this one {VERSION}",
                "use the same release of sandbox-gateway on both sides",
            )
        return message

    def take_fds(self) -> list[int]:
        fds, self._fds = self._fds, []
        return fds

    def close(self) -> None:
        for fd in self.take_fds():
            os.close(fd)
