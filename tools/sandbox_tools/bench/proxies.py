"""Intercepted HTTPS through each proxy in turn, with the proxy alone on one core."""

import asyncio
import contextlib
import os
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from pathlib import Path

import uvloop

from sandbox_policy import Policy
from sandbox_policy.sealed import MIB
from sandbox_tools.bench import lab
from sandbox_tools.bench.figures import BenchError, Figures, percentile
from sandbox_tools.bench.http2 import h2load
from sandbox_tools.bench.load import (
    Client,
    Tally,
    Target,
    connected,
    keep_asking,
    keep_reconnecting,
)
from sandbox_tools.bench.rules import SIZES, ordinary_rules
from sandbox_tools.bench.servers import BULK, BULK_MIB, FORBIDDEN, SMALL, Proxy, Servers

GATEWAY, LARGE = "sandbox-gateway", f"sandbox-gateway, {SIZES[-1]:,} rules"
_Load = Callable[[Tally], Awaitable[Tally]]
# Fields that differ each time show whether a proxy gains from seeing the same ones again.
_KEPT_ALIVE = {
    False: ("kept alive, requests/s", "request"),
    True: ("varied headers, requests/s", "varied request"),
}
_CLIENTS = 32
_VERSION_TURNS = 3
_TURNS = 12  # Into which a round's kept-alive time is cut, so that drift falls on all alike.


def measure_proxies(figures: Figures, rounds: int, seconds: float, own: Policy | None) -> None:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))
        servers = Servers(stack, folder)
        try:
            origin = servers.origin()
        except FileNotFoundError as error:
            figures.skipped["every proxy"] = f"the origin is nginx, and {error}"
            return
        starts: dict[str, Callable[[], Proxy]] = {
            GATEWAY: partial(servers.gateway, "gateway", ordinary_rules(SIZES[0] - 1)),
            LARGE: partial(servers.gateway, "large", ordinary_rules(SIZES[-1] - 1)),
            "nginx": servers.nginx,
            "Squid": servers.squid,
            "mitmproxy": servers.mitmproxy,
        }
        if own:
            rules = [str(rule) for rule in own.network.rules]
            starts[f"{GATEWAY}, your rules"] = partial(servers.gateway, "own", rules)
        proxies = {}
        for name, start in starts.items():
            try:
                proxies[name] = start()
            except FileNotFoundError as error:
                figures.skipped[name] = str(error)
        stack.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
        os.sched_setaffinity(0, servers.other_cores)
        uvloop.run(_compete(figures, proxies, origin, rounds, seconds))
        if program := lab.find_program("h2load"):
            pair = {name: proxies[name] for name in (GATEWAY, "nginx")}
            uvloop.run(_compare_versions(figures, pair, program, rounds, seconds))
        else:
            figures.skipped["HTTP/2"] = "h2load is not on PATH: install nghttp2-client"


async def _compete(
    figures: Figures, proxies: dict[str, Proxy], origin: Target, rounds: int, seconds: float
) -> None:
    meters = [Meter(name, proxy) for name, proxy in proxies.items()]
    for meter in meters:
        # A proxy that lets this through is not reading the requests, and would win unfairly.
        async with meter.clients(1, FORBIDDEN, 403):
            pass
    for _ in range(rounds):
        async with contextlib.AsyncExitStack() as stack:
            pools = [await stack.enter_async_context(meter.clients(_CLIENTS)) for meter in meters]
            for vary, (rate, unit) in _KEPT_ALIVE.items():
                for _ in range(_TURNS):
                    for meter, pool in zip(meters, pools, strict=True):
                        await meter.measure(
                            partial(keep_asking, pool), SMALL, seconds / _TURNS, vary
                        )
                for meter in meters:
                    figures.add("proxy", meter.name, meter.rates(rate, unit))
        for meter in meters:
            figures.add("proxy", meter.name, await _other_loads(meter, origin, seconds))


