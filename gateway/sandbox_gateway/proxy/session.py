"""One sandbox's share of the gateway: its policy, listeners, connections, pool and limits."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Protocol, cast

from sandbox_gateway.http.messages import Event, Refusal
from sandbox_gateway.proxy.client_h1 import ClientH1
from sandbox_gateway.proxy.inspection import Claims
from sandbox_gateway.proxy.intake import Intake
from sandbox_gateway.proxy.names import Names
from sandbox_gateway.proxy.pool import Pool
from sandbox_gateway.proxy.resets import Resets
from sandbox_gateway.proxy.sides import Connection, Target
from sandbox_gateway.proxy.tls import quiet_hang_ups
from sandbox_policy.decider import Decider, policy_ports

if TYPE_CHECKING:
    from ssl import SSLContext

    from sandbox_gateway.http.framing import Fields
    from sandbox_gateway.proxy.dialer import Dialer
    from sandbox_gateway.proxy.pipeline import Exchange
    from sandbox_policy.sealed import Policy

_ACCEPTS = 16  # In one turn of the loop.
_SPARE = 32  # Connections past the limit that are kept long enough to be told so.
_LOOKUPS = 16
_BODIES = 4  # How many bodies of the largest size may be in memory at once.


class Signer(Protocol):
    def context_for(self, host: str, alpn: tuple[str, ...], /) -> SSLContext: ...


class _Shed(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        cast(asyncio.Transport, transport).abort()


class Session:
    """Made and used inside the running loop.

    `record` gets each event, and `audit_error` says why the log cannot be written, if it cannot.
    While `probing`, requests are decided but nothing is resolved or dialled.
    """

    __slots__ = (
        "_audit_error",
        "_listeners",
        "_most",
        "_period",
        "_ports",
        "_shedding",
        "_sweep",
        "_waking",
        "authority",
        "ceiling",
        "connections",
        "decider",
        "dialer",
        "draining",
        "exchanges",
        "held_bytes",
        "holds",
        "is_cut",
        "known_fields",
        "lent_bytes",
        "limits",
        "longest_url",
        "lookups",
        "loop",
        "names",
        "policy",
        "pool",
        "probing",
        "record",
        "resets",
        "rule_texts",
        "sandbox_id",
    )
    CEILING = "the gateway's own policy: "

    def __init__(
        self,
        sandbox_id: str,
        policy: Policy,
        *,
        authority: Signer,
        dialer: Dialer,
        record: Callable[[Event], object],
        decider: Decider | None = None,
        ceiling: Decider | None = None,
        holds: Claims | None = None,
        probing: bool = False,
        audit_error: Callable[[], str | None] = lambda: None,
    ) -> None:
        self.sandbox_id, self.policy, self.limits = sandbox_id, policy, policy.network.limits
        self.authority, self.dialer, self.record = authority, dialer, record
        self.decider, self.ceiling, self.holds = decider or Decider(policy), ceiling, holds
        self.probing, self._audit_error = probing, audit_error
        self.longest_url, self._most = self.limits.url_length, self.limits.connections
        self.loop = asyncio.get_running_loop()
        quiet_hang_ups(self.loop)
        self.names = Names()
        self.pool = Pool(self)
        self.resets = Resets(self.loop)
        self.connections: set[Connection] = set()
        self.exchanges: set[Exchange] = set()
        self.known_fields: dict[bytes, Fields] = {}
        self.lookups = asyncio.Semaphore(_LOOKUPS)
        self.held_bytes = 0  # Of bodies and messages that holds are reading.
        self.lent_bytes = 0  # By which HTTP/2 windows have grown.
        self.is_cut = self.draining = False
        self._listeners: dict[socket.socket, str] = {}
        self._waking: asyncio.TimerHandle | None = None
        self.rule_texts: dict[int, str] = {}
        self._ports: set[int] | None = None
        self._sweep: asyncio.TimerHandle | None = None
        self._period = min(2.0, self.limits.idle / 4, self.limits.reply / 4)
        self._shedding = False

    def serve(self, sock: socket.socket, kind: str) -> None:
        """Accept on a "proxy", "direct" or "loopback" listener, which the session now owns."""
        sock.setblocking(False)
        self._listeners[sock] = kind
        self.loop.add_reader(sock.fileno(), self._accept, sock, kind)

    def adopt(self, sock: socket.socket, kind: str = "proxy") -> None:
        """Take one accepted connection."""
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
            Intake(self, sock, target).begin()
        else:
            sock.close()

    def proxy_protocol(self) -> asyncio.Protocol:
        """For a proxy connection whose transport the caller makes."""
        target = Target()
        return ClientH1(self, target) if self._has_room(target) else _Shed()

    def hand_over(self) -> None:
        """End the probe phase. Nothing that was sent during it can take effect afterwards."""
        if self.probing:
            for listener in self._listeners:
                with suppress(OSError):
                    while True:
                        listener.accept()[0].close()
            self._drop_all("the probe phase ended")
        self.probing = False

    def cut(self) -> None:
        """End everything under way, and refuse whatever follows."""
        self.is_cut = True
        self._drop_all("the sandbox was cut off")

    async def drain(self) -> None:
        """Accept no more, and return when the requests under way have ended and been sent."""
        self.draining = True
        self._stop_listening()
        for connection in list(self.connections):
            connection.drain()
        while self.exchanges or any(connection.busy() for connection in self.connections):
            await asyncio.sleep(0.02)

    def rest(self, seconds: float) -> None:
        """Accept nothing for `seconds`, and let open connections end."""
        self._pause_listening(seconds)
        for connection in list(self.connections):
            connection.drain()

    def close(self) -> None:
        self.is_cut = True
        self._stop_listening()
        self._drop_all("the gateway closed the session")
        self.resets.close()
        if self._sweep is not None:
            self._sweep.cancel()

    def could_allow(self, host: str) -> bool:
        if self.is_cut or not self.decider.could_allow(host):
            return False
        return self.ceiling is None or self.ceiling.could_allow(host)

    def refuse(self, kind: str, reason: str, *, violation: bool = True, **fields: Any) -> None:
        """Record a refusal of something that gets no HTTP reply, and act on it."""
        event = self.deny(Refusal(reason, violation=violation), kind, fields, status=False)
        self.respond(event)

    # For the rest of this package.

    def deny(self, refusal: Refusal, kind: str, known: Event, status: bool = True) -> Event:
        """Record a refusal. `respond` must follow, once the client has been told."""
        event = {"kind": kind, "domain": "network", "decision": "deny", **known}
        event |= {"reason": refusal.reason, **refusal.event}
        if status:
            event["status"] = refusal.status
        if self.probing:
            event["probe"] = True
        elif refusal.violation and not self.is_cut:
            event["violation"] = True
        self.record(event)
        return event

    def respond(self, event: Event) -> None:
        """Cut the sandbox off, before any other request is read, if the policy says so."""
        if event.get("violation") and getattr(self.policy.on_violation, event["domain"]) != "log":
            self.cut()

    def check_open(self, exchange: Exchange | None = None) -> None:
        """Raise whatever refuses every new request just now."""
        if self.is_cut:
            raise Refusal("this sandbox has been cut off from the network", violation=False)
        if len(self.exchanges) >= self._most and exchange not in self.exchanges:
            raise self.over("connections", "the number of requests under way", 429)
        if error := self._audit_error():
            raise Refusal(error, 503, violation=False)

    def hold_bytes(self, more: int, size: int, what: str) -> None:
        """Count `more` bytes of something that must be read to be decided, and now has `size`."""
        self.held_bytes += more
        if size > self.limits.body:
            raise self.over("body", f"{what}, which must be read to be decided,", 413)
        if self.held_bytes > _BODIES * self.limits.body:
            reason = f"more than {_BODIES} times network.limits.body is waiting to be decided"
            raise Refusal(reason, 429, violation=False)

    def over(self, limit: str, what: str, status: int) -> Refusal:
        value = getattr(self.limits, limit.replace("-", "_"))
        return Refusal(f"{what} exceeds network.limits.{limit} ({value})", status, violation=False)

    def tunnels(self, host: str, port: int) -> bool:
        if not self.decider.tunnel(host, port):
            return False
        return self.ceiling is None or self.ceiling.tunnel(host, port)

    def serves_port(self, port: int) -> bool:
        if self._ports is None:
            self._ports = {port for ports in policy_ports(self.policy) for port in ports}
        return port in self._ports

    def opened(self, connection: Connection) -> None:
        self.connections.add(connection)
        if self._sweep is None:
            self._sweep = self.loop.call_later(self._period, self._tick)

    def closed(self, connection: Connection) -> None:
        self.connections.discard(connection)

    def _has_room(self, target: Target) -> bool:
        """Just past the limit there is still room to say so."""
        if len(self.connections) < self._most:
            return True
        target.fault = self.over("connections", "the number of connections", 429)
        if len(self.connections) < self._most + _SPARE:
            return True
        if not self._shedding:  # One event in each sweep, however large the flood.
            self._shedding = True
            self.deny(target.fault, "request", {})
        return False

    def _pause_listening(self, seconds: float) -> None:
        for sock in self._listeners:
            self.loop.remove_reader(sock.fileno())
        if self._waking is not None:
            self._waking.cancel()
        self._waking = self.loop.call_later(seconds, self._listen)

    def _listen(self) -> None:
        for sock, kind in self._listeners.items():
            self.loop.add_reader(sock.fileno(), self._accept, sock, kind)

    def _accept(self, listener: socket.socket, kind: str) -> None:
        for _ in range(_ACCEPTS):
            try:
                sock, _ = listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError:  # Out of descriptors, and the listener would stay readable.
                self._pause_listening(0.5)
                return
            self.adopt(sock, kind)

    def _stop_listening(self) -> None:
        listeners, self._listeners = self._listeners, {}
        for sock in listeners:
            self.loop.remove_reader(sock.fileno())
            with suppress(OSError):
                sock.close()

    def _drop_all(self, why: str) -> None:
        for exchange in list(self.exchanges):
            exchange.abandon(why)
        for connection in list(self.connections):
            connection.drop()
        self.pool.close()

    def _tick(self) -> None:
        """An idle session sets no timer, so thousands of them cost nothing."""
        self._shedding, self._sweep = False, None
        if self.connections or self.pool:
            self._sweep = self.loop.call_later(self._period, self._tick)
        for exchange in list(self.exchanges):
            exchange.tick(self._period)
        for connection in list(self.connections):
            connection.tick(self._period)
        self.pool.tick(self._period)
