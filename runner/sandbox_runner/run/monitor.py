"""Watch a live sandbox, answer what happens in it, and take it down.

One thread watches init, the gateway, the runtime, the masks and the clock, and the same thread
ends the sandbox. So a violation or the time limit ends one that no caller is attending to.
"""

import collections
import os
import select
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Literal, NamedTuple

from sandbox_gateway.link.client import Link, LinkError
from sandbox_gateway.link.events import Event, Kind
from sandbox_runner.errors import SandboxError
from sandbox_runner.host.limits import describe
from sandbox_runner.host.streams import ready
from sandbox_runner.plan import heal
from sandbox_runner.run.commands import Init
from sandbox_runner.run.log import RunLog
from sandbox_runner.runtimes.interface import Boundary, Plan

if TYPE_CHECKING:
    from sandbox_runner.run.relink import Relink

_RECENT = 1000

_Source = Callable[[], Iterable[Event]]


class Ending(NamedTuple):
    """Why a sandbox was ended before its caller was done with it."""

    reason: Literal["time-limit", "quarantined", "stopped", "failed"]
    message: str
    violation: Event | None = None
    evidence: str | None = None


class Listeners(NamedTuple):
    """All but `log_closed` are called on the watching thread, so they must not block."""

    say: Callable[[str], None]
    refusal: Callable[[Event], None] = lambda event: None
    log_closed: Callable[[str | None, str], None] = lambda kept_at, closing_hash: None
    asks: Callable[[Event], bool] = lambda request: False  # Whether it will put the question.


