"""A new connection, until it is known to be a tunnel, TLS, HTTP/1 or HTTP/2.

The first bytes are only peeked at, so whichever transport takes the socket reads them afresh.
"""

from __future__ import annotations

import asyncio
import re
import socket
import ssl
from contextlib import suppress
from typing import Protocol, cast

from sandbox_gateway.http.answers import ESTABLISHED, answer
from sandbox_gateway.http.framing import END, LARGEST_HELLO, is_git, malformed, read_fields
from sandbox_gateway.http.messages import Refusal, Target
from sandbox_gateway.http.screen import LOOPBACK_HOSTS
from sandbox_gateway.proxy.client_h1 import ClientH1, not_http
from sandbox_gateway.proxy.pipeline import Pipeline
from sandbox_gateway.proxy.sides import say
from sandbox_gateway.proxy.tls import alpn, is_failed_handshake, ration_buffers, tls_options
from sandbox_policy.canonical import canonical_host, split_authority
from sandbox_policy.errors import UrlError

_CONNECT = re.compile(rb"CONNECT ([!-~]+) HTTP/1\.[01]\r\n(?:[^\r\n]+\r\n)*\r\n").match
_H2_PREFACE = b"PRI * HTTP/2.0"
# On these the client may wait for the server to speak first, so it is refused before it does.
_NOT_HTTP_PORTS = frozenset({21, 22, 23, 25, 110, 143, 587, 3306})
_SILENCE = 10.0  # For a client that says nothing to a host that no rule names.


class Signer(Protocol):
    def context_for(self, host: str, alpn: tuple[str, ...], /) -> ssl.SSLContext: ...


