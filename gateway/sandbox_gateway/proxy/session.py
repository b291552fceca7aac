"""One sandbox's share of the gateway: its parts, joined, and its life from probes to close."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

from sandbox_gateway.http.messages import Target, over
from sandbox_gateway.link.events import Event
from sandbox_gateway.proxy.connections import Connections
from sandbox_gateway.proxy.intake import Intake, Signer, http1
from sandbox_gateway.proxy.listeners import Listeners
from sandbox_gateway.proxy.memory import Memory
from sandbox_gateway.proxy.names import Names
from sandbox_gateway.proxy.pipeline import Pipeline, Upstreams
from sandbox_gateway.proxy.resets import Resets
from sandbox_gateway.proxy.tls import quiet_hang_ups
from sandbox_gateway.proxy.verdicts import Verdicts
from sandbox_policy.ceiling import Bounded

if TYPE_CHECKING:
    from sandbox_gateway.proxy.dialer import Dialer
    from sandbox_gateway.proxy.inspection import Claims

_SPARE = 32  # Connections past the limit that are kept long enough to be told so.


class _Shed(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        cast(asyncio.Transport, transport).abort()


class Session:
    """Made and used inside the running loop. Without a `dialer`, nothing can leave."""

    def __init__(
        self,
        policy: Bounded,
        *,
        authority: Signer,
        dialer: Dialer | None,
        record: Callable[[Event], object],
        inspector: Claims | None = None,
        probing: bool = False,
        audit_error: Callable[[], str | None] = lambda: None,
    ) -> None:
        loop = asyncio.get_running_loop()
        quiet_hang_ups(loop)
        memory, resets, pool = Memory(policy.limits), Resets(loop), Upstreams()
        if dialer is not None:
            from sandbox_gateway.proxy.pool import Pool  # noqa: PLC0415

            if probing:  # A run is starting, and can still be refused.
                dialer.check(policy.own.policy)
            pool = Pool(dialer, policy, memory, resets)
        self._authority = authority
        self.names = Names()
        self.listeners = Listeners(self._adopt)
        self.table = Connections(policy.limits, pool, resets)
        self.verdicts = Verdicts(policy, self.table, record, audit_error, probing)
        self.pipeline = Pipeline(self.verdicts, self.table, memory, pool, inspector)

    def proxy_protocol(self) -> asyncio.Protocol:
        """For a proxy connection whose transport the caller makes."""
        target = Target()
        return http1(self.pipeline, self._authority, target) if self._has_room(target) else _Shed()

    def hand_over(self) -> None:
        """End the probe phase. Nothing that was sent during it can take effect afterwards."""
        if self.verdicts.probing:
            self.listeners.discard_queued()
            self.table.drop_all("the probe phase ended")
        self.verdicts.probing = False

    def cut(self) -> None:
        self.verdicts.cut()

    async def drain(self) -> None:
        """Accept no more, and return when the requests under way have ended and been sent."""
        self.table.draining = True
        self.listeners.close()
        self.table.drain()
        while self.table.busy():
            await asyncio.sleep(0.02)

    def rest(self, seconds: float) -> None:
        """Accept nothing for `seconds`, and let open connections end."""
        self.listeners.pause(seconds)
        self.table.drain()

    def close(self) -> None:
        self.verdicts.is_cut = True
        self.listeners.close()
        self.table.close()

    def _adopt(self, sock: socket.socket, kind: str) -> None:
        try:
            sock.setblocking(False)
            target = Target()
            address, port = sock.getsockname()[:2] if sock.family != socket.AF_UNIX else ("", 0)
            # The proxy's listener also gets whoever dials a name on the proxy's port.
            if kind != "proxy" or self.names.host_at(address) != address:
                loopback = kind == "loopback"
                host = "localhost" if loopback else self.names.host_at(address)
                target = Target(host, port, loopback)
        except OSError:
            sock.close()
            return
        if self._has_room(target):
            Intake(self.pipeline, self._authority, sock, target).begin()
        else:
            sock.close()

    def _has_room(self, target: Target) -> bool:
        """Just past the limit there is still room to say so."""
        table, limits = self.table, self.pipeline.limits
        if len(table.connections) < limits.connections:
            return True
        target.fault = over(limits, "connections", "the number of connections", 429)
        if len(table.connections) < limits.connections + _SPARE:
            return True
        if not table.shedding:  # One event in each sweep, however large the flood.
            table.shedding = True
            self.verdicts.deny(target.fault, "request", {})
        return False