async def _compare_versions(
    figures: Figures, proxies: dict[str, Proxy], program: str, rounds: int, seconds: float
) -> None:
    """Each proxy does the same work over HTTP/2 and over HTTP/1.1, in turns."""
    old = [Meter(f"{name}, HTTP/1.1", proxy) for name, proxy in proxies.items()]
    new = [Meter(f"{name}, HTTP/2", proxy) for name, proxy in proxies.items()]
    for meter in new:  # The first use imports, and opens the upstream connections.
        await h2load(program, meter.proxy.target, SMALL, 4 * _CLIENTS, _CLIENTS)
    for _ in range(rounds):
        for path, at_once, unit in ((SMALL, _CLIENTS, "request"), (BULK, 2, "MiB")):
            for _ in range(_VERSION_TURNS):
                for first, second in zip(old, new, strict=True):
                    async with first.clients(at_once) as clients:
                        load = partial(keep_asking, clients)
                        tally = await first.measure(load, path, seconds / _VERSION_TURNS / 2)
                    await asyncio.sleep(0.02)  # For those connections to close.
                    await second.repeat(program, tally, path, at_once)
            for meter in old + new:
                amount = meter.requests * (BULK_MIB if path == BULK else 1)
                rate = "MiB/s" if path == BULK else "requests/s"
                figures.add("http2", meter.name, meter.rates(rate, unit, amount))


async def _other_loads(meter: "Meter", origin: Target, seconds: float) -> dict[str, float]:
    target = meter.proxy.target
    await asyncio.sleep(0.1)  # The closing of the last load's connections is not to be counted.
    await meter.measure(partial(keep_reconnecting, target, 8), SMALL, seconds / 2)
    found = meter.rates("new TLS connections/s", "connection")
    async with meter.clients(2) as clients:
        moved = await meter.measure(partial(keep_asking, clients), BULK, seconds / 2)
        found |= meter.rates("bulk, MiB/s", "MiB", moved.body_bytes / MIB)
        through = await keep_asking(clients[:1], Tally(target, SMALL, seconds / 4))
    async with connected(origin, 1) as clients:
        direct = await keep_asking(clients, Tally(origin, SMALL, seconds / 8))
    for share in (50, 99):
        near, far = (percentile(tally.latencies, share / 100) for tally in (direct, through))
        found[f"added p{share}, µs"] = (far - near) * 1e6
    return found | {"memory, MiB": lab.memory_mib(meter.proxy.pid)}


class Meter:
    """Adds up the requests, wall time and CPU time of the loads on one proxy."""

    def __init__(self, name: str, proxy: Proxy) -> None:
        self.name, self.proxy = name, proxy
        self.requests, self._seconds, self._cpu = 0, 0.0, 0.0

    @contextlib.asynccontextmanager
    async def clients(
        self, count: int, path: str = SMALL, status: int = 200
    ) -> AsyncIterator[list[Client]]:
        """Each has had a few answers, so the proxy's upstream connections are open too."""
        async with connected(self.proxy.target, count) as clients:
            for _ in range(4 if status == 200 else 1):
                await self._tally(
                    partial(keep_asking, clients), Tally(self.proxy.target, path, 0, status)
                )
            yield clients

    async def measure(self, load: _Load, path: str, seconds: float, vary: bool = False) -> Tally:
        cpu, start = lab.cpu_seconds(self.proxy.pid), time.perf_counter()
        tally = await self._tally(load, Tally(self.proxy.target, path, seconds, vary=vary))
        self._seconds += time.perf_counter() - start
        self._cpu += lab.cpu_seconds(self.proxy.pid) - cpu
        self.requests += len(tally.latencies)
        return tally

    async def repeat(self, program: str, tally: Tally, path: str, at_once: int) -> None:
        """Do over HTTP/2 what `tally` did."""
        cpu, start, count = (
            lab.cpu_seconds(self.proxy.pid),
            time.perf_counter(),
            len(tally.latencies),
        )
        size = await h2load(program, self.proxy.target, path, count, at_once)
        if size != tally.body_bytes:
            raise BenchError(f"{self.name} gave {size} bytes, not {tally.body_bytes}")
        self._seconds += time.perf_counter() - start
        self._cpu += lab.cpu_seconds(self.proxy.pid) - cpu
        self.requests += count

    def rates(self, rate: str, unit: str, amount: float | None = None) -> dict[str, float]:
        """Of all that was measured since the last call."""
        amount = amount or self.requests
        found = {rate: amount / self._seconds, f"CPU per {unit}, µs": self._cpu / amount * 1e6}
        self.requests, self._seconds, self._cpu = 0, 0.0, 0.0
        return found

    async def _tally(self, load: _Load, tally: Tally) -> Tally:
        try:
            return await load(tally)
        except OSError as error:
            raise BenchError(f"{self.name} failed: {str(error) or 'no answer'}") from None
