"""Whether a sandbox's request may go, the record of a refusal, and the cut that it may bring."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from sandbox_gateway.http.framing import Fields
from sandbox_gateway.http.messages import Refusal, Request, Target, over
from sandbox_gateway.http.screen import decide
from sandbox_gateway.link.events import Event, Kind
from sandbox_gateway.proxy.connections import Connections
from sandbox_policy.ceiling import Bounded
from sandbox_policy.decider import Decision

if TYPE_CHECKING:
    from sandbox_gateway.proxy.inspection import Claims, Inspection


class Verdicts:
    """`record` gets each event, and `audit_error` says why the log cannot be written, if so.

    While `probing`, requests are decided but nothing is resolved or dialled.
    """

    def __init__(
        self,
        policy: Bounded,
        table: Connections,
        record: Callable[[Event], object],
        audit_error: Callable[[], str | None],
        probing: bool,
    ) -> None:
        self.policy, self.record, self.probing = policy, record, probing
        self._table, self._audit_error = table, audit_error
        self._most = policy.limits.connections
        self.is_cut = False

    def check_open(self, counted: bool = False) -> None:
        """Raise whatever refuses every request just now. `counted`: this one is under way."""
        if self.is_cut:
            raise Refusal("this sandbox has been cut off from the network", violation=False)
        if len(self._table.exchanges) >= self._most and not counted:
            raise over(self.policy.limits, "connections", "the number of requests under way", 429)
        if error := self._audit_error():
            raise Refusal(error, 503, violation=False)

    def decide(self, target: Target, request: Request, fields: Fields) -> list[Decision]:
        """The policy's decision, then its ceiling's. Raises unless each allows or asks."""
        if target.fault is not None:
            raise target.fault.with_traceback(None)
        self.check_open()
        return decide(self.policy, request, fields)

    def inspection(
        self, inspector: Claims | None, request: Request, decisions: list[Decision]
    ) -> Inspection | None:
        """What the request must still pass. With None, it may go."""
        asks = decisions[0].action == "ask" or decisions[-1].action == "ask"
        found = None
        if inspector is not None and not (asks and self.probing):
            found = inspector.claim(request, decisions)
        if found is None and asks:
            raise Refusal("the rule asks a person, and none can be asked", violation=False)
        return found

    def could_allow(self, host: str) -> bool:
        return not self.is_cut and self.policy.could_allow(host)

    def refuse(self, kind: Kind, reason: str, fields: Event, *, violation: bool = True) -> None:
        """Record a refusal of something that gets no HTTP reply, and act on it."""
        self.respond(self.deny(Refusal(reason, violation=violation), kind, fields, status=False))

    def deny(self, refusal: Refusal, kind: Kind, known: Event, status: bool = True) -> Event:
        """Record a refusal. `respond` must follow, once the client has been told."""
        event: Event = {"kind": kind, "domain": "network", "decision": "deny", **known}
        event |= {"reason": refusal.reason, **refusal.event}
        if status:
            event["status"] = refusal.status
        if self.probing:
            event["probe"] = True
        elif refusal.violation and not self.is_cut:
            event["violation"] = True
            if (response := getattr(self.policy.on_violation, event["domain"])) != "log":
                event["response"] = response
        self.record(event)
        return event

    def respond(self, event: Event) -> None:
        """Cut the sandbox off, before any other request is read, if the policy says so."""
        if "response" in event:
            self.cut()

    def cut(self) -> None:
        """End everything under way, and refuse whatever follows."""
        self.is_cut = True
        self._table.drop_all("the sandbox was cut off")
