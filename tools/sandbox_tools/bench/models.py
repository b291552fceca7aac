"""Calls to a model through the gateway, which checks, meters and scrubs them, and through nginx.

One coroutine plays the agent and the provider, so each proxy gets the same bytes in the same steps.
"""

import asyncio
import contextlib
import json
import os
import secrets
import ssl
import tempfile
from collections.abc import AsyncIterator, Sequence
from itertools import islice
from pathlib import Path

import httptools
import uvloop

from sandbox_tools.bench import lab
from sandbox_tools.bench.conversations import MODEL, events, turns
from sandbox_tools.bench.figures import BenchError, Figures
from sandbox_tools.bench.load import open_socket
from sandbox_tools.bench.proxies import GATEWAY
from sandbox_tools.bench.servers import Proxy, Servers

TURN, LONG_TURN = "next turn of 400 KB, CPU ms", "next turn of 4 MB, CPU ms"
FIRST = "400 KB never seen before, CPU ms"
PACED, BURST = "2,000 events one by one, CPU ms", "2,000 events at once, CPU ms"
MESSAGES, EVENTS = 480, 2000
_TURNS, _PATIENCE = 20, 120
_REPLY = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
_Waiting = asyncio.Queue[tuple[int, asyncio.StreamWriter]]  # A body's size, and where to answer.


def measure_models(figures: Figures, rounds: int) -> None:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))
        servers, key = Servers(stack, folder), f"sk-ant-api03-{secrets.token_urlsafe(71)}"
        try:
            nginx = servers.nginx()
        except FileNotFoundError as error:
            figures.skipped["model calls"] = str(error)
            return
        origin = nginx.target.authority
        backend = {"api": "anthropic", "url": f"https://{origin}", "key": {"env": "KEY"}}
        inference = {"backends": [backend | {"models": [MODEL]}]}
        policy = {"filesystem": {}, "process": {}, "network": {}, "inference": inference}
        gateway = servers.gateway_under("gateway", json.dumps(policy), {"KEY": key})
        stack.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
        os.sched_setaffinity(0, servers.other_cores)
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        tls.load_cert_chain(folder / "leaf.pem")
        uvloop.run(_compete(figures, gateway, nginx, tls, key.encode(), rounds))


async def _compete(
    figures: Figures, gateway: Proxy, nginx: Proxy, tls: ssl.SSLContext, key: bytes, rounds: int
) -> None:
    async with contextlib.AsyncExitStack() as stack:
        port = int(nginx.target.authority.rpartition(":")[2])
        waiting = await stack.enter_async_context(_provider(port, tls))
        agents = {
            name: await stack.enter_async_context(_agent(proxy, waiting))
            for name, proxy in ((GATEWAY, gateway), ("nginx", nginx))
        }

        async def measure(name: str, calls: Sequence[bytes], reply: list[bytes]) -> None:
            """The first call is not counted: it opens a conversation, or a connection."""
            spent = dict.fromkeys(agents, 0.0)
            for number, body in enumerate(calls):
                for who, agent in agents.items():
                    before = _cpu_seconds(agent.pid)
                    if await agent.call(body, reply, paced=name == PACED) != b"".join(reply):
                        raise BenchError(f"{who} changed a model's reply")
                    spent[who] += _cpu_seconds(agent.pid) - before if number else 0
            for who, seconds in spent.items():
                figures.add("model", who, {name: seconds / (len(calls) - 1) * 1e3})

        short, long, small = [b"".join(events(4))], events(EVENTS), next(turns(1, 0))
        small = json.dumps(json.loads(small) | {"system": [], "tools": []}).encode()
        if key in await agents[GATEWAY].call(small, [*short, b": %b\n\n" % key]):
            raise BenchError("the gateway did not scrub a reply, so its figures would mean nothing")
        for seed in range(0, 10 * rounds, 10):
            await measure(TURN, list(islice(turns(MESSAGES, seed), 1 + _TURNS)), short)
            await measure(LONG_TURN, list(islice(turns(11 * MESSAGES, seed + 1), 6)), short)
            await measure(FIRST, [next(turns(MESSAGES, seed + n)) for n in range(2, 8)], short)
            await measure(PACED, [small] * 2, long)
            await measure(BURST, [small] * 11, long)
            for who, agent in agents.items():
                figures.add("model", who, {"memory, MiB": lab.memory_mib(agent.pid)})


