"""Run one command as if it were `sandbox-run` itself: its streams, terminal and signals."""

import os
import select
import signal
from collections.abc import Sequence
from typing import TYPE_CHECKING

from sandbox_gateway.link.wire import Message
from sandbox_runner.cli.messages import Console
from sandbox_runner.cli.stdio import FORWARDED, Stdio, signals
from sandbox_runner.host import streams
from sandbox_runner.plan.exits import exit_code
from sandbox_runner.run.commands import Request, Whom
from sandbox_runner.run.supervisor import Supervisor

if TYPE_CHECKING:
    from sandbox_runner.cli.question import Questions
    from sandbox_runner.cli.refused.symptoms import Symptoms
    from sandbox_runner.cli.refused.writes import RefusedWrites
    from sandbox_runner.cli.terminal import Terminal


class Foreground:
    def __init__(self, supervisor: Supervisor, console: Console) -> None:
        self._supervisor, self._console = supervisor, console
        self._terminal: Terminal | None = None
        self._questions: Questions | None = None
        self._stdio = Stdio(self._overhear)
        self._writes: RefusedWrites | None = None
        self._symptoms: Symptoms | None = None
        policy = supervisor.policy
        if policy.network.rules or policy.network.tunnels or policy.inference.backends:
            from sandbox_runner.cli.refused import symptoms  # noqa: PLC0415

            self._symptoms = symptoms.Symptoms(policy)
        self._interrupted = False
        self.output_failure: OSError | None = None

    def run(self, argv: Sequence[str]) -> Message | None:
        """Run the command, then stop the sandbox. Return init's answer, if it came to one."""
        self._console.remember = self._remember
        self._supervisor.monitor.last_words = self._catch_up
        try:
            with signals() as caught, self._start(argv) as command:
                self._attend(command, caught)
                if command.answer:
                    self._supervisor.monitor.outcome = {"status": exit_code(command.answer)}
        finally:
            self._supervisor.monitor.stop()
            self._drain()
        return command.answer

    def interrupt(self) -> Whom | None:
        """Whom the user's Ctrl-C is owed to, if there was one. A command cannot feign it."""
        if self._terminal and self._terminal.interrupt_was_typed:
            # The key came as a byte, so the script that runs us has had no signal.
            return "group" if self._terminal.is_ours() else "process"
        return "process" if self._interrupted else None

    def _start(self, argv: Sequence[str]) -> Request:
        if terminals := self._stdio.terminals:
            from sandbox_runner.cli.question import Questions  # noqa: PLC0415
            from sandbox_runner.cli.terminal import Terminal  # noqa: PLC0415

            self._terminal = Terminal(terminals, self._overhear)
            self._terminal.sequences.clipboard = self._supervisor.policy.process.clipboard
            self._questions = Questions(
                self._terminal, self._supervisor.monitor, self._console.note
            )
            self._console.write, self._console.asks = self._terminal.say, self._questions.add
        with self._stdio.inner() as stdio:
            described = self._terminal.describe() if self._terminal else None
            tree = self._supervisor.tree  # With a policy's `project`, the user may stand below it.
            cwd = os.getcwd() if tree.cwd == tree.policy.workdir else None
            return self._supervisor.spawn(stdio, cwd, argv=list(argv), terminal=described)

    def _attend(self, command: Request, caught: int) -> None:
        terminal = self._terminal
        sources = [caught, command.fileno(), *([self._questions.wake] if self._questions else [])]
        while True:
            found = streams.ready(dict.fromkeys(sources, select.POLLIN))
            if self._questions and found.keys() == {self._questions.wake}:
                self._questions.put(caught, command.init)
            for number in os.read(caught, 64) if caught in found else b"":
                self._interrupted |= number == signal.SIGINT
                if number in FORWARDED:
                    command.signal(number, FORWARDED[number])
                elif number == signal.SIGTSTP:
                    self._suspend()
                elif terminal:
                    terminal.take()
                    command.init.tell({"op": "resize", "size": terminal.size()})
            if command.fileno() not in found:
                continue
            news = command.poll()
            if news == "done":
                return
            if terminal and news == "started" and command.fd is not None:
                terminal.attach(command.fd)
            elif terminal and news == "stopped":
                if terminal.suspend_was_typed():
                    self._suspend()
                command.signal(signal.SIGCONT, "group")

    def _suspend(self) -> None:
        """Stop as a job of the user's shell. Nothing runs inside while nobody is watching it."""
        with self._supervisor.monitor.frozen():
            if self._terminal:
                self._terminal.give_back()
            handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTSTP)
            signal.signal(signal.SIGTSTP, handler)
            if self._terminal:
                self._terminal.take()

    def _remember(self, audit_log: str) -> str | None:
        from sandbox_runner.host.last_runs import record  # noqa: PLC0415

        return record(self._supervisor.run.id, self._supervisor.policy, audit_log)

    def _overhear(self, output: bytes) -> None:
        for hint in self._symptoms.hints(output) if self._symptoms else ():
            self._console.note(hint)
        if b"ead-only file system" in output or b"resource busy" in output:
            from sandbox_runner.cli.refused.writes import RefusedWrites  # noqa: PLC0415

            self._writes = self._writes or RefusedWrites(self._supervisor.tree)
            self._supervisor.monitor.hear(self._writes.events(output))

    def _catch_up(self) -> None:
        """Not for long: whoever reads our output must not hold up the log's close."""
        for output in self._stdio.outputs:
            output.finish(0.5)
        if self._terminal:
            self._terminal.catch_up(0.5)

    def _drain(self) -> None:
        if self._terminal:
            self._terminal.finish()
            if notice := self._terminal.sequences.notice:
                self._console.note(notice)
        if self._questions:
            self._questions.close()
        self.output_failure = self._stdio.finish()
