"""Start the gateway and the sandbox's first process before the policy is read.

Start-up is mostly three interpreters importing, so they should do it side by side. This module
imports as little as it can.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from sandbox_gateway.link import client as links
from sandbox_runner.errors import SandboxError
from sandbox_runner.runtimes.interface import Boundary, open_boundary

if TYPE_CHECKING:
    from sandbox_policy.sealed import Policy


class Launch:
    """Guesses the usual: an embedded gateway, and namespaces. `settle` corrects the guess."""

    def __init__(
        self,
        gateway: str | None = None,
        policy: Policy | None = None,
        template: bool = False,
        embed: Callable[[], links.Link] = links.start_embedded,
    ) -> None:
        self._gateway, self._template = gateway, template
        self._address = gateway or (policy.network.proxy if policy else "embedded")
        self._runtime: str = policy.runtime if policy else "namespaces"
        self._link: links.Link | None = None
        self._boundary: Boundary | None = None
        with suppress(links.LinkError, SandboxError, OSError):  # `settle` tries again, and reports.
            self._open(embed)

    def settle(self, policy: Policy) -> tuple[links.Link, Boundary]:
        address = self._gateway or policy.network.proxy
        if self._link and address != self._address:
            self._link.close()
            self._link = None
        if self._boundary and policy.runtime != self._runtime:
            self._boundary.destroy()
            self._boundary = None
        self._address, self._runtime = address, policy.runtime
        return self._open(links.start_embedded)

    def close(self) -> None:
        try:
            if self._boundary:
                self._boundary.destroy()
        finally:
            if self._link:
                self._link.close()

    def _open(self, embed: Callable[[], links.Link]) -> tuple[links.Link, Boundary]:
        if not self._link and self._address != "embedded":
            from sandbox_gateway.link.shared import connect  # noqa: PLC0415

            self._link = connect(self._address)
        self._boundary = self._boundary or open_boundary(self._runtime, self._template)
        self._link = self._link or embed()
        return self._link, self._boundary
