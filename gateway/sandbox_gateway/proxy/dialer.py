"""Resolve an allowed name, check the address, and dial that very address."""

from __future__ import annotations

import asyncio
import os
import socket
import ssl
from collections.abc import Mapping

from sandbox_gateway.http.messages import Failure, Refusal
from sandbox_gateway.proxy.resolver import Resolver, family_of, is_own, plain_address
from sandbox_gateway.proxy.tls import alpn
from sandbox_policy.ceiling import Bounded
from sandbox_policy.sealed import Policy

_PARENTS = ("http_proxy", "https_proxy", "all_proxy")
_PATIENCE = 30.0
_HEAD_START = 0.25  # Before the next address is tried as well (RFC 8305).


class Dialer:
    """One per process: the trust store, the resolver and the parent proxy."""

    def __init__(self, environ: Mapping[str, str] = os.environ) -> None:
        self.own_ports: set[int] = set()  # The gateway's TCP listeners, which are never dialled.
        self.resolver = Resolver(environ.get("SANDBOX_GATEWAY_HOSTS") or None)
        self._environ = dict(environ)
        self._has_parent = any(name.lower() in _PARENTS for name in environ)
        self._contexts: dict[bool, ssl.SSLContext] = {}

    def check(self, policy: Policy) -> None:
        """Raise PolicyError if `policy` needs a parent proxy that cannot be used."""
        if self._has_parent:
            from sandbox_gateway.proxy.parent import check_parents  # noqa: PLC0415

            check_parents(self._environ, policy)

    def tls_context(self, h2: bool) -> ssl.SSLContext:
        """Made on first use, since reading the system's store would slow every start."""
        if h2 not in self._contexts:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.minimum_version = ssl.TLSVersion.TLSv1_2
            context.set_alpn_protocols(alpn(h2))
            folder = self._environ.get("SSL_CERT_DIR") or ssl.get_default_verify_paths().capath
            if file := self._environ.get("SSL_CERT_FILE"):
                try:
                    context.load_verify_locations(file, folder)
                except OSError as error:
                    raise Failure(f"the gateway cannot use its SSL_CERT_FILE: {error}") from None
            else:
                context.load_default_certs()
            self._contexts[h2] = context
        return self._contexts[h2]

    async def dial(
        self,
        policy: Bounded,
        lookups: asyncio.Semaphore,
        scheme: str,
        host: str,
        port: int,
        unread: bool,
    ) -> tuple[socket.socket, bytes | None]:
        """A socket to the host; or one to a parent that takes whole URLs, and the fields for it."""
        patience = min(_PATIENCE, policy.limits.reply)
        try:
            async with asyncio.timeout(patience):
                return await self._dial(policy, lookups, scheme, host, port, unread)
        except TimeoutError:
            raise Failure(f"no connection to {host}:{port} in {patience:g} s", 504) from None
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else error
            raise Failure(f"cannot connect to {host}:{port}: {cause}") from None

    async def _dial(
        self,
        policy: Bounded,
        lookups: asyncio.Semaphore,
        scheme: str,
        host: str,
        port: int,
        unread: bool,
    ) -> tuple[socket.socket, bytes | None]:
        parent = None
        if self._has_parent:
            from sandbox_gateway.proxy.parent import open_tunnel, parent_for  # noqa: PLC0415

            parent = parent_for(self._environ, scheme, host, port)
        try:
            addresses = [plain_address(found) for found in await self._resolve(lookups, host)]
        except Failure:
            if parent is None:
                raise
            addresses = []  # Often only the parent can resolve outside names.
        refusals = {address: self._refusal(policy, host, port, address) for address in addresses}
        permitted = [address for address, reason in refusals.items() if reason is None]
        # A parent makes its own choice among the addresses, so there each must pass.
        if len(permitted) < (len(refusals) if parent else 1):
            raise Refusal(next(filter(None, refusals.values())))
        if parent is None:
            return await _connect(permitted, port), None
        try:
            addresses = [plain_address(found) for found in await self.resolver.resolve(parent.host)]
            if parent.port in self.own_ports and any(map(is_own, addresses)):
                raise Failure("the gateway's parent proxy is the gateway itself")
            sock = await _connect(addresses, parent.port)
        except OSError as error:
            raise Failure(f"cannot connect to the parent proxy: {error.strerror}") from None
        if scheme == "http" and not unread:
            return sock, parent.fields
        try:
            await open_tunnel(sock, parent, host, port)
        except BaseException:
            sock.close()
            raise
        return sock, None

    async def _resolve(self, lookups: asyncio.Semaphore, host: str) -> list[str]:
        """A look-up cannot be stopped, so it keeps its place even if its request is gone."""

        def release(lookup: asyncio.Task[list[str]]) -> None:
            lookups.release()
            if not lookup.cancelled():
                lookup.exception()  # Nobody else may be left to read it.

        await lookups.acquire()
        lookup = asyncio.create_task(self.resolver.resolve(host))
        lookup.add_done_callback(release)
        return await asyncio.shield(lookup)

    def _refusal(self, policy: Bounded, host: str, port: int, address: str) -> str | None:
        own = is_own(address)
        if own and port in self.own_ports:
            return f"{host}:{port} is the gateway itself"
        return policy.address_refusal(host, port, address, own)


async def _connect(addresses: list[str], port: int) -> socket.socket:
    if len(addresses) > 1:
        from aiohappyeyeballs import start_connection  # noqa: PLC0415

        choices = [(family_of(a), socket.SOCK_STREAM, 0, "", (a, port)) for a in addresses]
        sock = await start_connection(choices, happy_eyeballs_delay=_HEAD_START)
    else:
        sock = socket.socket(family_of(addresses[0]))
        try:
            sock.setblocking(False)
            await asyncio.get_running_loop().sock_connect(sock, (addresses[0], port))
        except BaseException:
            sock.close()
            raise
    # A stream may be silent for longer than a NAT remembers it.
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
    return sock
