"""The ioctls of a seccomp listener. A VM's guest imports this, so it needs nothing of ours."""

import fcntl
import select
import struct
from contextlib import suppress

CONTINUE = 1  # As `flags`: let the call go ahead.

_NOTIFICATION = struct.Struct("QIIiIQ6Q")  # struct seccomp_notif
_RESPONSE = struct.Struct("QqiI")  # struct seccomp_notif_resp
_RECEIVE, _SEND, _ID_VALID = 0xC0502100, 0xC0182101, 0x40082102


def receive(fd: int) -> tuple[int, int, int, int, list[int]] | None:
    """(cookie, pid, arch, call, arguments) of a waiting call, if there is one. It never blocks.

    Raises EOFError once no process is left under the filter.
    """
    poll = select.poll()
    poll.register(fd, select.POLLIN)
    ready = sum(events for _, events in poll.poll(0))
    if not ready & select.POLLIN:
        if ready:
            raise EOFError
        return None
    notification = bytearray(_NOTIFICATION.size)
    try:
        fcntl.ioctl(fd, _RECEIVE, notification)
    except (FileNotFoundError, InterruptedError):  # A signal withdrew the call.
        return None
    cookie, pid, _, call, arch, _, *arguments = _NOTIFICATION.unpack(notification)
    return cookie, pid, arch, call, arguments


def waits(fd: int, cookie: int) -> bool:
    """Whether the call is still waiting, so that its pid has not gone to another process."""
    try:
        fcntl.ioctl(fd, _ID_VALID, struct.pack("Q", cookie))
    except FileNotFoundError:
        return False
    return True


def answer(fd: int, cookie: int, error: int, flags: int = 0) -> None:
    with suppress(FileNotFoundError):  # The caller was interrupted, frozen or killed meanwhile.
        fcntl.ioctl(fd, _SEND, _RESPONSE.pack(cookie, 0, -error, flags))
