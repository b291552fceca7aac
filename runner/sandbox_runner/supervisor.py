"""One sandbox, from its set-up to its end, whatever the runtime.

`build` reads in the order that things happen. After it, one thread watches the sandbox, the
gateway, the masks and the clock, and the same thread takes the sandbox down, so that a violation
or the time limit ends a sandbox that no caller is attending to.
"""

from __future__ import annotations

import collections
import os
import select
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from sandbox_gateway import link as links
from sandbox_runner import heal, rundir
from sandbox_runner.commands import Init, Request, Stream
from sandbox_runner.environment import environment, name_files
from sandbox_runner.errors import SandboxError
from sandbox_runner.filesystem.tree import prepare
from sandbox_runner.inside.later import Later
from sandbox_runner.journal import Journal
from sandbox_runner.outputs import refuse_planted_links
from sandbox_runner.probes import report
from sandbox_runner.probes.targets import targets
from sandbox_runner.process import limits
from sandbox_runner.publish import Publisher
from sandbox_runner.relay import ready
from sandbox_runner.runtime import Event, Plan

if TYPE_CHECKING:
    from sandbox_policy.sealed import Policy
    from sandbox_runner.filesystem.snapshot import Snapshot
    from sandbox_runner.launch import Launch

_CHECKLIST_SECONDS = 600  # The probes give up sooner. This is for an init that never answers.
_RECENT = 1000


class Ending(NamedTuple):
    """Why the supervisor ended a sandbox."""

    reason: Literal["time-limit", "quarantined", "failed"]
    message: str
    violation: Event | None = None
    evidence: str | None = None


@contextmanager
def _diagnosed() -> Iterator[None]:
    """If this host is what stopped a step, say which of its settings, and how to change it."""
    try:
        yield
    except SandboxError as error:
        from sandbox_runner.doctor import diagnose

        raise diagnose(error) from None


