"""Connections that are carried unread: the policy's tunnels, and bridges to an intake."""

from __future__ import annotations

import asyncio
import socket
from contextlib import suppress
from typing import TYPE_CHECKING

from sandbox_gateway.http.answers import answer
from sandbox_gateway.http.framing import Reply, lines
from sandbox_gateway.http.messages import Event, Failure, Refusal
from sandbox_gateway.proxy.splice import End
from sandbox_policy.canonical import join_authority

if TYPE_CHECKING:
    from sandbox_gateway.proxy.session import Session

ESTABLISHED = b"HTTP/1.1 200 Connection established\r\n\r\n"


def say(sock: socket.socket, reply: Reply, body: bytes) -> None:
    """A last word on a socket that has no transport. Its buffer is empty, so the word fits."""
    with suppress(OSError):
        head = b"%b%bConnection: close\r\n\r\n" % (reply.status_line(), lines(reply.headers))
        sock.send(head + body)


class Carried:
    """Two ends that count as one connection. It has no idle limit: a shell may sit for hours."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.near, self.far = End(self._ended), End(self._ended)
        self._task: asyncio.Task[None] | None = None
        self._loose: list[socket.socket] = []  # Sockets that no transport owns yet.
        self._over = False
        session.opened(self)

    async def _wrap(self, end: End, sock: socket.socket) -> None:
        import aiofastnet

        self._loose.remove(sock)
        await aiofastnet.connect_accepted_socket(self.session.loop, lambda: end, sock)
        self.session.resets.watch(end.transport)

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
        self.session.closed(self)


class Bridge(Carried):
    """Passes a transport's bytes to `sock`, for a CONNECT that arrives on no bare socket."""

    def __init__(
        self, session: Session, transport: asyncio.Transport, sock: socket.socket, early: bytes
    ) -> None:
        super().__init__(session)
        self._loose.append(sock)
        self.near.connection_made(transport)
        transport.set_protocol(self.near)
        self.near.data_received(early)
        self._task = session.loop.create_task(self._open(sock))

    async def _open(self, sock: socket.socket) -> None:
        await self._wrap(self.far, sock)
        self.near.join(self.far)


class Tunnel(Carried):
    """`connected`: the client sent a CONNECT, and waits for its answer."""

    def __init__(
        self, session: Session, sock: socket.socket, host: str, port: int, connected: bool
    ) -> None:
        super().__init__(session)
        self._loose.append(sock)
        place = join_authority(host, port)
        self._known: Event = {"url": f"tcp://{place}", "host": host, "port": port}
        self._open_logged = False
        self._task = session.loop.create_task(self._open(sock, host, port, connected))

    async def _open(self, sock: socket.socket, host: str, port: int, connected: bool) -> None:
        session = self.session
        try:
            session.check_open()
            if session.probing:
                self._log("tunnel", probe=True)
                if connected:
                    say(sock, Reply(200, [(b"sandbox-gateway", b"would-allow")], 0), b"")
                self.drop()
                return
            far, _ = await session.dialer.dial(session, "https", host, port, True)
        except Refusal as refusal:
            if isinstance(refusal, Failure):
                event = self._log("tunnel", error=refusal.reason)
            else:
                event = session.deny(refusal, "tunnel", self._known)
            if connected:
                say(sock, *answer(refusal, event, []))
            self.drop()
            session.respond(event)
            return
        self._loose.append(far)
        self._log("tunnel")
        self._open_logged = True
        await self._wrap(self.near, sock)
        await self._wrap(self.far, far)
        if connected:
            self.near.transport.write(ESTABLISHED)
        self.near.join(self.far)

    def _log(self, kind: str, **learnt: object) -> Event:
        event = {"kind": kind, "domain": "network", "decision": "allow"}
        record = {**event, "reason": "listed in network.tunnels", **self._known, **learnt}
        self.session.record(record)
        return record

    def drop(self) -> None:
        if self._open_logged and not self._over:
            self._log("reply", sent=self.near.received, received=self.far.received)
        super().drop()
