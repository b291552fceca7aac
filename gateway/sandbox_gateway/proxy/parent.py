"""The corporate proxy that the gateway's own environment names."""

import asyncio
import ipaddress
import re
import socket
from base64 import b64encode
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from sandbox_gateway.http.framing import END
from sandbox_gateway.http.messages import Failure
from sandbox_policy.canonical import join_authority
from sandbox_policy.errors import PolicyError
from sandbox_policy.rules import REFUSING
from sandbox_policy.sealed import Policy

_STATUS = re.compile(rb"HTTP/1\.[01] (\d{3})").match


class Parent(NamedTuple):
    host: str
    port: int
    fields: bytes  # Its Proxy-Authorization line, if it has one.


def parent_for(environ: Mapping[str, str], scheme: str, host: str, port: int) -> Parent | None:
    """Raises Failure if the variable that applies cannot be used."""
    name = _first_set(environ, f"{scheme}_proxy", "all_proxy")
    if not name or _bypassed(environ.get(_first_set(environ, "no_proxy"), ""), host, port):
        return None
    url = environ[name]
    # The URL may have a password, so no message quotes it.
    unusable = Failure(f"{name} of the gateway must read http://[user:password@]host:port")
    try:
        parts = urlsplit(url if "://" in url else "http://" + url)
        if parts.scheme != "http" or not parts.hostname:
            raise unusable
        fields = b""
        if parts.username is not None:
            pair = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
            fields = b"Proxy-Authorization: Basic %b\r\n" % b64encode(pair.encode())
        return Parent(parts.hostname, parts.port or 80, fields)
    except ValueError:
        raise unusable from None


def check_parents(environ: Mapping[str, str], policy: Policy) -> None:
    """Raise PolicyError if a host that the policy opens could never be reached."""
    network = policy.network
    places = {(r.scheme, r.host, r.port) for r in network.rules if r.action not in REFUSING}
    places.update((b.scheme, b.host, b.port) for b in policy.inference.backends)
    places.update(("https", *tunnel) for tunnel in network.tunnels)
    for scheme, host, port in sorted(places):
        try:
            parent_for(environ, scheme, host, port)
        except Failure as failure:
            raise PolicyError(
                f"{failure.reason}, so {host} cannot be reached",
                f"SOCKS and https:// proxies are not supported: set {scheme}_proxy to an http://"
                " one, list the host in no_proxy, or unset the variable",
            ) from None


def _first_set(environ: Mapping[str, str], *names: str) -> str:
    """The variable's name as it is spelt, or ""."""
    return next((n for name in names for n in (name, name.upper()) if environ.get(n)), "")


def _bypassed(no_proxy: str, host: str, port: int) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        address = None
    if host == "localhost" or (address and address.is_loopback):
        return True
    for entry in no_proxy.lower().replace(",", " ").split():
        if entry.count(":") == 1 or "]:" in entry:
            entry, _, only = entry.rpartition(":")
            if only != str(port):
                continue
        if entry == "*":
            return True
        if address is None:
            if f".{host}".endswith("." + entry.strip("*.")):
                return True
            continue
        try:
            if address in ipaddress.ip_network(entry.strip("[]"), strict=False):
                return True
        except ValueError:
            continue
    return False


async def open_tunnel(sock: socket.socket, parent: Parent, host: str, port: int) -> None:
    loop = asyncio.get_running_loop()
    place = join_authority(host, port).encode()
    request = b"CONNECT %b HTTP/1.1\r\nHost: %b\r\n%b\r\n" % (place, place, parent.fields)
    await loop.sock_sendall(sock, request)
    head = b""
    while not head.endswith(END):
        # A byte at a time, since what follows the head is the server's own.
        try:
            byte = sock.recv(1)
        except BlockingIOError:
            byte = await loop.sock_recv(sock, 1)
        if not byte or len(head) > 16384:
            raise Failure("the parent proxy did not answer the CONNECT")
        head += byte
    status = _STATUS(head)
    if status is None or not status[1].startswith(b"2"):
        said = status[1].decode() if status else "something other than HTTP"
        raise Failure(f"the parent proxy answered the CONNECT with {said}")