class Supervisor:
    """Call `build`, `hand_over`, any number of `spawn`, `stop`, and always `close`."""

    def __init__(
        self,
        policy: Policy,
        *,
        say: Callable[[str], None],
        on_refusal: Callable[[Event], None] = lambda event: None,
        seconds_used: float = 0.0,
    ) -> None:
        self.policy = policy
        self.ending: Ending | None = None
        self.caps_hit: list[str] = []
        self.audit_hash = ""
        self.gateway_lost = False
        self.violations = 0
        self._refusal_count = 0
        self._refusals: collections.deque[Event] = collections.deque(maxlen=_RECENT)
        self._say, self._on_refusal = say, on_refusal
        self._seconds_left = policy.process.limits.time - seconds_used
        self._deadline: float | None = None
        self._started_at = 0.0
        self._stopping = False
        self._thread: threading.Thread | None = None
        self._lock = threading.RLock()  # Over the link, the journal and the box.
        self._sources: dict[int, Callable[[], Iterable[Event]]] = {}
        self._unheard: set[int] = set()
        self._held = ExitStack()

    @property
    def violation(self) -> Event | None:
        """The event for which the sandbox was quarantined."""
        return self.ending.violation if self.ending else None

    def build(
        self,
        launch: Launch,
        *,
        audit_log: str | None = None,
        copy_on_write: bool = False,
        protect: Iterable[str] = (),
        base: Snapshot | None = None,
    ) -> list[report.Result]:
        """Make the sandbox, and run the escape checklist in it."""
        policy, held = self.policy, self._held
        held.callback(launch.close)
        self._link, self._box = link, box = launch.settle(policy)

        rundir.sweep(limits.release)
        self.run = rundir.RunDir()
        held.callback(self.run.remove)
        if audit_log:
            refuse_planted_links(audit_log, policy)
        self.journal = Journal(audit_log, self.run, policy.digest)
        held.callback(self.journal.close)
        self._publisher = Publisher(policy.network.publish)
        held.callback(self._publisher.close)

        listeners = links.listeners_for(policy)
        with _diagnosed():
            sockets = box.listen(listeners)
        try:
            by_listener = dict(zip(listeners, sockets, strict=True))
            link.attach(self.run.id, policy, by_listener, self.journal.fd)
        finally:
            for each in sockets:
                each.close()  # So that they end with the gateway, and clients fail at once.

        private = link.private_paths()
        self.tree = prepare(
            policy,
            protect=[*filter(None, [audit_log]), *protect, *private],
            copy_on_write=copy_on_write or heal.copy_on_write(policy),
            run_dir=self.run.path,
            snapshot=base,
        )
        held.callback(self.tree.close)
        held.callback(box.destroy)  # Before the tree and the directory that it stands on.

        with targets(policy, (links.EDGE_ADDRESS, links.PROXY_PORT), private) as chosen:
            attached = cache(link.attached)
            files = Later(lambda: {**name_files(), **attached().files})
            self._plan = Plan(policy, self.run, self.tree, files)
            with _diagnosed():
                self._init = Init(box.boot(self._plan))
            held.callback(self._init.close)
            self.env = environment(policy, self.tree, attached().env)
            self._wake = os.eventfd(0)
            held.callback(os.close, self._wake)
            self._thread = threading.Thread(target=self._supervise, daemon=True)
            self._thread.start()
            with self._init.ask({"op": "checklist", "targets": chosen}) as request:
                answer = request.wait(_CHECKLIST_SECONDS)
        with self._live():
            results = report.read_results(chosen, answer["results"] if answer else [])
            self.journal.record(report.event(results))
        return results

    def notices(self) -> list[str]:
        """What the user must be told at every start."""
        tunnels, weaker = self.policy.network.tunnels, (*self._box.weaker(), *self.tree.weaker)
        return [
            *(f"weaker on this host: {text}" for text in weaker),
            *self.tree.notices,
            *(f"tunnel to {host}:{port}: its traffic is not read" for host, port in tunnels),
        ]

    def hand_over(self, results: Sequence[report.Result]) -> None:
        report.require(results)
        with self._live():
            self._link.hand_over()
            self._box.hand_over()
            self.note("start", "allow", "sandbox handed over", runtime=self.policy.runtime)
            self._started_at = time.time()
            self._deadline = time.monotonic() + self._seconds_left
        os.eventfd_write(self._wake, 1)
        self._publisher.start(self._init)

    def spawn(
        self,
        stdio: Sequence[Stream],
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        **fields: Any,
    ) -> Request:
        assert self._deadline is not None, "no command runs before the hand-over"
        cwd = os.path.join(self.tree.cwd, cwd) if cwd else self.tree.cwd
        env = {**self.env, "PWD": os.path.normpath(cwd), **(env or {})}
        return self._init.spawn(stdio, cwd=cwd, env=env, **fields)

    def note(self, kind: str, decision: str, reason: str, **fields: object) -> None:
        event = {"domain": "process", "decision": decision, "kind": kind, "reason": reason}
        self.journal.record({**event, **fields})

    def settle(self) -> None:
        """Return once all that has happened is in the log, and any response to it is complete."""
        with self._lock:
            if not (self._stopping or self.ending):
                self._guarded(self._flush_gateway)
        if self.ending:
            self.stop()

    def mark(self) -> tuple[int, int]:
        return self.journal.position(), self._refusal_count

    def events_since(self, mark: tuple[int, int]) -> list[Event]:
        """From the log. If that cannot be read back, only the recent refusals."""
        events = self.journal.since(mark[0])
        if events is None:
            with self._lock:
                count = self._refusal_count - mark[1]
                return list(self._refusals)[-count:] if count else []
        return events

    def discard(self, pipe: int) -> None:
        """Read a pipe to its end and close it, for a writer that nobody is listening to."""

        def drop() -> list[Event]:
            with suppress(BlockingIOError):
                if not os.read(pipe, 1 << 16):
                    self._unheard.remove(pipe)
                    os.close(pipe)
                    raise EOFError
            return []

        with self._lock:
            self._unheard.add(pipe)
            self._sources[pipe] = drop
        os.eventfd_write(self._wake, 1)

    def fail(self, message: str) -> None:
        with self._lock:
            self._end(Ending("failed", message))
        self.stop()

    @contextmanager
    def frozen(self) -> Iterator[None]:
        with self._lock:
            if self._stopping or self.ending:
                yield
                return
            self._box.freeze()
            try:
                yield
            finally:
                self._box.thaw()

    def stop(self) -> None:
        """End the sandbox and close its log. The tree's changes can be read until `close`."""
        with self._lock:
            if self._thread and not self._stopping:
                self._stopping = True
                os.eventfd_write(self._wake, 1)
        if self._thread:
            self._thread.join()

    def close(self) -> None:
        self.stop()
        while self._unheard:
            os.close(self._unheard.pop())
        self._held.close()

    @contextmanager
    def _live(self) -> Iterator[None]:
        with self._lock:
            if self.ending:
                raise SandboxError(self.ending.message)
            yield

    # The rest runs on the supervising thread, or under the lock.

    def _supervise(self) -> None:
        sources = self._sources
        try:
            sources[self._init.fileno()] = self._from_init
            sources[self._link.fileno()] = self._from_gateway
            sources[self._wake] = self._woken
            sources.update({**self._box.watch(), **self.tree.watch()})
            while not (self._stopping or self.ending):
                left = None if self._deadline is None else self._deadline - time.monotonic()
                found = ready(dict.fromkeys(sources, select.POLLIN), left)
                with self._lock:
                    for fd in found:
                        if not self.ending and not self._guarded(sources[fd]):
                            del sources[fd]
                    if left is not None and left <= 0:
                        sentence = limits.describe("time", self.policy.process.limits)
                        self._end(Ending("time-limit", sentence))
        except Exception as error:  # Nothing may run unwatched.
            self._end(Ending("failed", f"the supervisor failed: {error!r}"))
        finally:
            with self._lock:
                self._stopping = True
                self._take_down()

    def _guarded(self, source: Callable[[], Iterable[Event]]) -> bool:
        """Record and answer the events of one source. False if it has no more to give."""
        try:
            for event in source():
                self.journal.record(event)
                self._respond(event)
        except EOFError:
            return False
        except SandboxError as error:
            self._end(Ending("failed", str(error)))
        return True

    def _woken(self) -> list[Event]:
        os.eventfd_read(self._wake)
        return []

    def _from_init(self) -> list[Event]:
        try:
            return self._init.receive()
        except EOFError:
            raise SandboxError("the sandbox's init has ended") from None

    def _from_gateway(self) -> list[Event]:
        """The gateway has logged its events itself, so none is returned."""
        if not self.gateway_lost:
            with self._gateway():
                while events := self._link.refusals():
                    for event in events:
                        self._respond(event)
            for held in self._link.waiting():
                self._say(
                    f"{held['method']} {held['url'][:200]} waits for your answer: "
                    "run `sandbox-gateway approvals` in another terminal"
                )
        if self.gateway_lost:
            raise EOFError
        return []

    def _flush_gateway(self) -> list[Event]:
        with self._gateway():
            self._link.flush()
        return self._from_gateway()

    @contextmanager
    def _gateway(self) -> Iterator[None]:
        try:
            yield
        except links.LinkError as error:
            if not self.gateway_lost:
                self.gateway_lost = True
                self._say(f"{error.cause}, so the sandbox has lost its network")
                self.note("gateway", "deny", error.cause, domain="network")

    def _respond(self, event: Event) -> None:
        if event.get("decision") != "deny" or event.get("probe"):
            return
        stops = heal.response(self.policy, event) != "log"
        if stops and not self.violation:
            self.ending = Ending("quarantined", str(event.get("reason")), event)  # Outranks others.
            with self._gateway():
                self._link.cut()
            self._box.freeze()
        self._refusals.append(event)
        self._refusal_count += 1
        self.violations += bool(event.get("violation"))
        self._on_refusal(event)

    def _end(self, ending: Ending) -> None:
        self.ending = self.ending or ending

    def _take_down(self) -> None:
        """Every step is tried, whatever became of the one before."""
        steps = (
            self._publisher.close,
            self._hear_gateway_out,  # A command may exit faster than news of its violation travels.
            self._read_caps,
            self._save_evidence,
            self._box.destroy,
            self._close_log,
        )
        for step in steps:
            try:
                step()
            except Exception as error:
                known = isinstance(error, SandboxError)
                text = str(error) if known else f"while ending the sandbox: {error!r}"
                if self.ending:
                    self._say(text)
                self._end(Ending("failed", text))
        self._init.close()

    def _hear_gateway_out(self) -> None:
        self._guarded(self._flush_gateway)

    def _read_caps(self) -> None:
        self.caps_hit = list(self._box.caps_hit())
        if self._init.scratch_full:
            self.caps_hit.append(limits.describe("scratch", self.policy.process.limits))

    def _save_evidence(self) -> None:
        if not (self.ending and self.ending.violation):
            return
        from sandbox_runner.heal.quarantine import quarantine

        self._guarded(self._flush_gateway)
        events = self.events_since((self.journal.start, 0))
        cause = self.ending.violation
        evidence = quarantine(self._plan, self._box, cause, events, started=self._started_at)
        self.ending = self.ending._replace(message=evidence.message(), evidence=evidence.path)
        self.journal.record(evidence.event())

    def _close_log(self) -> None:
        gateway_hash = ""
        with self._gateway():
            gateway_hash = self._link.detach()
            with suppress(links.LinkError):  # It may hang up now.
                for event in self._link.refusals():
                    self._on_refusal(event)
        for sentence in self.caps_hit:
            self.note("limit", "deny", sentence)
        if self.ending and self.ending.reason == "time-limit":
            self.note("limit", "deny", self.ending.message)
        self.note("end", "allow", self.ending.reason if self.ending else "finished")
        self.audit_hash = self.journal.seal(gateway_hash)