class Monitor:
    def __init__(
        self, plan: Plan, boundary: Boundary, init: Init, link: Link, log: RunLog, tell: Listeners
    ) -> None:
        self.ending: Ending | None = None
        self.asked_to_end: Ending | None = None  # It counts however the sandbox then ends.
        self.until_end = ExitStack()  # Closed as soon as the sandbox is gone.
        self.caps_hit: dict[str, int] = {}
        self.audit_hash = ""
        self.gateway_lost = False
        self.refused = 0
        self.outcome: Event = {}  # What the caller adds to the `end` event.
        self.last_words: Callable[[], None] = lambda: None  # Waits for what is still to `hear`.
        self._heard: collections.deque[Event] = collections.deque()
        self._plan, self._boundary, self._init, self._link = plan, boundary, init, link
        self._log, self._tell = log, tell
        self._recent: collections.deque[Event] = collections.deque(maxlen=_RECENT)
        self._denials = 0
        self._relink: Relink | None = None
        self._deadline: float | None = None
        self._handed_over_at = 0.0
        self._stopping = self._evidence_tried = False
        self._lock = threading.RLock()  # Over the link, the log and the boundary.
        self._unheard: set[int] = set()
        self._wake = os.eventfd(0)
        self._sources: dict[int, _Source] = {
            self._wake: self._woken,
            init.fileno(): self._from_init,
            link.fileno(): self._from_gateway,
            **boundary.watch(),
            **plan.tree.watch(),
        }
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    @property
    def violation(self) -> Event | None:
        """The event for which the sandbox was quarantined."""
        return self.ending.violation if self.ending else None

    def record(self, event: Event) -> None:
        with self._live():
            self._log.record(event)

    def hear(self, events: Iterable[Event]) -> None:
        """Like `record`, for a thread that must not wait."""
        self._heard.extend(events)
        os.eventfd_write(self._wake, 1)

    def hand_over(self, deadline: float, opening: Iterable[Event]) -> None:
        """From now on refusals are the command's, and it lives until `deadline` (monotonic)."""
        with self._live():
            self._link.hand_over()
            self._boundary.hand_over()
            for event in opening:
                self._log.record(event)
            self._handed_over_at = time.time()
            self._deadline = deadline
        os.eventfd_write(self._wake, 1)

    def settle(self) -> None:
        """Return once all that has happened is in the log, and any response to it is complete."""
        with self._lock:
            if not (self._stopping or self.ending):
                self._serve(self._flush_gateway)
                self._serve(self._new_caps)
        if self.ending:
            self.stop()

    def mark(self) -> tuple[int, int]:
        return self._log.position(), self._denials

    def events_since(self, mark: tuple[int, int]) -> list[Event]:
        """From the log. If that cannot be read back, only the recent refusals."""
        if (events := self._log.since(mark[0])) is not None:
            return events
        with self._lock:
            count = self._denials - mark[1]
            return list(self._recent)[-count:] if count else []

    def discard(self, pipe: int) -> None:
        """Read a pipe to its end and close it, for a writer that nobody is listening to."""

        def drop() -> list[Event]:
            with suppress(BlockingIOError):
                if not os.read(pipe, 1 << 16):
                    self._unheard.remove(pipe)
                    os.close(pipe)
                    raise EOFError
            return []

        self._unheard.add(pipe)
        self.watch(pipe, drop)

    def watch(self, fd: int, source: _Source) -> None:
        with self._lock:
            self._sources[fd] = source
        os.eventfd_write(self._wake, 1)

    @contextmanager
    def frozen(self) -> Iterator[None]:
        with self._lock:
            if self._stopping or self.ending:
                yield
                return
            try:
                self._boundary.freeze()
                yield
            finally:
                self._boundary.thaw()

    def fail(self, message: str) -> None:
        with self._lock:
            self._end(Ending("failed", message))
        self.stop()

    def stop(self) -> None:
        """End the sandbox, close its log, and wait for both."""
        with self._lock:
            if not self._stopping:
                self._stopping = True
                os.eventfd_write(self._wake, 1)
        self._thread.join()

    def close(self) -> None:
        self.stop()
        for fd in (self._wake, *self._unheard):
            os.close(fd)
        self._link.close()

    @contextmanager
    def _live(self) -> Iterator[None]:
        with self._lock:
            if self.ending or self._stopping:
                raise SandboxError(self.ending.message if self.ending else "the sandbox has ended")
            yield

    # The rest runs on the watching thread, or under the lock.

    def _watch(self) -> None:
        try:
            while not (self._stopping or self.ending):
                left = None if self._deadline is None else self._deadline - time.monotonic()
                self._serve_ready(left)
                if left is not None and left <= 0:
                    sentence = describe("time", self._plan.policy.process.limits)
                    self._end(Ending("time-limit", sentence))
            self._serve_ready(0)
        except Exception as error:  # Nothing may run unwatched.
            self._end(Ending("failed", f"the supervisor failed: {error!r}"))
        finally:
            with self._lock:
                self._stopping, self.ending = True, self.ending or self.asked_to_end
                self._take_down()

    def _serve_ready(self, seconds: float | None) -> None:
        sources = self._sources.copy()
        found = ready(dict.fromkeys(sources, select.POLLIN), seconds)
        with self._lock:
            for fd in found:
                # A new link may have taken the number since.
                if self._sources.get(fd) == sources[fd] and not self.ending:
                    if not self._serve(sources[fd]):
                        del self._sources[fd]

    def _serve(self, source: _Source) -> bool:
        """Record and answer the events of one source. False if it has no more to give."""
        try:
            for event in map(self._link.under_ceiling, source()):
                self._log.record(event)
                self._respond(event)
                if not event.get("probe"):
                    self._log.require_room()
        except EOFError:
            return False
        except SandboxError as error:
            self._end(Ending("failed", str(error)))
        return True

    def _woken(self) -> list[Event]:
        os.eventfd_read(self._wake)
        return self._take_heard()

    def _take_heard(self) -> list[Event]:
        return [self._heard.popleft() for _ in range(len(self._heard))]

    def _from_init(self) -> list[Event]:
        try:
            return self._init.receive()
        except EOFError:
            raise SandboxError("the sandbox's init has ended") from None

    def _from_gateway(self) -> list[Event]:
        """The gateway has logged its events itself, so none is returned."""
        with self._gateway():
            for event in self._link.refusals():
                self._respond(event)
        for request in self._link.waiting():
            if not self._tell.asks(request):
                self._tell.say(ask_elsewhere(request))
        if self.gateway_lost:
            raise EOFError
        return []

    def _flush_gateway(self) -> list[Event]:
        if not self.gateway_lost:
            with self._gateway():
                self._link.flush()
        return self._from_gateway()

    @contextmanager
    def _gateway(self) -> Iterator[None]:
        try:
            yield
        except LinkError as error:
            if not self.gateway_lost:
                self.gateway_lost = True
                self._link.hang_up()
                self._lose(error)

    def _lose(self, error: LinkError) -> None:
        if self._link.can_relink and self._handed_over_at:
            from sandbox_runner.run.relink import Relink  # noqa: PLC0415

            self._relink = Relink(self._link, self._log)
            self._sources[self._relink.done] = self._link_again
            os.eventfd_write(self._wake, 1)
            self._tell.say(f"{error.cause}, so the sandbox has no network until it is back")
        else:
            self._link.let_go()
            self._tell.say(f"{error.cause}, so the sandbox has lost its network")
        self._note("gateway", "deny", error.cause, {"domain": "network"})

    def _link_again(self) -> list[Event]:
        assert self._relink
        if self._stopping:
            return []
        try:
            link = self._relink.take()
        except LinkError as error:
            self._link.let_go()
            self._tell.say(f"the sandbox has lost its network for good: {error.cause}")
            self._tell.say(f"fix: {error.fix}")
            self._note("gateway", "deny", error.cause, {"domain": "network"})
            return []
        finally:
            self._drop_relink()
        self._sources.pop(self._link.fileno(), None)
        self._link.close()
        self._link, self.gateway_lost = link, False
        self._sources[link.fileno()] = self._from_gateway
        self._note("gateway", "allow", "linked again", {"domain": "network"})
        with self._gateway():
            link.hand_over()
            self._tell.say("the sandbox is linked to its gateway again")
        self._serve(self._from_gateway)
        return []

    def _drop_relink(self) -> None:
        if relink := self._relink:
            self._relink = None
            self._sources.pop(relink.done, None)
            relink.close()

    def _respond(self, event: Event) -> None:
        if event.get("decision") != "deny" or event.get("probe"):
            return
        self._recent.append(event)
        self._denials += 1
        self.refused += heal.is_refusal(event)
        if heal.response(self._plan.policy, event) != "log" and not self.violation:
            self.ending = Ending("quarantined", str(event.get("reason")), event)  # Outranks others.
            with self._gateway():
                self._link.cut()
            with suppress(OSError, SandboxError):  # It is about to be destroyed in any case.
                self._boundary.freeze()
        self._tell.refusal(event)

    def _end(self, ending: Ending) -> None:
        self.ending = self.ending or ending

    def _note(
        self, kind: Kind, decision: Literal["allow", "deny"], reason: str, more: Event | None = None
    ) -> None:
        self._log.record(_event(kind, decision, reason) | (more or {}))

    def _take_down(self) -> None:
        """Every step is tried, whatever became of the one before."""
        steps = (
            self._record_caps,
            self._save_evidence,
            self._boundary.destroy,
            self.until_end.close,
            self._save_evidence,  # A background job may have offended in its last moment.
            self._close_log,
        )
        for step in steps:
            try:
                step()
            except Exception as error:
                known = isinstance(error, SandboxError)
                text = str(error) if known else f"while ending the sandbox: {error!r}"
                for line in text.splitlines() if self.ending else ():
                    self._tell.say(line)
                self._end(Ending("failed", text))
        self._init.close()

    def _new_caps(self) -> list[Event]:
        """An event for each cap that has been reached for the first time, or has killed again."""
        hit = dict(self._boundary.caps_hit())
        limits = self._plan.policy.process.limits
        if self._plan.tree.disk_is_full() if limits.disk else self._init.scratch_full:
            hit[describe("disk" if limits.disk else "scratch", limits)] = 1
        new = [sentence for sentence in hit if hit[sentence] > self.caps_hit.get(sentence, 0)]
        self.caps_hit |= hit
        return [_event("limit", "deny", sentence) for sentence in new]

    def _record_caps(self) -> None:
        for event in self._new_caps():
            self._log.record(event)

    def _save_evidence(self) -> None:
        self._serve(self._flush_gateway)  # A command can exit faster than news of its violation.
        ending = self.ending
        if not ending or not ending.violation or self._evidence_tried:
            return
        from sandbox_runner.run.quarantine import quarantine  # noqa: PLC0415

        self._evidence_tried = True
        self._serve(self._flush_gateway)
        events = self.events_since((self._log.start, 0))
        started = self._handed_over_at
        evidence = quarantine(self._plan, self._boundary, ending.violation, events, started=started)
        self.ending = ending._replace(message=evidence.message(), evidence=evidence.path)
        self._log.record(evidence.event())

    def _close_log(self) -> None:
        self.last_words()
        self._serve(self._take_heard)
        gateway_hash = ""
        if not self.gateway_lost:
            with self._gateway():
                gateway_hash = self._link.detach()
        self._drop_relink()
        if self.ending and self.ending.reason == "time-limit":
            self._note("limit", "deny", self.ending.message)
        self._note("end", "allow", self.ending.reason if self.ending else "finished", self.outcome)
        self.audit_hash = self._log.seal(gateway_hash)


def ask_elsewhere(request: Event) -> str:
    what = f"{request['method']} {request['url'][:200]}"
    return f"{what} waits for your answer: run `sandbox-gateway approvals` in another terminal"


def _event(kind: Kind, decision: Literal["allow", "deny"], reason: str) -> Event:
    return {"domain": "process", "decision": decision, "kind": kind, "reason": reason}
