"""Intercepted HTTPS through each proxy in turn, with the proxy alone on one core."""

import contextlib
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import uvloop

from sandbox_gateway.bench import lab
from sandbox_gateway.bench.figures import BenchError, Figures, percentile
from sandbox_gateway.bench.load import Tally, Target, drive
from sandbox_gateway.bench.rules import SIZES, ordinary_rules
from sandbox_gateway.bench.servers import BULK, FORBIDDEN, SMALL, Proxy, Servers
from sandbox_policy import Policy
from sandbox_policy.sealed import MIB

GATEWAY, LARGE = "sandbox-gateway", f"sandbox-gateway, {SIZES[-1]:,} rules"
_CLIENTS = 32
_TURNS = 5  # Into which a round's kept-alive time is cut, so that drift falls on all alike.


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


async def _compete(
    figures: Figures, proxies: dict[str, Proxy], origin: Target, rounds: int, seconds: float
) -> None:
    name = ""
    try:
        for name in proxies:
            # A proxy that lets this through is not reading the requests, and would win unfairly.
            await drive(proxies[name].target, FORBIDDEN, 1, 0, status=403)
            await drive(proxies[name].target, SMALL, _CLIENTS, seconds / 4)
        for _ in range(rounds):
            meters = {name: _Meter(proxy) for name, proxy in proxies.items()}
            for _ in range(_TURNS):
                for name in meters:
                    await meters[name].drive(SMALL, _CLIENTS, seconds / _TURNS)
            for name, meter in meters.items():
                kept_alive = {
                    "kept alive, requests/s": meter.requests / meter.seconds,
                    "CPU per request, µs": meter.cpu / meter.requests * 1e6,
                }
                figures.add("proxy", name, kept_alive)
                figures.add("proxy", name, await _other_loads(proxies[name], origin, seconds))
    except OSError as error:
        raise BenchError(f"{name} failed under load: {error or 'no answer'}") from None


async def _other_loads(proxy: Proxy, origin: Target, seconds: float) -> dict[str, float]:
    fresh, bulk = _Meter(proxy), _Meter(proxy)
    await fresh.drive(SMALL, 8, seconds / 2, reconnect=True)
    moved = (await bulk.drive(BULK, 2, seconds / 2)).body_bytes / MIB
    direct = (await drive(origin, SMALL, 1, seconds / 8)).latencies
    through = (await drive(proxy.target, SMALL, 1, seconds / 4)).latencies
    return {
        "new TLS connections/s": fresh.requests / fresh.seconds,
        "CPU per connection, µs": fresh.cpu / fresh.requests * 1e6,
        "bulk, MiB/s": moved / bulk.seconds,
        "CPU per MiB, µs": bulk.cpu / moved * 1e6,
        "added p50, µs": (percentile(through, 0.5) - percentile(direct, 0.5)) * 1e6,
        "added p99, µs": (percentile(through, 0.99) - percentile(direct, 0.99)) * 1e6,
        "memory, MiB": lab.memory_mib(proxy.pid),
    }


class _Meter:
    """Adds up the requests, wall time and proxy CPU time of one or more loads."""

    def __init__(self, proxy: Proxy) -> None:
        self._proxy = proxy
        self.requests, self.seconds, self.cpu = 0, 0.0, 0.0

    async def drive(
        self, path: str, clients: int, seconds: float, reconnect: bool = False
    ) -> Tally:
        cpu, start = lab.cpu_seconds(self._proxy.pid), time.perf_counter()
        tally = await drive(self._proxy.target, path, clients, seconds, reconnect=reconnect)
        self.seconds += time.perf_counter() - start
        self.cpu += lab.cpu_seconds(self._proxy.pid) - cpu
        self.requests += len(tally.latencies)
        return tally
