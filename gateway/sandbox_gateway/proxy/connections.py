"""What one sandbox has open. One sweep stands in for a timer on each."""

import asyncio
from typing import Protocol

from sandbox_gateway.proxy.resets import Resets
from sandbox_gateway.proxy.sides import Connection
from sandbox_policy.sealed import NetworkLimits


class UnderWay(Protocol):
    def tick(self, seconds: float) -> None: ...

    def abandon(self, why: str) -> None: ...


class Pooled(Protocol):
    def tick(self, seconds: float) -> bool: ...

    def close(self) -> None: ...


class Connections:
    def __init__(self, limits: NetworkLimits, pool: Pooled, resets: Resets) -> None:
        self.connections: set[Connection] = set()
        self.exchanges: set[UnderWay] = set()
        self.draining = False
        self.shedding = False  # A connection has been turned away since the last sweep.
        self.resets, self._pool = resets, pool
        self._loop = asyncio.get_running_loop()
        self._sweep: asyncio.TimerHandle | None = None
        self._period = min(2.0, limits.idle / 4, limits.reply / 4)

    def opened(self, connection: Connection) -> None:
        self.connections.add(connection)
        if self._sweep is None:
            self._sweep = self._loop.call_later(self._period, self._tick)

    def closed(self, connection: Connection) -> None:
        self.connections.discard(connection)

    def busy(self) -> bool:
        return bool(self.exchanges) or any(connection.busy() for connection in self.connections)

    def drain(self) -> None:
        for connection in list(self.connections):
            connection.drain()

    def drop_all(self, why: str) -> None:
        for exchange in list(self.exchanges):
            exchange.abandon(why)
        for connection in list(self.connections):
            connection.drop()
        self._pool.close()

    def close(self) -> None:
        self.drop_all("the gateway closed the session")
        self.resets.close()
        if self._sweep is not None:
            self._sweep.cancel()

    def _tick(self) -> None:
        """An idle sandbox sets no timer, so thousands of them cost nothing."""
        self.shedding, self._sweep = False, None
        if self._pool.tick(self._period) or self.connections:
            self._sweep = self._loop.call_later(self._period, self._tick)
        for exchange in list(self.exchanges):
            exchange.tick(self._period)
        for connection in list(self.connections):
            connection.tick(self._period)