class Intake:
    def __init__(
        self, pipeline: Pipeline, authority: Signer, sock: socket.socket, target: Target
    ) -> None:
        self.pipeline, self.sock, self.target = pipeline, sock, target
        self.authority, self._fd = authority, sock.fileno()
        self._watching = False
        self._step: asyncio.Task[None] | asyncio.TimerHandle | None = None
        self._handed = False  # A transport owns the socket.
        self._offers_h2 = True
        self._delay = 0.001
        self._age = 0.0
        pipeline.table.opened(self)

    def begin(self, connected: bool = False) -> None:
        """Go on to the target, which is known by now unless this is a new proxy connection."""
        pipeline, target = self.pipeline, self.target
        hosts = LOOPBACK_HOSTS if target.loopback else (target.host,) if target.host else ()
        for host in hosts:
            if pipeline.policy.tunnel(host, target.port):
                if target.fault is not None:
                    self._refuse(target.fault, connected)
                    return
                from sandbox_gateway.proxy.tunnel import Tunnel  # noqa: PLC0415

                self._leave()
                Tunnel(pipeline, self.sock, host, target.port, connected)
                pipeline.table.closed(self)
                return
        if connected:
            if target.port in _NOT_HTTP_PORTS and target.port not in pipeline.policy.own.ports:
                advice = "; for git, use the https:// URL" if target.port == 22 else ""
                refusal = not_http(target, f"port {target.port} is not for HTTP{advice}")
                self._refuse(Refusal(refusal.reason), True)
                return
            try:
                self.sock.send(ESTABLISHED)
            except OSError:
                self.drop()
                return
            self._watch()
        else:
            self._peek()

    def connect(self, authority: bytes, head: bytes) -> None:
        try:
            host, port = split_authority(authority.decode("latin-1"), 0)
            if not port:
                raise UrlError("it has no port")
        except UrlError as error:
            self._refuse(malformed(f"bad CONNECT target: {error}"), True)
            return
        self.target.host, self.target.port = host, port
        # Over HTTP/2, libcurl 7.84 to 8.4 can ask git for more of a body that has ended, and both
        # then wait for ever (curl pull request 12363). So git gets HTTP/1.1.
        with suppress(Refusal):  # Nothing else in this head is used, and none of it is sent on.
            fields = read_fields(self.pipeline.heads, head[head.index(b"\r\n") :])
            self._offers_h2 = not is_git(fields)
        self.begin(connected=True)

    def _watch(self) -> None:
        if not self._watching:
            self._watching = True
            self.pipeline.loop.add_reader(self._fd, self._peek)

    def _leave(self) -> None:
        if self._watching:
            self._watching = False
            self.pipeline.loop.remove_reader(self._fd)

    def _peek(self) -> None:
        try:
            data = self.sock.recv(LARGEST_HELLO, socket.MSG_PEEK)
            connect = None if self.target.host else _CONNECT(data)
            if connect is not None:
                self.sock.recv(connect.end())
        except BlockingIOError:
            self._watch()
            return
        except OSError:
            data = b""
        if not data:
            self.drop()
        elif connect is not None:
            self.connect(connect[1], connect[0])
        elif not self.target.host:
            unfinished = END not in data and b"CONNECT ".startswith(data[:8])
            if unfinished and self._delay < 0.1:
                self._peek_later()
            else:
                self._hand_over(None, False)
        elif data[0] == 0x16:
            self._read_hello(data)
        elif len(data) < 4 and _H2_PREFACE.startswith(data):
            self._peek_later()
        else:
            self._hand_over(None, data.startswith(_H2_PREFACE[:4]))

    def _peek_later(self) -> None:
        """The socket stays readable while its bytes are only peeked at, so it is not watched."""
        self._leave()
        self._step = self.pipeline.loop.call_later(self._delay, self._peek)
        self._delay = min(1.0, self._delay * 2)

    def _read_hello(self, data: bytes) -> None:
        from sandbox_gateway.http import hello  # noqa: PLC0415

        target = self.target
        try:
            spelling = hello.server_name(data)
        except hello.Unfinished:
            self._peek_later()
            return
        except ValueError as error:
            self._refuse(malformed(error), False)
            return
        target.scheme, name = "https", target.host
        if spelling is not None and spelling != name.encode():
            try:
                name = canonical_host(spelling.decode("latin-1"))
                agreed = name == target.host or (target.loopback and name in LOOPBACK_HOSTS)
            except UrlError:
                agreed = False
            if not agreed:  # The handshake goes on, so that the client can read why.
                said = spelling[:255].decode("latin-1")
                target.fault = Refusal(f"TLS names {said} on a connection to {target.host}")
        elif spelling is None and target.loopback:
            name = self.sock.getsockname()[0]
        self._hand_over(self.authority.context_for(name, alpn(self._offers_h2)), False)

    def _hand_over(self, context: ssl.SSLContext | None, h2: bool) -> None:
        self._leave()
        self._step = self.pipeline.loop.create_task(self._open(context, h2))

    async def _open(self, context: ssl.SSLContext | None, h2: bool) -> None:
        pipeline = self.pipeline
        protocol = _Negotiated(self, h2)
        self._handed = True
        try:
            if context is None and pipeline.verdicts.probing:
                # The loop's own transport will do, so a run that never uses the network is not
                # kept waiting for this import.
                await pipeline.loop.connect_accepted_socket(lambda: protocol, self.sock)
                return
            import aiofastnet  # noqa: PLC0415

            if context is None:
                await aiofastnet.connect_accepted_socket(pipeline.loop, lambda: protocol, self.sock)
            else:
                ration_buffers(context, self.sock)
                options = tls_options(pipeline.limits.reply)
                await aiofastnet.connect_accepted_socket(
                    pipeline.loop, lambda: protocol, self.sock, ssl=context, **options
                )
        except OSError as error:
            self.sock.close()
            if is_failed_handshake(error):
                reason = f"TLS with the client failed; it may not trust the gateway's CA: {error}"
                pipeline.verdicts.refuse("tls", reason, self.target.place(), violation=False)
        finally:
            pipeline.table.closed(self)

    def _refuse(self, refusal: Refusal, speak: bool) -> None:
        event = self.pipeline.verdicts.deny(refusal, "tunnel", self.target.place())
        if speak:
            say(self.sock, *answer(refusal, event, []))
        self.drop()
        self.pipeline.verdicts.respond(event)

    def tick(self, seconds: float) -> None:
        pipeline, target = self.pipeline, self.target
        if self._age >= pipeline.limits.idle or (target.fault and self._age >= _SILENCE):
            self.drop()
        elif self._age >= _SILENCE and self._watching and target.host:
            if not (
                pipeline.verdicts.could_allow(target.host)
                and target.port in pipeline.policy.own.ports
            ):
                reason = not_http(target, "the client sent no request").reason
                self._refuse(Refusal(reason, violation=False), False)
        self._age += seconds

    def busy(self) -> bool:
        return False

    def drain(self) -> None:
        if not self.target.host and self._watching:
            self.drop()

    def drop(self) -> None:
        self._leave()
        if self._step is not None:
            self._step.cancel()
        if not self._handed:
            self.sock.close()
        self.pipeline.table.closed(self)


class _Negotiated(asyncio.Protocol):
    """Gives the transport to the protocol that the handshake chose."""

    def __init__(self, intake: Intake, h2: bool) -> None:
        self._intake, self._h2 = intake, h2

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        pipeline, target = self._intake.pipeline, self._intake.target
        if self._intake not in pipeline.table.connections:  # Dropped during the handshake.
            transport.close()
            return
        pipeline.table.resets.watch(cast(asyncio.Transport, transport))
        tls = transport.get_extra_info("ssl_object")
        protocol: asyncio.Protocol
        if self._h2 or (tls is not None and tls.selected_alpn_protocol() == "h2"):
            from sandbox_gateway.proxy.client_h2 import ClientH2  # noqa: PLC0415

            protocol = ClientH2(pipeline, target)
        else:
            protocol = http1(pipeline, self._intake.authority, target)
        transport.set_protocol(protocol)
        protocol.connection_made(transport)
        pipeline.table.closed(self._intake)


def http1(pipeline: Pipeline, authority: Signer, target: Target) -> ClientH1:
    def connect(transport: asyncio.Transport, place: bytes, head: bytes, early: bytes) -> None:
        """A CONNECT after other requests, or inside TLS. An intake needs a socket: it gets one."""
        from sandbox_gateway.proxy.tunnel import Bridge  # noqa: PLC0415

        near, far = socket.socketpair()
        far.setblocking(False)
        Bridge(pipeline, transport, near, early)
        inner = Target()
        inner.fault = target.fault
        Intake(pipeline, authority, far, inner).connect(place, head)

    return ClientH1(pipeline, target, connect)
