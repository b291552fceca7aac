"""What `sandbox-run` does with its arguments, from reading the policy to its last message."""

import argparse
import gc
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import TYPE_CHECKING, BinaryIO

from sandbox_gateway.link.client import LinkError
from sandbox_policy.builtin import builtin_policy
from sandbox_policy.errors import PolicyError
from sandbox_policy.sealed import Policy
from sandbox_runner.cli.foreground import Foreground
from sandbox_runner.cli.messages import Console
from sandbox_runner.errors import SandboxError
from sandbox_runner.host.checklist import report
from sandbox_runner.run.choice import supervise
from sandbox_runner.run.commands import Whom
from sandbox_runner.run.launch import Launch
from sandbox_runner.run.outcome import Outcome, Reason
from sandbox_runner.run.supervisor import Options, Supervisor

if TYPE_CHECKING:
    from sandbox_runner.workspace.record import Workspace


class Invocation:
    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self._console = Console()
        self._outcome = Outcome()
        self._interrupt: Whom | None = None  # Who has yet to feel the user's Ctrl-C.

    def run(self, launch: Launch, wait_for_policy: Callable[[], Policy] | None) -> int:
        args, outcome, began = self._args, self._outcome, time.monotonic()
        policy = result = None
        with self._reported(), closing(launch), ExitStack() as stack:
            try:
                policy = wait_for_policy() if wait_for_policy else builtin_policy()
            finally:
                # Opened now: once the command has run, its name may lead anywhere.
                result = _open(args.result_json, policy)
            outcome.policy = policy.digest
            if os.environ.pop("SANDBOX_RUN_SEAL", policy.digest) != policy.digest:
                raise SandboxError("the policy is not the one that `widen` showed", "read it again")
            patch = _open(args.patch_out, policy)
            options = Options(
                gateway=args.gateway,
                audit_log=args.audit_log and os.path.abspath(args.audit_log),
                audit_key=args.audit_key and os.path.abspath(args.audit_key),
                keep_log=True,
                builtin=not args.policy,
                protect=[os.path.abspath(f) for f in (args.result_json, args.patch_out) if f],
                workspace=args.workspace,
                keep_ignored=args.keep_ignored,
                patch=patch and stack.enter_context(patch),
                review=self._review if args.review else None,
            )
            tell = self._console.listeners(policy.source)
            supervisor = supervise(policy, options, tell, outcome, args.ceiling)
            self._use(stack.enter_context(closing(supervisor)), launch)
        if result:
            outcome.seconds = round(time.monotonic() - began, 3)
            with self._reported(), result:
                result.write(outcome.as_json().encode())
        self._console.flush()
        if self._interrupt and outcome.reason == "signalled" and outcome.signal == signal.SIGINT:
            from sandbox_runner.cli.interrupt import die_of_interrupt  # noqa: PLC0415

            die_of_interrupt(whole_job=self._interrupt == "group")
        return outcome.exit_code

    @contextmanager
    def _reported(self) -> Iterator[None]:
        try:
            yield
        except (LinkError, OSError, PolicyError, SandboxError) as error:
            self._end("failed", str(error))

    def _use(self, supervisor: Supervisor, launch: Launch) -> None:
        supervisor.build(launch)
        gc.freeze()
        gc.enable()
        self._console.flush()
        if self._args.verify:
            self._print_checklist(supervisor.results, supervisor.policy)
            supervisor.end()
            return
        input_start = None
        with suppress(OSError):  # Only a file can be read again.
            input_start = os.lseek(0, 0, os.SEEK_CUR)
        while True:
            supervisor.hand_over(self._args.command)
            self._run_command(supervisor)
            supervisor.end()
            if not supervisor.may_rebuild():
                return
            if input_start is not None:
                os.lseek(0, input_start, os.SEEK_SET)
            supervisor.build()
            self._console.flush()

    def _print_checklist(self, results: list[report.Result], policy: Policy) -> None:
        from sandbox_runner.host.checklist import printed  # noqa: PLC0415

        as_json = self._args.json
        print(printed.as_json(results, policy.digest) if as_json else printed.as_text(results))
        if all(result.passed for result in results):
            self._outcome.end("verified")
        else:
            self._outcome.end("failed", "the escape checklist failed")

    def _run_command(self, supervisor: Supervisor) -> None:
        argv = [os.fsencode(word).decode(errors="surrogateescape") for word in self._args.command]
        flags = f"SANDBOX_FLAGS_{os.path.basename(argv[0]).upper()}"
        argv[1:1] = dict(supervisor.policy.process.values).get(flags, "").split()
        foreground = Foreground(supervisor, self._console)
        answer = foreground.run(argv)
        self._interrupt = foreground.interrupt()
        if ending := supervisor.monitor.ending:
            self._end(ending.reason, ending.message)
        elif answer is None:
            self._end("failed", "the sandbox ended before its command did")
        elif "errno" in answer:
            from sandbox_runner.run.unstarted import cannot_start, start_failure  # noqa: PLC0415

            self._end(start_failure(answer), cannot_start(argv[0], answer, supervisor.tree))
        elif failure := foreground.output_failure:
            self._end("failed", f"cannot write the command's output: {failure.strerror}")
        else:
            self._outcome.end_with(answer["status"])
        for hint in supervisor.tree.hints() if self._outcome.status else ():
            self._console.note(hint)

    def _review(self, workspace: "Workspace") -> list[str]:
        from sandbox_runner.workspace.review import review  # noqa: PLC0415

        self._console.flush()
        try:
            return review(workspace)
        except KeyboardInterrupt:
            self._outcome.end_with(-signal.SIGINT)
            self._interrupt = self._interrupt or "process"
            return ["interrupted"]

    def _end(self, reason: Reason, message: str) -> None:
        self._outcome.end(reason, message)
        self._console.say(message)


def _open(path: str | None, policy: Policy | None) -> BinaryIO | None:
    if not path:
        return None
    from sandbox_runner.run.outputs import open_output  # noqa: PLC0415

    return open_output(path, policy)
