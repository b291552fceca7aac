"""What a worker that inspects requests needs, and can no longer get once it is confined."""

import asyncio
from collections.abc import Callable

from sandbox_gateway.sandbox import approvals
from sandbox_gateway.sandbox.gateway import Gateway
from sandbox_gateway.serve import porter
from sandbox_policy.sealed import Policy


def outfit(gateway: Gateway, policy: Policy) -> Callable[[asyncio.AbstractEventLoop], object]:
    """`policy` names the keys. Call the result with the loop, once there is one."""
    end_porter, listener = porter.start(policy), approvals.listen()
    if gateway.policy is None:  # The run kills an embedded gateway, and would orphan the porter.
        gateway.end_porter = end_porter

    def open_approvals() -> None:
        gateway.approvals = approvals.Approvals(listener)

    return lambda loop: loop.call_soon(open_approvals)
