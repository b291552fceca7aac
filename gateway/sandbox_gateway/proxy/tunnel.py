"""Connections that are carried unread: the policy's tunnels, and bridges to an intake."""

from __future__ import annotations

import asyncio
import socket
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from sandbox_gateway.http.answers import ESTABLISHED, answer, would_allow
from sandbox_gateway.http.messages import Failure, Refusal
from sandbox_gateway.link.events import Event, Kind
from sandbox_gateway.proxy.pipeline import Pipeline
from sandbox_gateway.proxy.sides import say
from sandbox_gateway.proxy.splice import End
from sandbox_policy.canonical import join_authority

if TYPE_CHECKING:
    from sandbox_gateway.proxy.outflow import Outflow


class Carried:
    """Two ends that count as one connection. It has no idle limit: a shell may sit for hours."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self.near, self.far = End(self._ended), End(self._ended)
        self._task: asyncio.Task[None] | None = None
        self._loose: list[socket.socket] = []  # Sockets that no transport owns yet.
        self._over = False
        pipeline.table.opened(self)

    async def _wrap(self, end: End, sock: socket.socket) -> None:
        import aiofastnet  # noqa: PLC0415

        self._loose.remove(sock)
        await aiofastnet.connect_accepted_socket(self.pipeline.loop, lambda: end, sock)
        self.pipeline.table.resets.watch(end.transport)

    def _ended(self) -> None:
        if self.near.lost and self.far.lost:
            self.drop()

    def tick(self, seconds: float) -> None:
        pass

    def busy(self) -> bool:
        return True

    def drain(self) -> None:
        pass

    def drop(self) -> None:
        self._over = True
        if self._task is not None:
            self._task.cancel()
        for sock in self._loose:
            sock.close()
        for end in (self.near, self.far):
            if hasattr(end, "transport"):
                end.transport.abort()
        self.pipeline.table.closed(self)


class Bridge(Carried):
    """Passes a transport's bytes to `sock`, for a CONNECT that arrives on no bare socket."""

    def __init__(
        self, pipeline: Pipeline, transport: asyncio.Transport, sock: socket.socket, early: bytes
    ) -> None:
        super().__init__(pipeline)
        self._loose.append(sock)
        self.near.connection_made(transport)
        transport.set_protocol(self.near)
        self.near.data_received(early)
        self._task = pipeline.loop.create_task(self._open(sock))

    async def _open(self, sock: socket.socket) -> None:
        await self._wrap(self.far, sock)
        self.near.join(self.far)


class Tunnel(Carried):
    """`connected`: the client sent a CONNECT, and waits for its answer."""

    def __init__(
        self, pipeline: Pipeline, sock: socket.socket, host: str, port: int, connected: bool
    ) -> None:
        super().__init__(pipeline)
        self._loose.append(sock)
        place = join_authority(host, port)
        self._known: Event = {"url": f"tcp://{place}", "host": host, "port": port}
        self._open_logged = False
        self._started = time.monotonic()
        self._outflow: Outflow | None = None
        self._unanswered = sock if connected else None
        self._task = pipeline.loop.create_task(self._open(sock, host, port, connected))

    async def _open(self, sock: socket.socket, host: str, port: int, connected: bool) -> None:
        pipeline = self.pipeline
        try:
            pipeline.verdicts.check_open()
            if pipeline.verdicts.probing:
                self._log("tunnel", {"probe": True})
                if connected:
                    say(sock, would_allow(), b"")
                self.drop()
                return
            if pipeline.inspector and (outflow := pipeline.inspector.tunnel_outflow(host, port)):
                from sandbox_gateway.proxy.checked_end import CheckedEnd  # noqa: PLC0415

                self._outflow = outflow
                self.near = near = CheckedEnd(outflow, self._ended, self._refuse)
                outflow.begin(near, join_authority(host, port).encode())
                await outflow.cleared()
                if self._over:
                    return
            far = await pipeline.pool.tunnel(host, port)
        except Refusal as refusal:
            self._refuse(refusal)
            return
        self._loose.append(far)
        self._unanswered = None
        with suppress(OSError):  # It has hung up already.
            self._known["address"] = far.getpeername()[0]
        self._log("tunnel", {})
        self._open_logged = True
        await self._wrap(self.near, sock)
        await self._wrap(self.far, far)
        if connected:
            self.near.transport.write(ESTABLISHED)
        self.near.join(self.far)

    def _refuse(self, refusal: Refusal) -> None:
        verdicts = self.pipeline.verdicts
        if isinstance(refusal, Failure):
            event = self._log("tunnel", {"error": refusal.reason})
        else:
            event = verdicts.deny(refusal, "tunnel", self._known)
        if self._unanswered is not None:
            say(self._unanswered, *answer(refusal, event, []))
        self.drop()
        verdicts.respond(event)

    def _log(self, kind: Kind, learnt: Event) -> Event:
        event: Event = {"kind": kind, "domain": "network", "decision": "allow"}
        record: Event = {**event, "reason": "listed in network.tunnels", **self._known, **learnt}
        self.pipeline.verdicts.record(record)
        return record

    def drop(self) -> None:
        learnt = self._outflow.close() if self._outflow else {}
        if self._open_logged and not self._over:
            learnt |= {"sent": self.near.received, "received": self.far.received}
            self._log("reply", learnt | {"ms": int((time.monotonic() - self._started) * 1000)})
        super().drop()
