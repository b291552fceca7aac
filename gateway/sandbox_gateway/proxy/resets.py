"""Keeps transports reading to the end after their peer has reset the connection.

uvloop calls the reader of a socket in error once, and then stops watching it. If data came with
the reset, that call reads only the data. The transport would look alive, and never hear again.
"""

import asyncio
import fcntl
import select
import termios
from contextlib import suppress
from weakref import WeakValueDictionary

_AGAIN = 0.05
_NONE_UNREAD = bytes(4)


class Resets:
    """An epoll of its own that reports only errors, so a healthy connection costs no callback."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._errors: select.epoll | None = None
        self._watched: WeakValueDictionary[int, asyncio.Transport] = WeakValueDictionary()
        self._unfinished: list[asyncio.Transport] = []
        self._timer: asyncio.TimerHandle | None = None
        self._closed = False

    def watch(self, transport: asyncio.Transport) -> None:
        """Until it closes. If the kernel has no room for that, the time limits remain."""
        if self._closed or transport.is_closing():
            return
        with suppress(OSError):
            if self._errors is None:
                self._errors = select.epoll()
                self._loop.add_reader(self._errors.fileno(), self._notice, self._errors)
            fd = transport.get_extra_info("socket").fileno()
            self._watched[fd] = transport
            self._errors.register(fd, select.EPOLLONESHOT)

    def close(self) -> None:
        self._closed = True
        if self._errors is not None:
            self._loop.remove_reader(self._errors.fileno())
            self._errors.close()
            self._errors = None

    def _notice(self, errors: select.epoll) -> None:
        found = (self._watched.get(fd) for fd, _ in errors.poll(0))
        self._wake([transport for transport in found if transport is not None])

    def _wake(self, transports: list[asyncio.Transport]) -> None:
        self._unfinished += filter(_read_again, transports)
        if self._unfinished and self._timer is None:
            self._timer = self._loop.call_later(_AGAIN, self._retry)

    def _retry(self) -> None:
        transports, self._unfinished, self._timer = self._unfinished, [], None
        self._wake(transports)


def _read_again(transport: asyncio.Transport) -> bool:
    """Have the loop call its reader once more. Return whether that may not reach the end."""
    if transport.is_closing():
        return False
    if not transport.is_reading():
        return True
    transport.pause_reading()
    transport.resume_reading()
    fd = transport.get_extra_info("socket").fileno()
    return fcntl.ioctl(fd, termios.FIONREAD, _NONE_UNREAD) != _NONE_UNREAD