def _cpu_seconds(pid: int) -> float:
    """With that of the processes that have ended, in which large bodies are checked."""
    ticks = 0
    for member in lab.family(pid):
        with contextlib.suppress(OSError):
            stat = Path(f"/proc/{member}/stat").read_text().rpartition(")")[2].split()
            ticks += int(stat[13]) + int(stat[14])  # cutime and cstime, in proc_pid_stat(5).
    return lab.cpu_seconds(pid) + ticks / os.sysconf("SC_CLK_TCK")


class _Agent:
    def __init__(
        self,
        proxy: Proxy,
        streams: tuple[asyncio.StreamReader, asyncio.StreamWriter],
        waiting: _Waiting,
    ) -> None:
        self.pid, self._host = proxy.pid, proxy.target.authority.encode()
        (self._reader, self._writer), self._waiting = streams, waiting
        self._parser = httptools.HttpResponseParser(self)
        self._body, self._is_whole = bytearray(), False

    async def call(self, body: bytes, reply: list[bytes], paced: bool = False) -> bytes:
        """If `paced`, an event is sent once the last has come through, as a model is that slow."""
        self._body, self._is_whole = bytearray(), False
        self._writer.write(
            b"POST /v1/messages HTTP/1.1\r\nHost: %b\r\nContent-Type: application/json\r\n"
            b"Content-Length: %d\r\n\r\n%b" % (self._host, len(body), body)
        )
        try:
            async with asyncio.timeout(_PATIENCE):
                size, provider = await self._waiting.get()
                provider.write(_REPLY)
                sent = 0
                for event in reply:
                    provider.write(b"%x\r\n%b\r\n" % (len(event), event))
                    sent += len(event)
                    while paced and len(self._body) < sent:
                        await self._read()
                provider.write(b"0\r\n\r\n")
                while not self._is_whole:
                    await self._read()
        except TimeoutError:
            raise BenchError("a call to a model did not come through") from None
        if size != len(body):
            raise BenchError(f"the provider got {size} bytes of a prompt of {len(body)}")
        return bytes(self._body)

    async def _read(self) -> None:
        if not (data := await self._reader.read(1 << 20)):
            raise BenchError("a proxy hung up on a call to a model")
        self._parser.feed_data(data)

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        self._is_whole = True


@contextlib.asynccontextmanager
async def _agent(proxy: Proxy, waiting: _Waiting) -> AsyncIterator[_Agent]:
    sock, trust = await open_socket(proxy.target), proxy.target.trust
    streams = await asyncio.open_connection(sock=sock, ssl=trust, server_hostname="localhost")
    with contextlib.closing(streams[1]):
        yield _Agent(proxy, streams, waiting)


@contextlib.asynccontextmanager
async def _provider(port: int, tls: ssl.SSLContext) -> AsyncIterator[_Waiting]:
    waiting: _Waiting = asyncio.Queue()

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        ends = asyncio.IncompleteReadError, asyncio.CancelledError, OSError
        with contextlib.closing(writer), contextlib.suppress(*ends):
            while head := (await reader.readuntil(b"\r\n\r\n")).lower():
                size = int(head.partition(b"content-length:")[2].split()[0])
                waiting.put_nowait((len(await reader.readexactly(size)), writer))

    with contextlib.closing(await asyncio.start_server(serve, "127.0.0.1", port, ssl=tls)):
        yield waiting
