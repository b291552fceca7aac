"""Run one command for the Python API: feed it, collect its output, and time it out."""

import errno
import fcntl
import os
import select
import signal
import socket
import time
from collections.abc import Callable
from contextlib import closing
from io import FileIO
from typing import Any, Literal, NamedTuple

from sandbox_gateway.link.wire import Message
from sandbox_runner.host.streams import pipe, ready
from sandbox_runner.run.commands import Request, Stream
from sandbox_runner.run.supervisor import Supervisor

_CHUNK = 1 << 16
_TERMINAL_READS = 64  # A terminal gives 4 KiB at a time, and holds far less than this.
_KILL_SECONDS = 30  # A command that outlasts its kill by this long takes the sandbox with it.

Cancel = socket.socket  # Once it is readable, the command is killed.
Keep = Literal["start", "end"]
# Told of the command once it is asked for, with the end of its input, which it must close.
Live = Callable[[Request, int | None], None]
Input = bytes | memoryview | Live | None


class Sink:
    """Keeps `limit` bytes of a stream, its first or its last. `listener` is given all of it."""

    def __init__(
        self, limit: int, listener: Callable[[bytes], object] | None = None, keep: Keep = "start"
    ) -> None:
        if keep not in ("start", "end"):
            raise ValueError('keep must be "start" or "end"')
        self.kept = bytearray()
        self.truncated = False
        self._limit, self._listener, self._keep = max(limit, 0), listener, keep

    def add(self, data: bytes) -> None:
        excess = max(len(self.kept) + len(data) - self._limit, 0)
        self.truncated |= excess > 0
        if self._keep == "start":
            self.kept += data[: len(data) - excess]
        else:
            self.kept += data
            del self.kept[:excess]
        if self._listener:
            self._listener(data)


class Capture(NamedTuple):
    answer: Message | None  # None if the sandbox ended first.
    timed_out: bool
    seconds: float


def capture(
    supervisor: Supervisor,
    data: Input,
    sinks: tuple[Sink, Sink],
    timeout: float | None,
    cancel: Cancel | None,
    fields: dict[str, Any],
) -> Capture:
    began = time.monotonic()
    with closing(_Pipes(supervisor)) as pipes:
        on_terminal = "terminal" in fields
        theirs: list[int] = []
        try:
            stdio: list[Stream] = ["pty"] * 3 if on_terminal else pipes.open(data, sinks, theirs)
            command = supervisor.spawn(stdio, **fields)
        finally:
            for fd in theirs:
                os.close(fd)
        with command:
            try:
                if on_terminal:
                    pipes.take_terminal(command, sinks[0])
                if callable(data):
                    data(command, pipes.give_up_input())
                pipes.pump(command, timeout, cancel)
            finally:
                if command.answer is None:
                    _kill(supervisor, command)
            seconds = time.monotonic() - began
            pipes.drain()
            return Capture(command.answer, pipes.timed_out, seconds)


def _kill(supervisor: Supervisor, command: Request) -> None:
    command.signal(signal.SIGKILL, "tree")
    try:
        command.wait(_KILL_SECONDS)
    except TimeoutError:
        supervisor.monitor.fail("a command could not be killed, so its sandbox was")


class _Pipes:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._readers: dict[int, Sink] = {}
        self._writer: FileIO | None = None
        self._unsent = memoryview(b"")
        self._terminal: int | None = None
        self.timed_out = False

    def close(self) -> None:
        if self._writer:
            self._writer.close()
        for fd in self._readers:
            if fd == self._terminal:
                os.close(fd)
            else:  # A background job has it, and must not get SIGPIPE.
                self._supervisor.monitor.discard(fd)

    def open(self, data: Input, sinks: tuple[Sink, Sink], theirs: list[int]) -> list[Stream]:
        stdio: list[Stream] = ["null"]
        if data is not None:
            reader, writer = pipe()
            self._writer = FileIO(writer, "w")
            theirs.append(reader)
            os.set_blocking(writer, False)
            stdio, self._unsent = [reader], memoryview(b"" if callable(data) else data)
        for sink in sinks:
            reader, writer = pipe()
            theirs.append(writer)
            os.set_blocking(reader, False)
            self._readers[reader] = sink
            stdio.append(writer)
        return stdio

    def take_terminal(self, command: Request, sink: Sink) -> None:
        command.poll()
        if (master := command.fd) is not None:  # Or the answer says why there is none.
            os.set_blocking(master, False)
            self._terminal, self._readers[master] = master, sink
            self._writer = FileIO(os.dup(master), "w")

    def give_up_input(self) -> int | None:
        writer, self._writer = self._writer, None
        if writer is None:
            return None
        with writer:
            return os.dup(writer.fileno())

    def pump(self, command: Request, timeout: float | None, cancel: Cancel | None) -> None:
        """Carry data until the command is done, out of time or cancelled."""
        deadline = None if timeout is None else time.monotonic() + timeout
        always = [command.fileno(), *([cancel.fileno()] if cancel else [])]
        while True:
            wanted = dict.fromkeys([*always, *self._readers], select.POLLIN)
            if self._writer and not self._writer.closed:
                wanted[self._writer.fileno()] = select.POLLOUT
            left = None if deadline is None else deadline - time.monotonic()
            found = ready(wanted, left)
            if self._writer and select.POLLOUT in map(wanted.get, found):
                self._feed(self._writer)
            for fd in found.keys() & self._readers.keys():
                self._read(fd, _CHUNK)
            if command.fileno() in found and command.poll() == "done":
                return
            self.timed_out = left is not None and left <= 0
            if self.timed_out or (cancel and cancel.fileno() in found):
                return

    def drain(self) -> None:
        """Take what is in the pipes now. Background jobs may keep them open, and keep writing."""
        for fd in list(self._readers):
            if fd == self._terminal:
                for _ in range(_TERMINAL_READS):
                    if not self._read(fd, _CHUNK):
                        break
            elif self._read(fd, fcntl.fcntl(fd, fcntl.F_GETPIPE_SZ)):
                self._read(fd, _CHUNK)  # Usually the end.

    def _read(self, fd: int, size: int) -> bool:
        try:
            data = os.read(fd, size)
        except BlockingIOError:
            return False
        except OSError as error:
            if error.errno not in (errno.EIO, errno.ECONNRESET):  # How a terminal ends.
                raise
            data = b""
        if data:
            self._readers[fd].add(data)
        else:
            del self._readers[fd]
            os.close(fd)
        return bool(data)

    def _feed(self, writer: FileIO) -> None:
        try:
            self._unsent = self._unsent[writer.write(self._unsent[:_CHUNK]) or 0 :]
        except BrokenPipeError:
            self._unsent = memoryview(b"")
        if not self._unsent:
            writer.close()
