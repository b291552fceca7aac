"""The inspector of a sandbox whose policy needs one, joined to its gateway's keys and approvals."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from sandbox_gateway.inspect.stage import Inspector
from sandbox_gateway.sandbox.approvals import Asker
from sandbox_gateway.sandbox.shared_tally import FileTally

if TYPE_CHECKING:
    from collections.abc import Callable

    from sandbox_gateway.http.messages import Request
    from sandbox_gateway.inspect.budget import Store
    from sandbox_gateway.inspect.leaks.lookout import Lookout
    from sandbox_gateway.inspect.tally import Tally
    from sandbox_gateway.link.events import Event
    from sandbox_gateway.sandbox.gateway import Gateway
    from sandbox_gateway.sandbox.member import Member
    from sandbox_policy.ceiling import Bounded
    from sandbox_policy.matching import Decision


def inspector_for(
    gateway: Gateway,
    policy: Bounded,
    sandbox: str,
    tell: Callable[[str, Event], None] | None,
    record: Callable[[Event], None],
    store: Store | None,
    tally: Tally | int | None,
    lookout: Lookout | None,
) -> Inspector:
    """`tally` may be the descriptor of its file."""

    async def ask(request: Request, decision: Decision, body: bytes) -> None:
        assert gateway.approvals
        asker = Asker(sandbox, policy.limits.ask, tell, record)
        await gateway.approvals.ask(asker, request, decision, body)

    store = store or gateway.store
    tally = FileTally(tally) if isinstance(tally, int) else tally
    if tell and isinstance(tally, FileTally) and "rebuild" in policy.policies[0].on_violation:
        from sandbox_gateway.sandbox.rebuilt_budget import across_builds  # noqa: PLC0415

        store = across_builds(store, tally)
    if gateway.user:
        store = cast("Member", gateway).within_day(store)
    return Inspector(
        policy,
        sandbox_id=sandbox,
        keys=gateway.keys,
        keyed=tell is not None,
        ask=ask,
        store=store,
        tally=tally,
        lookout=lookout,
    )
