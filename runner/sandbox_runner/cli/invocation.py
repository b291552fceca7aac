"""What `sandbox-run` does with its arguments, from reading the policy to its last message."""

from __future__ import annotations

import gc
import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, BinaryIO

from sandbox_gateway.link.client import LinkError
from sandbox_policy.errors import PolicyError
from sandbox_runner.cli.foreground import Foreground
from sandbox_runner.cli.messages import Console
from sandbox_runner.errors import SandboxError
from sandbox_runner.host.checklist import report
from sandbox_runner.plan import heal
from sandbox_runner.run.launch import Launch
from sandbox_runner.run.monitor import Listeners
from sandbox_runner.run.outcome import Outcome, Reason, cannot_start, start_failure
from sandbox_runner.run.outputs import open_output
from sandbox_runner.run.supervisor import Supervisor

if TYPE_CHECKING:
    import argparse

    from sandbox_policy.sealed import Policy


class Invocation:
    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self._console = Console()
        self._outcome = Outcome()
        self._began = time.monotonic()
        self._patch: BinaryIO | None = None
        self._input_start: int | None = None

    def run(self, launch: Launch, wait_for_policy: Callable[[], Policy]) -> int:
        args, outcome = self._args, self._outcome
        policy = result = None
        with self._reported(), closing(launch):
            try:
                policy = wait_for_policy()
            finally:
                # Opened now: once the command has run, its name may lead anywhere.
                result = open_output(args.result_json, policy) if args.result_json else None
            outcome.policy = policy.digest
            with open_output(args.patch_out, policy) if args.patch_out else nullcontext() as patch:
                self._patch = patch
                with suppress(OSError):
                    self._input_start = os.lseek(0, 0, os.SEEK_CUR)
                while self._attempt(policy, launch):
                    launch = self._start_again(policy)
        if result:
            outcome.refused = self._console.refused
            outcome.seconds = round(time.monotonic() - self._began, 3)
            with self._reported(), result:
                result.write(outcome.as_json().encode())
        self._console.flush()
        return outcome.exit_code

    @contextmanager
    def _reported(self) -> Iterator[None]:
        try:
            yield
        except (LinkError, OSError, PolicyError, SandboxError) as error:
            self._end("failed", str(error))

    def _attempt(self, policy: Policy, launch: Launch) -> bool:
        """Build a sandbox and use it. Return whether to do that once more."""
        args, console = self._args, self._console
        used = time.monotonic() - self._began if self._outcome.rebuilds else 0.0
        supervisor = Supervisor(policy, Listeners(console.note, console.refusal))
        try:
            results = supervisor.build(
                launch,
                audit_log=args.audit_log and os.path.abspath(args.audit_log),
                copy_on_write=bool(args.review or args.patch_out),
                protect=map(os.path.abspath, filter(None, (args.result_json, args.patch_out))),
            )
            gc.freeze()
            gc.enable()
            self._outcome.sandbox = supervisor.run.id
            for notice in supervisor.notices() if not self._outcome.rebuilds else ():
                console.note(notice)
            console.flush()
            if args.verify:
                self._print_checklist(results, policy)
            else:
                supervisor.hand_over(results, used)
                self._run_command(supervisor)
            supervisor.monitor.stop()
            self._sum_up(supervisor)
            if cause := supervisor.monitor.violation:
                return heal.should_rebuild(policy, cause, self._outcome.rebuilds)
            if not args.verify:
                self._settle_changes(supervisor)
            return False
        finally:
            supervisor.close()

    def _start_again(self, policy: Policy) -> Launch:
        self._outcome.rebuilds += 1
        self._console.say(f"rebuilding ({self._outcome.rebuilds} of {heal.MAX_REBUILDS})")
        if self._input_start is not None:
            os.lseek(0, self._input_start, os.SEEK_SET)
        return Launch(self._args.gateway, policy)

    def _print_checklist(self, results: list[report.Result], policy: Policy) -> None:
        as_json = self._args.json
        print(report.as_json(results, policy.digest) if as_json else report.as_text(results))
        if all(result.passed for result in results):
            self._outcome.end("verified")
        else:
            self._outcome.end("failed", "the escape checklist failed")

    def _run_command(self, supervisor: Supervisor) -> None:
        argv = [os.fsencode(word).decode(errors="surrogateescape") for word in self._args.command]
        foreground = Foreground(supervisor, self._console)
        answer = foreground.run(argv)
        if ending := supervisor.monitor.ending:
            self._outcome.evidence = ending.evidence
            self._end(ending.reason, ending.message)
        elif answer is None:
            self._end("failed", "the sandbox ended before its command did")
        elif "errno" in answer:
            self._end(start_failure(answer), cannot_start(argv[0], answer, supervisor.tree))
        elif failure := foreground.output_failure:
            self._end("failed", f"cannot write the command's output: {failure.strerror}")
        else:
            self._outcome.end_with(answer["status"])

    def _sum_up(self, supervisor: Supervisor) -> None:
        console, outcome, log = self._console, self._outcome, supervisor.log
        outcome.limits, outcome.gateway_lost = (
            supervisor.monitor.caps_hit,
            supervisor.monitor.gateway_lost,
        )
        tree = supervisor.tree
        hints = tree.hints() if outcome.status else []
        for sentence in (*supervisor.monitor.caps_hit, *hints, *tree.report()):
            console.note(sentence)
        outcome.audit_log = None if log.temporary else log.path
        if log.temporary and supervisor.monitor.violations:
            try:
                outcome.audit_log = log.keep()
            except OSError as error:
                console.say(f"cannot keep this run's audit log: {error}")
        console.sum_up(outcome.audit_log, supervisor.policy.source)
        if outcome.audit_log and supervisor.monitor.audit_hash:
            outcome.audit_hash = supervisor.monitor.audit_hash
            console.say(
                f"audit log {outcome.audit_log} closed with hash {supervisor.monitor.audit_hash}"
            )

    def _settle_changes(self, supervisor: Supervisor) -> None:
        """Of a run that worked on a copy. Doing nothing drops them."""
        tree, sentences = supervisor.tree, []
        if self._patch:
            from sandbox_runner.workspace.patch import write_patch

            sentences += write_patch(tree, self._patch)
        if self._args.review:
            from sandbox_runner.workspace.review import review

            self._console.flush()
            sentences += review(tree)
        elif not self._patch and heal.copy_on_write(tree.policy):
            from sandbox_runner.workspace.apply import apply

            sentences += apply(tree)
        for sentence in sentences:
            self._console.note(sentence)

    def _end(self, reason: Reason, message: str) -> None:
        self._outcome.end(reason, message)
        self._console.say(message.removeprefix("sandbox-run: "))
