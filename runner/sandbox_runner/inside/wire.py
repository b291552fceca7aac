"""Messages between the supervisor and a sandbox: a length, then JSON, with descriptors attached.

A message that carries descriptors says in `fds` how its receiver uses each ("r", "w" or "rw"), so
a bridge can carry them over a plain byte stream without knowing what the message means.
"""

import json
import os
import socket
from collections.abc import Sequence
from typing import Any

Message = dict[str, Any]

_MAX_FDS = 253  # SCM_MAX_FD
_MAX_BYTES = 64 << 20
_INT = 4


def send(channel: socket.socket, message: Message, fds: Sequence[int] = ()) -> None:
    body = json.dumps(message).encode()
    data = len(body).to_bytes(4, "big") + body
    # One call carries only so many descriptors, so each batch rides on one byte of the message.
    for start in range(0, len(fds), _MAX_FDS):
        socket.send_fds(channel, [data[:1]], fds[start : start + _MAX_FDS])
        data = data[1:]
    channel.sendall(data, socket.MSG_NOSIGNAL)


def receive(channel: socket.socket) -> tuple[Message, list[int]]:
    """Wait for one message. Raise EOFError if the other side has gone, or sent nonsense."""
    fds: list[int] = []
    try:
        size = int.from_bytes(_read(channel, 4, fds), "big")
        if size > _MAX_BYTES:
            raise ValueError("too long")
        message = json.loads(_read(channel, size, fds))
        if not isinstance(message, dict):
            raise ValueError("not an object")
    except (ConnectionError, EOFError, RecursionError, ValueError) as error:
        for fd in fds:
            os.close(fd)
        raise EOFError(str(error)) from None
    return message, fds


def _read(channel: socket.socket, size: int, fds: list[int]) -> bytearray:
    data = bytearray()
    while len(data) < size:
        chunk, extras, _, _ = channel.recvmsg(
            size - len(data), socket.CMSG_SPACE(_MAX_FDS * _INT), socket.MSG_CMSG_CLOEXEC
        )
        for level, kind, payload in extras:
            if (level, kind) == (socket.SOL_SOCKET, socket.SCM_RIGHTS):
                fds.extend(memoryview(payload).cast("i"))
        if not chunk:
            raise EOFError
        data += chunk
    return data
