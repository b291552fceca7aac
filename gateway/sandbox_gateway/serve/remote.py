"""Sandboxes on other machines, each known by its client certificate.

A sandbox first opens a link, as a local run does. Its proxy connections are served only while
that link stands, and by the link's session, so the probe phase, the cut and the log all hold.
"""

import asyncio
import contextlib
import functools
import socket
import ssl
from typing import Any, cast

import aiofastnet

from sandbox_certs.authority import Authority
from sandbox_certs.stored import read_pem
from sandbox_gateway.link.channel import Channel
from sandbox_gateway.link.client import LINK_PROTOCOL, PROXY_PROTOCOL, REMOTE_NAME, SERVED
from sandbox_gateway.link.messages import RemoteAttach
from sandbox_gateway.link.wire import LinkError
from sandbox_gateway.proxy.peer_certs import keep_in_memory
from sandbox_gateway.proxy.resets import Resets
from sandbox_gateway.sandbox.attachment import Attachment
from sandbox_gateway.sandbox.gateway import Gateway
from sandbox_gateway.sandbox.remote_budget import RemoteLedger
from sandbox_gateway.serve.control import abandon, converse, teller
from sandbox_policy.errors import PolicyError

_HANDSHAKE = 10.0
_MAX_MESSAGE = 1 << 16


def remote_context(authority: Authority, client_ca: str) -> ssl.SSLContext:
    context = authority.new_context([REMOTE_NAME], (LINK_PROTOCOL, PROXY_PROTOCOL), lasting=True)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.verify_mode = ssl.CERT_REQUIRED
    context.num_tickets = 0  # Each connection shows its certificate, so an expired one ends.
    fix = "give --client-ca the PEM certificate of the CA that signs the sandboxes' own"
    read_pem(client_ca, fix)  # OpenSSL would read without end.
    try:
        context.load_verify_locations(client_ca)
    except OSError:
        cause = "cannot read the client CA: it holds no certificate"
        raise PolicyError(cause, fix, client_ca) from None
    return context


class Remotes:
    def __init__(self, gateway: Gateway, context: ssl.SSLContext) -> None:
        keep_in_memory()
        self._gateway, self._context = gateway, context
        self._linked: dict[str, tuple[Attachment, Channel]] = {}
        self._cut: set[str] = set()
        # Linking again must bring neither a new budget nor a new allowance of log.
        self._ledger = functools.cache(lambda sandbox: RemoteLedger())
        self._allowance = functools.cache(lambda sandbox: memoryview(bytearray(16)).cast("d"))
        self._resets = Resets(asyncio.get_running_loop())

    async def serve(self, sock: socket.socket) -> None:
        _keep_alive(sock)
        loop, connection = asyncio.get_running_loop(), _Connection()
        try:
            transport, _ = await aiofastnet.connect_accepted_socket(
                loop, lambda: connection, sock, ssl=self._context, ssl_handshake_timeout=_HANDSHAKE
            )
        except OSError:
            sock.close()
            return  # Port checks, and clients with no good certificate.
        self._resets.watch(transport)
        tls = transport.get_extra_info("ssl_object")
        names = [v for part in tls.getpeercert()["subject"] for k, v in part if k == "commonName"]
        protocol = tls.selected_alpn_protocol() if len(names) == 1 else None
        if protocol == LINK_PROTOCOL:
            await self._link(names[0], connection)
        elif protocol == PROXY_PROTOCOL and await self._may_serve(names[0], connection):
            served = self._linked[names[0]][0].session.proxy_protocol()
            transport.write(SERVED)
            transport.set_protocol(served)
            served.connection_made(transport)
        else:
            transport.close()

    async def _may_serve(self, sandbox: str, connection: Channel) -> bool:
        """A sandbox past its allowance of log waits here, as a local one does unaccepted."""
        while sandbox in self._linked and not connection.ended:
            if not (seconds := self._linked[sandbox][0].wait()):
                return True
            await asyncio.sleep(min(seconds, 1.0))
        return False

    async def _link(self, sandbox: str, channel: Channel) -> None:
        gateway = self._gateway
        policy, decider = gateway.policy, gateway.decider
        assert policy and decider
        with channel, contextlib.ExitStack() as owned:
            message = cast(RemoteAttach, await channel.expect("attach"))
            if message["digest"] != policy.digest:
                raise LinkError(
                    f"the gateway enforces policy {policy.digest}, not this sandbox's",
                    "start the gateway and the sandbox from the same policy",
                )
            if sandbox in self._linked:  # Its old link may have died without a word.
                earlier, old_channel = self._linked[sandbox]
                self._unlink(earlier)
                old_channel.close()
            if sandbox in self._cut:
                raise LinkError(
                    "this sandbox's network was cut", "start one with a new certificate"
                )
            attachment = Attachment(
                gateway,
                sandbox,
                policy,
                decider,
                tell=teller(channel),
                store=gateway.store or self._ledger,
                tally=(gateway.tallies or self._ledger)(sandbox),
                allowance=self._allowance(sandbox),
            )
            self._linked[sandbox] = attachment, channel
            owned.callback(self._unlink, attachment)
            if message["handed_over"]:
                attachment.hand_over()
            ledger, where = self._ledger(sandbox), (message["proxy"], message["etc"])
            ledger.link(channel, message.get("spent"))
            await converse(gateway, channel, attachment, {"noted": ledger.confirm}, *where, False)

    def _unlink(self, attachment: Attachment) -> None:
        if self._linked.get(attachment.id, (None,))[0] is attachment:
            del self._linked[attachment.id]
            abandon(attachment)
            if attachment.was_cut:
                self._cut.add(attachment.id)


def _keep_alive(sock: socket.socket) -> None:
    """Notice within a minute or two that the other machine has gone."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in ((socket.TCP_KEEPIDLE, 30), (socket.TCP_KEEPINTVL, 10)):
        sock.setsockopt(socket.IPPROTO_TCP, option, value)


class _Connection(Channel, asyncio.Protocol):
    def __init__(self) -> None:
        super().__init__(_MAX_MESSAGE)

    def connection_made(self, transport: Any) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self.inbox.feed(data)
        if self.inbox.overflows():
            self._transport.abort()
        self.arrived.set()

    def connection_lost(self, error: Exception | None) -> None:
        self.ended = True
        self.arrived.set()

    def write(self, data: bytes) -> None:
        if self.unsent() > 4 << 20:  # It asks, and never reads the answers.
            self._transport.abort()
        elif not self._transport.is_closing():
            self._transport.write(data)

    def unsent(self) -> int:
        return 0 if self._transport.is_closing() else self._transport.get_write_buffer_size()

    def close(self) -> None:
        self._transport.close()
