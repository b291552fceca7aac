"""One sandbox, as a gateway serves it."""

from __future__ import annotations

import socket
from collections.abc import Callable
from typing import TYPE_CHECKING

from sandbox_gateway.http.messages import over
from sandbox_gateway.link.audit.writer import label
from sandbox_gateway.link.events import Event
from sandbox_gateway.proxy.session import Session
from sandbox_gateway.sandbox.allowance import Allowance
from sandbox_gateway.sandbox.datagrams import Datagrams
from sandbox_gateway.sandbox.dns_port import DnsPort
from sandbox_gateway.sandbox.gateway import Gateway
from sandbox_gateway.sandbox.log import RECORD, BatchedLog, note
from sandbox_gateway.sandbox.stray import StrayWatcher
from sandbox_policy.ceiling import Bounded
from sandbox_policy.decider import Decider
from sandbox_policy.sealed import OnViolation, Policy

if TYPE_CHECKING:
    from sandbox_gateway.inspect.budget import Store
    from sandbox_gateway.inspect.leaks.lookout import Lookout
    from sandbox_gateway.inspect.tally import Tally
    from sandbox_gateway.proxy.inspection import Claims
    from sandbox_gateway.sandbox.standing import Standing

ATTACHED: set[Attachment] = set()  # All that this process serves.


class Attachment:
    """Its events go to the gateway's log, to the run's own, and, if refusals, to the run."""

    def __init__(
        self,
        gateway: Gateway,
        sandbox: str,
        policy: Policy,
        decider: Decider,
        *,
        tell: Callable[[str, Event], None] | None = None,
        audit_fd: int | None = None,
        store: Store | None = None,
        tally: Tally | int | None = None,
        standing: Standing | None = None,
        allowance: memoryview[float] | None = None,
        lookout: Lookout | None = None,
    ) -> None:
        """Without `tell` there is no run behind it: no probe phase, and no key is ever added."""
        self.id, self.policy = sandbox, policy
        self.bounded = bounded = Bounded(decider, gateway.decider)
        self.tell = tell
        self._label = label(gateway.prefix + sandbox, policy.digest)
        self._own = None if audit_fd is None else BatchedLog(audit_fd, sandbox, policy.digest)
        self._logs = [log for log in (gateway.log, self._own) if log]
        self._count, self._logged = gateway.count, gateway.logged
        self._standing, self._lookout = standing, lookout or gateway.lookout
        self._under_way = 0
        self._longest = RECORD + bounded.limits.url_length
        if standing:
            store, allowance = (
                gateway.store or (lambda sandbox: standing.ledger),
                standing.allowance,
            )
        self._allowance: Allowance | None = None
        if tell:
            self._allowance = Allowance(bounded.limits.log, self._rest, allowance)
        else:  # --listen clients cannot be told apart, so to slow or cut off one would hit all.
            bounded.on_violation = OnViolation()
        self._watchers: list[Datagrams] = []
        self.was_cut = False  # Once closed: by a violation or by its run, and not by closing.
        inspector: Claims | None = None
        if bounded.needs_inspector():
            from sandbox_gateway.sandbox.inspector import inspector_for  # noqa: PLC0415

            parts = store, tally, self._lookout
            inspector = inspector_for(gateway, bounded, sandbox, tell, self.record, *parts)
        self.session = Session(
            bounded,
            authority=standing.authority if standing else gateway.authority,
            dialer=gateway.dialer if decider.ports else None,
            record=self.record,
            inspector=inspector,
            probing=tell is not None,
            audit_error=self.fault,
        )
        ATTACHED.add(self)
        if tell:
            ceiling: Event = {"ceiling": gateway.decider.policy.digest} if gateway.decider else {}
            self.record(note("attach", "the gateway serves this sandbox") | ceiling | gateway.user)
            self.flush()

    @property
    def writer(self) -> str:
        """The id of its chain in the run's log."""
        return self._own.writer.id if self._own else ""

    def resume(self, listeners: list[tuple[str, socket.socket]]) -> None:
        """Go on where an earlier link ended. The clients that wait are the command's."""
        assert self._standing and self.tell
        self.hand_over()
        self._standing.restore(self.session, self.tell)
        self.listen(listeners)
        if seconds := self.wait():
            self.session.rest(seconds)

    def cut(self) -> None:
        if self._standing:
            self._standing.add(cut=None)
        self.session.cut()

    def listen(self, listeners: list[tuple[str, socket.socket]]) -> None:
        ports = [sock.getsockname()[1] for kind, sock in listeners if kind in ("proxy", "direct")]
        for kind, sock in listeners:
            if kind == "dns":
                self._watchers.append(port := DnsPort(sock, self.session, self.wait))
                port.address_for = self._address_for
            elif kind == "stray":
                self._watchers.append(StrayWatcher(sock, self.session, self.wait, ports))
            else:
                self.session.listeners.add(sock, kind)

    def record(self, event: Event) -> None:
        logged = event
        if self._lookout is not None:
            event = self._lookout.withheld(event)
            logged = self._logged(logged, event)
        if self._standing and "response" in event:
            self._standing.add(cut=event)
        # A refusal that ends a request under way may be the only record that it left.
        before, self._under_way = self._under_way, len(self.session.table.exchanges)
        may_wait = (
            event["decision"] == "deny" and self._under_way >= before and "probe" not in event
        )
        for log in self._logs:
            if log is self._own:
                log.record(event, None, may_wait)
            else:
                log.record(logged, self._label, may_wait)
        if self._allowance:
            self._allowance.spend(event)
        if self._count:
            self._count(event)
        if self.tell and event["decision"] == "deny":
            self.tell("refusal", event)

    def wait(self) -> float:
        """Seconds until it may add to the logs again."""
        return self._allowance.wait() if self._allowance else 0.0

    def fault(self) -> str | None:
        """Why no further request may leave: the logs must have room for all that are under way."""
        session = self.session
        requests = 0 if session.verdicts.probing else len(session.table.exchanges) + 1
        for log in self._logs:
            if fault := log.fault(requests * self._longest):
                return fault
        self._under_way = requests
        return None

    def hand_over(self) -> None:
        self._catch_up()
        self.session.hand_over()

    def flush(self) -> None:
        self._catch_up()
        for log in self._logs:
            log.flush()

    def close(self) -> str:
        """The closing hash of the chain in the run's log. Raises OSError if that is incomplete."""
        if self not in ATTACHED:
            return ""
        ATTACHED.remove(self)
        for watcher in self._watchers:
            watcher.close()
        self.was_cut = self.session.verdicts.is_cut
        self.session.close()
        self._standing = self._allowance = None  # They may be the next link's from now on.
        return self._own.close() if self._own else ""

    def _address_for(self, name: str) -> str | None:
        address = self.session.names.address_for(name)
        if address and self._standing:
            self._standing.add_name(name)
        return address

    def _rest(self, seconds: float, news: bool) -> None:
        if self not in ATTACHED:
            return
        self.session.rest(seconds)
        if news:
            spent = over(self.bounded.limits, "log", "what this sandbox logs in an hour", 429)
            reason = f"{spent.reason}, so its requests are slowed"
            self.session.verdicts.refuse("limit", reason, {}, violation=False)

    def _catch_up(self) -> None:
        """The kernel answers a stray packet by itself, so its sender can be ahead of us."""
        for watcher in self._watchers:
            watcher.catch_up()
