"""Names to addresses. It is asked only about names that a rule has allowed."""

import asyncio
import errno
import ipaddress
import socket
import threading
import time
from contextlib import suppress

from sandbox_gateway.http.messages import Failure

_KEPT = 30.0  # Seconds. The address guard runs on every dial, whatever is cached.
_KEPT_MISSING = 2.0
_MOST_KEPT = 4096


class Resolver:
    def __init__(self, hosts_file: str | None) -> None:
        self._hosts_file = hosts_file
        self._lookups: dict[str, tuple[float, asyncio.Future[list[str] | str]]] = {}

    async def resolve(self, host: str) -> list[str]:
        with suppress(ValueError):
            return [str(ipaddress.ip_address(host))]
        if host == "localhost":
            return ["127.0.0.1", "::1"]
        if listed := self._listed(host):
            return listed
        started, lookup = self._lookups.get(host) or self._start(host)
        if lookup.done():
            kept = _KEPT_MISSING if isinstance(lookup.result(), str) else _KEPT
            if time.monotonic() - started > kept:
                _, lookup = self._start(host)
        found = await asyncio.shield(lookup)
        if isinstance(found, str):
            raise Failure(f"cannot resolve {host}: {found}")
        return found

    def _listed(self, host: str) -> list[str]:
        if self._hosts_file is None:
            return []
        try:
            with open(self._hosts_file, encoding="utf-8", errors="replace") as file:
                rows = [line.partition("#")[0].lower().split() for line in file]
            return [str(ipaddress.ip_address(row[0])) for row in rows if host in row[1:]]
        except (OSError, ValueError) as error:
            raise Failure(f"cannot read SANDBOX_GATEWAY_HOSTS: {error}") from None

    def _start(self, host: str) -> tuple[float, asyncio.Future[list[str] | str]]:
        loop = asyncio.get_running_loop()
        lookup: asyncio.Future[list[str] | str] = loop.create_future()

        def look_up() -> None:
            found: list[str] | str
            try:
                answers = socket.getaddrinfo(host.encode(), None, type=socket.SOCK_STREAM)
                found = list(dict.fromkeys(str(answer[4][0]) for answer in answers))
            except OSError as error:
                found = error.strerror or str(error)
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(lookup.set_result, found)

        # A thread of its own: in a shared pool, one sandbox's slow names would stall the rest.
        threading.Thread(target=look_up, daemon=True).start()
        if len(self._lookups) >= _MOST_KEPT:
            self._lookups.clear()
        entry = self._lookups[host] = time.monotonic(), lookup
        return entry


def plain_address(address: str) -> str:
    """Without a zone, and as IPv4 if that is what the kernel would dial."""
    parsed = ipaddress.ip_address(address.partition("%")[0])
    return str(getattr(parsed, "ipv4_mapped", None) or parsed)


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def is_own(address: str) -> bool:
    """Whether this host has that address now. It asks the kernel, and sends no packet."""
    try:
        with socket.socket(family_of(address), socket.SOCK_DGRAM) as probe:
            probe.bind((address, 0))
            probe.connect((address, 9))  # With ip_nonlocal_bind, a bind alone proves nothing.
    except OSError as error:
        elsewhere = (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT, errno.EINVAL, errno.ENETUNREACH)
        return error.errno not in elsewhere
    return True
