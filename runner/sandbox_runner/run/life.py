"""A run: one sandbox, or one after another if the policy rebuilds."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from sandbox_gateway.link.client import LinkError
from sandbox_runner.errors import SandboxError
from sandbox_runner.plan import heal
from sandbox_runner.run.launch import Launch
from sandbox_runner.run.supervisor import Supervisor

if TYPE_CHECKING:
    from sandbox_policy.sealed import Policy
    from sandbox_runner.run.monitor import Listeners
    from sandbox_runner.run.outcome import Outcome
    from sandbox_runner.workspace.snapshot import Snapshot
    from sandbox_runner.workspace.tree import Tree


class Options(NamedTuple):
    gateway: str | None = None
    audit_log: str | None = None
    keep_log: bool = False  # With no `audit_log`, keep one if something was refused.
    protect: Sequence[str] = ()  # The caller's own files, which the sandbox must not see.
    base: Snapshot | None = None
    # With any of the rest, the command works on a copy.
    throwaway: bool = False
    patch: BinaryIO | None = None
    review: Callable[[Tree], list[str]] | None = None


class Run:
    """Call `build`, `hand_over` and `end`, again while `may_rebuild`, and always `close`."""

    def __init__(self, policy: Policy, options: Options, tell: Listeners, outcome: Outcome) -> None:
        self._policy, self._options, self._tell, self._outcome = policy, options, tell, outcome
        self._supervisor = Supervisor(policy, tell)
        self._deadline: float | None = None

    def build(self, launch: Launch | None = None) -> Supervisor:
        """Make a sandbox and probe it. `launch` is a head start that the caller has made."""
        policy, options, outcome = self._policy, self._options, self._outcome
        if self._deadline is not None:
            outcome.rebuilds += 1
            self._tell.say(f"rebuilding ({outcome.rebuilds} of {heal.MAX_REBUILDS})")
            self._supervisor = Supervisor(policy, self._tell)
        asked = options.throwaway or options.patch or options.review
        with self._closed_on_error():
            self._supervisor.build(
                launch or Launch(options.gateway, policy),
                audit_log=options.audit_log,
                copy_on_write=bool(asked) or heal.copy_on_write(policy),
                protect=options.protect,
                base=options.base,
            )
            outcome.sandbox = self._supervisor.run.id
            for notice in () if outcome.rebuilds else self._supervisor.notices():
                self._tell.say(notice)
        return self._supervisor

    def hand_over(self) -> None:
        """The time limit starts at the first hand-over, and covers every rebuild."""
        if self._deadline is None:
            self._deadline = time.monotonic() + self._policy.process.limits.time
        with self._closed_on_error():
            self._supervisor.hand_over(self._deadline)

    def may_rebuild(self) -> bool:
        cause = self._supervisor.monitor.violation
        if not cause or self._outcome.rebuilds >= heal.MAX_REBUILDS:
            return False
        return heal.response(self._policy, cause) == "rebuild"

    def end(self) -> None:
        monitor, tree, outcome = self._supervisor.monitor, self._supervisor.tree, self._outcome
        with closing(self):
            monitor.stop()
            outcome.limits = monitor.caps_hit
            outcome.refused += monitor.refused
            outcome.gateway_lost |= monitor.gateway_lost
            if monitor.ending and monitor.ending.evidence:
                outcome.evidence = monitor.ending.evidence
            left_behind = [] if self._options.throwaway else tree.report()
            for sentence in (*monitor.caps_hit, *left_behind):
                self._tell.say(sentence)
            self._keep_log()
            # What a quarantined sandbox changed is in its evidence.
            if self._supervisor.handed_over and not (monitor.violation or self._options.throwaway):
                for sentence in self._settle_changes(tree):
                    self._tell.say(sentence)

    def close(self) -> None:
        """Free everything. Here, and only here, a live run lets go of its copy."""
        self._supervisor.close()

    def _keep_log(self) -> None:
        log, monitor = self._supervisor.log, self._supervisor.monitor
        path = None if log.temporary else log.path
        if log.temporary and self._options.keep_log and monitor.refused:
            try:
                path = log.keep()
            except OSError as error:
                self._tell.say(f"cannot keep this run's audit log: {error}")
        if path:
            self._outcome.audit_log, self._outcome.audit_hash = path, monitor.audit_hash or None
        self._tell.log_closed(path, monitor.audit_hash)

    def _settle_changes(self, tree: Tree) -> Iterator[str]:
        """Give a copy's changes to whoever is to have them, and say what became of them."""
        options = self._options
        if options.patch:
            from sandbox_runner.workspace.patch import write_patch

            yield from write_patch(tree, options.patch)
        if options.review:
            yield from options.review(tree)
        elif not options.patch and heal.copy_on_write(self._policy):
            from sandbox_runner.workspace.apply import apply

            yield from apply(tree)

    @contextmanager
    def _closed_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.close()
            if isinstance(error, LinkError):
                raise SandboxError(error.cause, error.fix) from None
            if isinstance(error, OSError):
                raise SandboxError(str(error)) from error
            raise
