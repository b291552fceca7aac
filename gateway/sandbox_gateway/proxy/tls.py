"""How the TLS transport is set up, on both sides."""

import asyncio
from typing import Any, TypedDict


class TlsOptions(TypedDict):
    ssl_incoming_bio_size: int
    ssl_outgoing_bio_size: int
    ssl_shutdown_timeout: float


def tls_options(shutdown: float) -> TlsOptions:
    """Four records each way: larger buffers gain little speed, and every connection keeps them."""
    size = 4 * (16384 + 64)
    return {
        "ssl_incoming_bio_size": size,
        "ssl_outgoing_bio_size": size,
        "ssl_shutdown_timeout": shutdown,
    }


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
