"""This process's standard streams and signals, made ready to pass on to a command."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from sandbox_runner.host import streams
from sandbox_runner.run.commands import Stream, Whom

if TYPE_CHECKING:
    from sandbox_runner.cli.stdin import Input

# A terminal sends the first three to a whole job, and `kill` the others to one process.
FORWARDED: dict[int, Whom] = {
    signal.SIGINT: "group",
    signal.SIGQUIT: "group",
    signal.SIGHUP: "group",
    signal.SIGTERM: "process",
    signal.SIGUSR1: "process",
    signal.SIGUSR2: "process",
    signal.SIGALRM: "process",
}
_HANDLED = (signal.SIGWINCH, signal.SIGCONT, signal.SIGTSTP)


class Stdio:
    def __init__(self, overhear: Callable[[bytes], None]) -> None:
        self.terminals = [fd for fd in range(3) if os.isatty(fd)]
        self._overhear = overhear
        self._input: Input | None = None
        self.outputs: list[streams.Output] = []

    @contextmanager
    def inner(self) -> Iterator[list[Stream]]:
        """The command's three streams, which are closed here once they have been sent."""
        stdio: list[Stream] = ["pty"] * 3
        if 0 not in self.terminals and os.path.samestat(os.fstat(0), os.stat(os.devnull)):
            stdio[0] = "null"  # Tools such as ripgrep would take a pipe for input to search.
        elif 0 not in self.terminals:
            from sandbox_runner.cli.stdin import Input  # noqa: PLC0415

            self._input = Input(0)
            stdio[0] = self._input.inner
        for fd in (1, 2):
            if fd in self.terminals:
                continue
            # After `2>&1`, one pipe keeps the two streams in order.
            if not (fd == 2 and self.outputs and os.path.sameopenfile(1, 2)):
                self.outputs.append(streams.Output(fd, self._overhear))
            stdio[fd] = self.outputs[-1].inner
        try:
            yield stdio
        finally:
            for fd in {each for each in stdio if isinstance(each, int)}:
                os.close(fd)

    def finish(self) -> OSError | None:
        """Wait for the last output. Return what kept any of it from being written."""
        if self._input:
            self._input.finish()
        for output in self.outputs:
            output.finish()
        return next((output.failure for output in self.outputs if output.failure), None)


@contextmanager
def signals() -> Iterator[int]:
    """Yield a descriptor from which each signal is read as a byte, whichever thread got it."""
    reader, writer = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    # What the caller ignores, as nohup does, stays ignored.
    numbers = [n for n in (*FORWARDED, *_HANDLED) if signal.getsignal(n) != signal.SIG_IGN]
    before = {number: signal.signal(number, lambda *_: None) for number in numbers}
    try:
        yield reader
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(-1)
        os.close(reader)
        os.close(writer)
