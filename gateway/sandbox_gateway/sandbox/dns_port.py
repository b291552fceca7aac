"""The stub resolver's socket. Clients that use the proxy never ask, so the rest comes late."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from sandbox_gateway.sandbox.datagrams import Datagrams


class DnsPort(Datagrams):
    kind = "dns"
    address_for: Callable[[str], str | None]

    @functools.cached_property
    def _answer(self) -> Callable[[bytes], bytes | None]:
        from sandbox_gateway.sandbox.resolver import Resolver  # noqa: PLC0415

        return Resolver(self, self.address_for).answer

    def received(self, data: bytes, sender: Any) -> None:
        if reply := self._answer(data):
            with contextlib.suppress(OSError):
                self.sock.sendto(reply, sender)
