"""The load tool for HTTP/2: h2load, behind a relay."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator
from typing import Any

from sandbox_tools.bench.figures import BenchError
from sandbox_tools.bench.load import Target, open_socket

_PATIENCE = 120


async def h2load(program: str, target: Target, path: str, count: int, at_once: int) -> int:
    """Ask `count` times on one connection. Returns the bytes of the bodies."""
    async with _relay(target) as port:
        process = await asyncio.create_subprocess_exec(
            *(program, f"--requests={count}", f"--max-concurrent-streams={at_once}"),
            *(f"--connect-to=127.0.0.1:{port}", "--header=accept: */*"),
            f"https://{target.authority}{path}",
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        try:
            said = (await asyncio.wait_for(process.communicate(), _PATIENCE))[0].decode()
        finally:
            if process.returncode is None:
                process.kill()
    size = re.search(r"\((\d+)\) data", said)
    marks = "Application protocol: h2", f" {count} succeeded", f"status codes: {count} 2xx"
    if size is None or not all(mark in said for mark in marks):
        results = re.findall(r"^(?:Application protocol|requests|status codes):.*", said, re.M)
        raise BenchError(f"h2load said: {'; '.join(results) or said[-400:]}")
    return int(size[1])


@contextlib.asynccontextmanager
async def _relay(target: Target) -> AsyncIterator[int]:
    """h2load sends no CONNECT. nginx needs none, but is reached in this way too."""
    loop, near, far = asyncio.get_running_loop(), _End(), _End()
    near.other, far.other = far, near
    await loop.create_connection(lambda: far, sock=await open_socket(target))
    server = await loop.create_server(lambda: near, "127.0.0.1", 0)
    try:
        yield server.sockets[0].getsockname()[1]
    finally:
        server.close()
        far.transport.close()


class _End(asyncio.Protocol):
    other: "_End"

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        if not self.other.transport.is_closing():
            self.other.transport.write(data)

    def pause_writing(self) -> None:
        self.other.transport.pause_reading()

    def resume_writing(self) -> None:
        self.other.transport.resume_reading()

    def connection_lost(self, error: Exception | None) -> None:
        if hasattr(self.other, "transport"):
            self.other.transport.close()
