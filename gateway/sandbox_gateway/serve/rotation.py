"""Move `serve`'s chains to a new file. The parent opens it, since a confined worker cannot."""

import asyncio
import contextlib
import os
import socket

from sandbox_gateway.link.audit.writer import AuditWriter
from sandbox_gateway.sandbox.log import note


def turn_over(writer: AuditWriter, fd: int) -> None:
    """Go on in the file `fd`. Each side of the cut says so, and can be verified alone."""
    if os.path.sameopenfile(fd, writer.fd):
        return
    writer.record(note("rotate", "the log goes on in another file"))
    writer.flush()
    os.dup2(fd, writer.fd, inheritable=False)
    writer.record(note("rotate", "the log goes on from another file") | {"previous": writer.hash})
    writer.flush()


class Chute:
    """Carries descriptors from the parent to one worker, or to its replacement."""

    def __init__(self) -> None:
        self._top, self._bottom = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._top.setblocking(False)
        self._bottom.setblocking(False)

    def send(self, fd: int) -> None:
        socket.send_fds(self._top, [b"."], [fd])

    def serve(self, writer: AuditWriter) -> None:
        asyncio.get_running_loop().add_reader(self._bottom.fileno(), self._take, writer)

    def _take(self, writer: AuditWriter) -> None:
        fds: list[int] = []
        with contextlib.suppress(BlockingIOError):
            while True:
                fds += socket.recv_fds(self._bottom, 1, 1)[1]
        for fd in fds[-1:]:
            turn_over(writer, fd)
        for fd in fds:
            os.close(fd)
