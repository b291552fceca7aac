"""What the sessions of one process share."""

from __future__ import annotations

import asyncio
import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from sandbox_certs.authority import Authority
from sandbox_gateway.link.events import Event
from sandbox_gateway.sandbox.log import BatchedLog
from sandbox_policy.decider import Decider
from sandbox_policy.sealed import Policy, from_json

if TYPE_CHECKING:
    from sandbox_gateway.inspect.budget import Store
    from sandbox_gateway.inspect.keys import Keys
    from sandbox_gateway.inspect.leaks.lookout import Lookout
    from sandbox_gateway.inspect.tally import Tally
    from sandbox_gateway.link.messages import Sought
    from sandbox_gateway.proxy.dialer import Dialer
    from sandbox_gateway.sandbox.approvals import Approvals


class Gateway:
    """An embedded gateway has no `policy` of its own; `serve` sets that and the fields below it."""

    def __init__(self, authority: Authority) -> None:
        self.authority = authority
        self.policy: Policy | None = None
        self.decider: Decider | None = None
        self.keys: Keys | None = None
        self.store: Store | None = None
        self.tallies: Callable[[str], Tally] | None = None  # By sandbox, beside `store`.
        self.log: BatchedLog | None = None
        self.count: Callable[[Event], None] | None = None
        self.approvals: Approvals | None = None
        self.end_porter: Callable[[], None] = lambda: None  # Of an embedded gateway.
        self.private_paths: list[str] = []
        self.user: Event = {}  # Of a `Member`, as is `prefix`, which keeps users' ids apart.
        self.prefix = ""
        self.sought: Sought = {}
        self.lookout: Lookout | None = None  # For the sandboxes that have its own policy.

    async def admit(self, sealed: str) -> tuple[Policy, Decider]:
        """Compile a run's policy. Raises PolicyError if it cannot be served."""
        policy, decider = compile_policy(sealed)
        if self.policy is None:
            await self.load_keys(policy)
        elif self.keys:
            self.keys.keep_from(policy)
        return policy, decider

    async def lookout_for(self, policy: Policy, sought: Sought) -> Lookout | None:
        if not (policy.network.leaks or self.lookout):
            return None
        from sandbox_gateway.inspect.leaks.lookout import Lookout  # noqa: PLC0415

        return await asyncio.to_thread(Lookout, policy, sought, self.policy, self.sought)

    def logged(self, event: Event, shown: Event) -> Event:
        """What its own log gets of `event`, which a run's log has as `shown`."""
        return shown

    async def load_keys(self, policy: Policy) -> None:
        if policy.keys:
            from sandbox_gateway.inspect.keys import Keys  # noqa: PLC0415

            self.keys = Keys(policy)
            await self.keys.load()

    @functools.cached_property
    def dialer(self) -> Dialer:
        from sandbox_gateway.proxy.dialer import Dialer  # noqa: PLC0415

        return Dialer(os.environ)


@functools.lru_cache(maxsize=8)
def compile_policy(sealed: str) -> tuple[Policy, Decider]:
    """An evaluation attaches thousands of runs with the same few policies."""
    policy = from_json(sealed)
    return policy, Decider(policy)
