"""The handle of a command that runs while its caller does other things.

A thread of its own collects the output, so no order of calls can leave the command blocked.
"""

import os
import select
import signal
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from sandbox_runner.api.capture import Live, Sink
from sandbox_runner.api.result import Result
from sandbox_runner.host.streams import ready
from sandbox_runner.run.commands import Request

# Runs the command to its end. What that returns gives the result, on the thread that asks for it.
Work = Callable[[tuple[Sink, Sink], Live, socket.socket], Callable[[], Result]]
_END_OF_FILE = b"\x04"
_STALL_SECONDS = 0.05  # How often a blocked write looks whether it is still wanted.


def window(columns: int, rows: int) -> str:
    """A terminal's size, as init takes it."""
    if not (0 < columns < 1 << 16 and 0 < rows < 1 << 16):
        raise ValueError("a terminal has from 1 to 65,535 columns and rows")
    return struct.pack("HHHH", rows, columns, 0, 0).hex()


class _Unread(Sink):
    def __init__(self, limit: int, news: threading.Condition) -> None:
        super().__init__(limit, keep="end")
        self._news = news

    def add(self, data: bytes) -> None:
        with self._news:
            super().add(data)
            self._news.notify_all()


class Process:
    """Made by `Sandbox.spawn`. Any thread may call it. Leaving its `with` block kills it."""

    def __init__(self, work: Work, terminal: bool, max_output: int) -> None:
        self._terminal = terminal
        self._news, self._writing = threading.Condition(), threading.Lock()
        self._sinks = _Unread(max_output, self._news), _Unread(max_output, self._news)
        self._command: Request | None = None
        self._input: int | None = None
        self._done = False
        self._failure: BaseException | None = None
        self._result: Result | None = None
        cancel, self._trigger = socket.socketpair()
        threading.Thread(target=self._run, args=(work, cancel), daemon=True).start()
        self._until(lambda: bool(self._command), None)
        if not self._command:
            self.wait()  # Raises what kept it from starting.

    @property
    def running(self) -> bool:
        return not self._done

    @property
    def truncated(self) -> bool:
        """Whether more than `max_output` bytes lay unread, so that the oldest were dropped."""
        return any(sink.truncated for sink in self._sinks)

    def write(self, data: bytes | str) -> None:
        """Return once all is sent. Raise BrokenPipeError if the command takes no more."""
        self._write(data, threading.Event())

    def close_stdin(self) -> None:
        """On a terminal this types Ctrl-D, which ends the input only at the start of a line."""
        self._close_stdin(threading.Event())

    def read(self, timeout: float | None = None, *, stderr: bool = False) -> bytes:
        """All that is unread, once there is any; b"" after the end. It may raise TimeoutError."""
        sink = self._sinks[stderr]
        with self._news:
            self._until(lambda: bool(sink.kept), timeout)
            data = bytes(sink.kept)
            sink.kept.clear()
        return data

    def resize(self, columns: int, rows: int) -> None:
        if not self._terminal:
            raise ValueError("this command has no terminal; spawn it with terminal=True")
        size = window(columns, rows)
        if command := self._command:
            command.init.tell({"op": "resize", "id": command.number, "size": size})

    def signal(self, number: int) -> None:
        """Signal the command's process group, if it is still running."""
        if number not in signal.valid_signals():
            raise ValueError(f"{number!r} is not a signal")
        if command := self._command:
            command.signal(int(number), "group")

    def kill(self) -> None:
        """Kill the command and all that it started, if it is still running."""
        with self._news:
            self._trigger.close()

    def wait(self, timeout: float | None = None) -> Result:
        """The result, with the output that was unread. After TimeoutError the command goes on."""
        self._until(bool, timeout)
        if self._failure:
            raise self._failure
        self._result = self._result or self._conclude()
        return self._result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self._until(bool, None)

    def _run(self, work: Work, cancel: socket.socket) -> None:
        try:
            with cancel:
                self._conclude = work(self._sinks, self._started, cancel)
        except BaseException as error:
            self._failure = error
        self._close_input()
        with self._news:
            self._trigger.close()
            self._done = True
            self._news.notify_all()

    def _started(self, command: Request, writer: int | None) -> None:
        with self._news:
            self._command, self._input = command, writer
            self._news.notify_all()

    def _until(self, holds: Callable[[], bool], timeout: float | None) -> None:
        """Wait until `holds`, or the command is done."""
        with self._news:
            if not self._news.wait_for(lambda: self._done or holds(), timeout):
                raise TimeoutError(f"still running after {timeout} seconds")

    def _wake(self) -> None:
        with self._news:
            self._news.notify_all()

    def _write(self, data: bytes | str, abandoned: threading.Event) -> None:
        unsent = memoryview(data.encode() if isinstance(data, str) else data)
        while unsent and not abandoned.is_set():
            with self._writing:
                if (fd := self._input) is None:
                    raise BrokenPipeError("the command's input is closed")
                try:
                    unsent = unsent[os.write(fd, unsent) :]
                    continue
                except BlockingIOError:
                    pass
                except OSError as error:  # A terminal says EIO, and a guest's ECONNRESET.
                    raise BrokenPipeError("the command's input is closed") from error
            ready({fd: select.POLLOUT}, _STALL_SECONDS)

    def _close_stdin(self, abandoned: threading.Event) -> None:
        if self._terminal:
            with suppress(BrokenPipeError):
                self._write(_END_OF_FILE, abandoned)
        else:
            self._close_input()

    def _close_input(self) -> None:
        with self._writing:
            if self._input is not None:
                os.close(self._input)
            self._input = None
