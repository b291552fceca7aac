"""The user's terminal, joined to a pty in the sandbox.

The command never has the real terminal, so it can neither type into it nor leave it changed.
What it prints passes through `sequences`.
"""

import fcntl
import os
import re
import select
import stat
import struct
import termios
import threading
import time
import tty
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from sandbox_runner.cli.sequences import Sequences
from sandbox_runner.host.streams import LINE, ready, ready_before, write_all

_CHUNK = 1 << 14
_IFLAG, _OFLAG, _LFLAG, _CC = 0, 1, 3, 6
_LOOK_AGAIN = 0.1  # Seconds between looks at a keyboard that is not ours to read.
_SUSPEND_KEYS = (b"\x1a", b"[122;5u", b"[27;5;122~")  # Ctrl-Z: plain, kitty's, xterm's.
_SUSPEND_WINDOW = 5.0  # Seconds for which that key explains a stop.
_SET_MODES = re.compile(rb"\x1b\[\?([0-9;]{1,60})([hl])")
_ALTERNATE, _PASTE = {b"47", b"1047", b"1049"}, b"2004"


class Terminal:
    def __init__(self, streams: Sequence[int], overhear: Callable[[bytes], None]) -> None:
        """`streams` are those of 0, 1 and 2 that are terminals."""
        self._keyboard = 0 in streams
        self._screen = next((fd for fd in streams if fd), 0)
        # In a pipeline the terminal is shared, perhaps with a pager, so its modes are left alone.
        self._exclusive = self._keyboard and 1 in streams
        self._saved = termios.tcgetattr(streams[0])
        self._fd, self._overhear = streams[0], overhear
        self._typed_at = -_SUSPEND_WINDOW
        self._stop = os.eventfd(0)
        self._master: int | None = None
        self._threads: list[threading.Thread] = []
        self._modes_lock = threading.Lock()
        self._drawing, self._reading = threading.Lock(), threading.Lock()
        self.sequences = Sequences()
        self._tail = b""  # A sequence may come in two pieces.
        self.raw = self.interrupt_was_typed = self.alternate = self._pastes = False

    def describe(self) -> dict[str, Any]:
        """What init needs to make a pty like this one."""
        keys = [key if isinstance(key, int) else key[0] for key in self._saved[_CC]]
        modes: list[Any] = [*self._saved[:_CC], keys]
        if not self._exclusive:  # The real terminal echoes, and translates line ends.
            modes[_LFLAG] &= ~termios.ECHO
            modes[_OFLAG] &= ~termios.OPOST
        return {"modes": modes, "size": self.size()}

    def size(self, narrower: bool = False) -> str:
        try:
            size = fcntl.ioctl(self._fd, termios.TIOCGWINSZ, bytes(8))
        except OSError:
            return bytes(8).hex()  # Hung up.
        rows, columns, *pixels = struct.unpack("4H", size)
        return struct.pack("4H", rows, abs(columns - narrower), *pixels).hex()

    def attach(self, master: int) -> None:
        self._master = master
        os.set_blocking(master, False)
        self.take()
        for copy in [self._show, self._type] if self._keyboard else [self._show]:
            self._threads.append(threading.Thread(target=copy, args=(master,), daemon=True))
            self._threads[-1].start()

    def take(self) -> None:
        """Pass every key to the sandbox, if this job has the terminal to itself."""
        with self._modes_lock:
            if self._exclusive and not self.raw and self._in_foreground():
                with suppress(termios.error):  # Hung up.
                    self._saved = termios.tcgetattr(0)
                    tty.setraw(0, termios.TCSADRAIN)
                    self.raw = True

    def give_back(self) -> None:
        with self._modes_lock:
            if self.raw:
                self.raw = False
                with suppress(termios.error):
                    # Flushing drops the terminal's answers to any queries that the command
                    # printed, which the user's shell would read as typing.
                    termios.tcsetattr(0, termios.TCSAFLUSH, self._saved)

    def full_screen(self) -> bool:
        """Whether the command has the alternate screen, or reads keys one by one."""
        if self._master is None or self.alternate:
            return self.alternate
        try:
            return not termios.tcgetattr(self._master)[_LFLAG] & termios.ICANON
        except termios.error:  # Under another kernel we have a socket, and see only the output.
            return self._pastes

    def say(self, data: bytes) -> None:
        """Write a message of ours to stderr, once it would not land inside a program's screen."""
        while os.isatty(2):
            with self._drawing:
                if not self.full_screen():
                    write_all(2, data.replace(b"\n", b"\r\n") if self.raw else data)
                    return
            time.sleep(_LOOK_AGAIN)
        write_all(2, data)

    def can_ask(self) -> bool:
        """Whether all that the command shows passes through us. A pipe may lead to the screen."""
        mode = os.fstat(2).st_mode
        self.take()
        return self.raw and self._in_foreground() and (stat.S_ISCHR(mode) or stat.S_ISREG(mode))

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Hold the command's output and keep the keys from it. Neither gets the other's input."""
        with self._drawing, self._reading:
            self._discard_input()
            try:
                yield
            finally:
                self._discard_input()

    def _discard_input(self) -> None:
        with suppress(termios.error):
            termios.tcflush(0, termios.TCIFLUSH)

    def suspend_was_typed(self) -> bool:
        """A command must not be able to halt its supervisor by stopping itself."""
        return time.monotonic() - self._typed_at < _SUSPEND_WINDOW

    def is_ours(self) -> bool:
        """Whether the terminal itself would send its signals to our process group."""
        with suppress(OSError):
            return os.tcgetpgrp(0) == os.getpgrp()
        return False

    def catch_up(self, seconds: float) -> None:
        """Once the sandbox is gone: wait for its last output."""
        for thread in self._threads[:1]:
            thread.join(seconds)

    def finish(self) -> None:
        """Call once the sandbox is gone: shows the last output, and restores the modes."""
        os.eventfd_write(self._stop, 1)
        for thread in self._threads:
            thread.join()
        with self._drawing:
            if self.alternate:  # It was killed there, and our last words would go with that screen.
                with suppress(OSError):
                    write_all(self._screen, b"\x18\x1b[?1049l\x1b[?25h")
            self.give_back()
            os.close(self._stop)
            if self._master is not None:
                os.close(self._master)
            self._master, self.alternate = None, False

    def _show(self, master: int) -> None:
        while True:
            found = ready({master: select.POLLIN, self._stop: select.POLLIN})
            try:
                data = os.read(master, _CHUNK)
            except BlockingIOError:
                if self._stop in found:
                    return
                continue
            except OSError:
                return  # EIO: the other side is closed, and all its output has been read.
            if not data:
                return
            # After a hang-up keep reading, or the command would block in a write.
            with self._drawing, suppress(OSError):
                self._follow(data := self.sequences.passed(data))
                write_all(self._screen, data)

    def _follow(self, data: bytes) -> None:
        data = self._tail + data
        for numbers, letter in _SET_MODES.findall(data):
            if not _ALTERNATE.isdisjoint(modes := numbers.split(b";")):
                self.alternate = letter == b"h"
            if _PASTE in modes:
                self._pastes = letter == b"h"
        self._tail = data[-LINE:]
        self._overhear(data)

    def _type(self, master: int) -> None:
        with suppress(OSError, termios.error):
            while ready_before(self._stop, 0, select.POLLIN):
                if not self._may_read():
                    ready({self._stop: select.POLLIN}, _LOOK_AGAIN)
                    continue
                with self._reading:
                    if not ready({0: select.POLLIN}, 0):
                        continue  # It was the answer to a question of ours.
                    data = os.read(0, _CHUNK)
                if not data and not self._exclusive:
                    termios.tcgetattr(0)  # Fails on a hang-up. Otherwise this was Ctrl-D.
                    data = self._saved[_CC][termios.VEOF]
                if not data:
                    return
                if any(key in data for key in _SUSPEND_KEYS):
                    self._typed_at = time.monotonic()
                self.interrupt_was_typed |= self.raw and self._saved[_CC][termios.VINTR] in data
                while data and ready_before(self._stop, master, select.POLLOUT):
                    data = data[os.write(master, data) :]

    def _may_read(self) -> bool:
        if not self._in_foreground():
            return False
        if self._exclusive:
            self.take()  # `fg` sends no signal to a job that is already running.
            return True
        return bool(termios.tcgetattr(0)[_LFLAG] & termios.ICANON)  # Else a pager is reading keys.

    def _in_foreground(self) -> bool:
        try:
            return os.tcgetpgrp(0) == os.getpgrp()
        except OSError:
            return True  # Not our controlling terminal, so job control does not apply.
