"""Run one command for the Python API: feed it, collect its output, and time it out."""

import fcntl
import os
import select
import signal
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from io import FileIO
from typing import Any, NamedTuple

from sandbox_gateway.link.wire import Message
from sandbox_runner.host.streams import pipe, ready
from sandbox_runner.run.commands import Request, Stream
from sandbox_runner.run.supervisor import Supervisor

_CHUNK = 1 << 16
_KILL_SECONDS = 30  # A command that outlasts its kill by this long takes the sandbox with it.

Cancel = socket.socket  # Once it is readable, the command is killed.


class Sink:
    """Keeps the first `limit` bytes of a stream. `listener` is given all of it."""

    def __init__(self, limit: int, listener: Callable[[bytes], object] | None = None) -> None:
        self.kept = bytearray()
        self.truncated = False
        self._limit, self._listener = max(limit, 0), listener

    def add(self, data: bytes) -> None:
        room = self._limit - len(self.kept)
        self.kept += data[:room]
        self.truncated |= len(data) > room
        if self._listener:
            self._listener(data)


class Capture(NamedTuple):
    answer: Message | None  # None if the sandbox ended first.
    timed_out: bool


def capture(
    supervisor: Supervisor,
    data: bytes | None,
    sinks: tuple[Sink, Sink],
    timeout: float | None,
    cancel: Cancel | None,
    fields: dict[str, Any],
) -> Capture:
    with ExitStack() as stack:
        pipes = stack.enter_context(closing(_Pipes(supervisor)))
        with ExitStack() as theirs:
            stdio = pipes.open(data, sinks, theirs)
            command = stack.enter_context(supervisor.spawn(stdio, **fields))
        try:
            finished = pipes.pump(command, timeout, cancel)
        finally:
            if command.answer is None:
                _kill(supervisor, command)
        pipes.drain()
        return Capture(command.answer, not finished)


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

    def close(self) -> None:
        if self._writer:
            self._writer.close()
        for fd in self._readers:  # A background job has it, and must not get SIGPIPE.
            self._supervisor.monitor.discard(fd)

    def open(self, data: bytes | None, sinks: tuple[Sink, Sink], theirs: ExitStack) -> list[Stream]:
        stdio: list[Stream] = ["null"]
        if data is not None:
            reader, writer = pipe()
            self._writer = FileIO(writer, "w")
            theirs.callback(os.close, reader)
            os.set_blocking(writer, False)
            stdio, self._unsent = [reader], memoryview(data)
        for sink in sinks:
            reader, writer = pipe()
            theirs.callback(os.close, writer)
            os.set_blocking(reader, False)
            self._readers[reader] = sink
            stdio.append(writer)
        return stdio

    def pump(self, command: Request, timeout: float | None, cancel: Cancel | None) -> bool:
        """Carry data until the command is done (True), or out of time or cancelled (False)."""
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
                return True
            if (left is not None and left <= 0) or (cancel and cancel.fileno() in found):
                return False

    def drain(self) -> None:
        """Take what is in the pipes now. Background jobs may keep them open, and keep writing."""
        for fd in list(self._readers):
            if self._read(fd, fcntl.fcntl(fd, fcntl.F_GETPIPE_SZ)):
                self._read(fd, _CHUNK)  # Usually the end.

    def _read(self, fd: int, size: int) -> bool:
        try:
            data = os.read(fd, size)
        except BlockingIOError:
            return False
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
