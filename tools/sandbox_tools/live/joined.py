"""Run one more command in a live sandbox, with this process's streams, terminal and signals."""

import os
import select
import signal
import socket
from collections.abc import Sequence
from contextlib import suppress

from sandbox_gateway.link import wire
from sandbox_runner.cli.stdio import FORWARDED, Stdio, signals
from sandbox_runner.cli.terminal import Terminal
from sandbox_runner.errors import SandboxError
from sandbox_runner.host.streams import ready


def _ignore(output: bytes) -> None:
    """Only the run itself can turn what a command prints into a hint."""


class Joined:
    def __init__(self, run: socket.socket) -> None:
        self._run, self._stdio = run, Stdio(_ignore)
        terminals = self._stdio.terminals
        self.terminal = Terminal(terminals, _ignore) if terminals else None
        self.interrupted = False

    def run(self, argv: Sequence[str]) -> wire.Message:
        """Return the run's last answer."""
        try:
            with signals() as caught:
                self._start(argv)
                answer = self._attend(caught)
        except (ConnectionError, EOFError):
            raise SandboxError("the sandbox ended before this command did") from None
        finally:
            if self.terminal:
                self.terminal.finish()
            failure = self._stdio.finish()
        if failure:
            raise SandboxError(f"cannot write the command's output: {failure.strerror}")
        if answer["op"] == "error":
            raise SandboxError(answer["cause"], answer["fix"])
        return answer

    def _start(self, argv: Sequence[str]) -> None:
        with self._stdio.inner() as stdio:
            order = {
                "op": "exec",
                "argv": [os.fsencode(word).decode(errors="surrogateescape") for word in argv],
                "stdio": ["fd" if isinstance(each, int) else each for each in stdio],
                "terminal": self.terminal.describe() if self.terminal else None,
            }
            wire.send(self._run, order, [each for each in stdio if isinstance(each, int)])

    def _attend(self, caught: int) -> wire.Message:
        while True:
            found = ready(dict.fromkeys((caught, self._run.fileno()), select.POLLIN))
            for number in os.read(caught, 64) if caught in found else b"":
                with suppress(ConnectionError):  # The last answer is waiting to be read.
                    self._pass_on(number)
            if self._run.fileno() in found:
                answer, fds = wire.receive(self._run)
                if answer["op"] != "started" or not self.terminal:
                    return answer
                self.terminal.sequences.clipboard = answer.get("clipboard", False)
                self.terminal.attach(fds[0])

    def _pass_on(self, number: int) -> None:
        self.interrupted |= number == signal.SIGINT
        if number in FORWARDED:
            wire.send(self._run, {"op": "signal", "signal": number, "whom": FORWARDED[number]})
        elif self.terminal:
            self.terminal.take()
            wire.send(self._run, {"op": "resize", "size": self.terminal.size()})
