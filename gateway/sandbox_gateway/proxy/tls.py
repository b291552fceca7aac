"""How the TLS transport is set up on both sides, with every workaround for aiofastnet.

test_libraries.py fails if the library stops reading its private switch.
"""

import asyncio
import socket
import ssl
from typing import Any, Final, TypedDict
from weakref import WeakSet

FULL_READ: Final = 256 * 1024
_MOST_BUFFERED = 256
_buffered: WeakSet[socket.socket] = WeakSet()


class TlsOptions(TypedDict):
    ssl_incoming_bio_size: int
    ssl_outgoing_bio_size: int
    ssl_shutdown_timeout: float


def alpn(h2: bool) -> tuple[str, ...]:
    return ("h2", "http/1.1") if h2 else ("http/1.1",)


def tls_options(shutdown: float) -> TlsOptions:
    """Four records each way: larger buffers gain little speed, and every connection keeps them."""
    size = 4 * (16384 + 64)
    return {
        "ssl_incoming_bio_size": size,
        "ssl_outgoing_bio_size": size,
        "ssl_shutdown_timeout": shutdown,
    }


def ration_buffers(context: ssl.SSLContext, sock: socket.socket) -> None:
    """Call just before a client's transport is made.

    Its buffers save system calls, but an idle connection keeps them. In a crowd, OpenSSL reads
    the socket itself, and an idle connection then has no buffer at all.
    """
    crowded = len(_buffered) >= _MOST_BUFFERED
    if not crowded:
        _buffered.add(sock)
    context._aiofastnet_force_socket_bio = crowded  # type: ignore[attr-defined]


def is_failed_handshake(error: OSError) -> bool:
    """As against a peer that merely left. aiofastnet gives OpenSSL's code for that, not a type."""
    left = getattr(error, "reason", None) == "UNEXPECTED_EOF_WHILE_READING"
    return isinstance(error, ssl.SSLError) and not (left or isinstance(error, ssl.SSLEOFError))


def read_on(transport: asyncio.Transport) -> None:
    """Call after a full read: OpenSSL may keep the rest of a record, which wakes no one."""
    if transport.is_reading():
        transport.pause_reading()
        transport.resume_reading()


class _Quiet:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._next = loop.get_exception_handler()

    def __call__(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if context.get("exception") is ConnectionResetError:
            return
        if self._next is None:
            loop.default_exception_handler(context)
        else:
            self._next(loop, context)


def quiet_hang_ups(loop: asyncio.AbstractEventLoop) -> None:
    """aiofastnet reports a peer that leaves during a handshake as a fault of the program."""
    if not isinstance(loop.get_exception_handler(), _Quiet):
        loop.set_exception_handler(_Quiet(loop))
