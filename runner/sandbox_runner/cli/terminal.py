"""The user's terminal, joined to a pty in the sandbox.

The command never has the real terminal, so it can neither type into it nor leave it changed.
"""

import fcntl
import os
import select
import termios
import threading
import time
import tty
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from sandbox_runner.host.streams import ready, ready_before, write_all

_CHUNK = 1 << 14
_IFLAG, _OFLAG, _LFLAG, _CC = 0, 1, 3, 6
_LOOK_AGAIN = 0.1  # Seconds between looks at a keyboard that is not ours to read.
_SUSPEND_KEYS = (b"\x1a", b"[122;5u", b"[27;5;122~")  # Ctrl-Z: plain, kitty's, xterm's.
_SUSPEND_WINDOW = 5.0  # Seconds for which that key explains a stop.


class Terminal:
    def __init__(self, streams: Sequence[int]) -> None:
        """`streams` are those of 0, 1 and 2 that are terminals."""
        self._keyboard = 0 in streams
        self._screen = next((fd for fd in streams if fd), 0)
        # In a pipeline the terminal is shared, perhaps with a pager, so its modes are left alone.
        self._exclusive = self._keyboard and 1 in streams
        self._saved = termios.tcgetattr(streams[0])
        self._fd = streams[0]
        self._typed_at = -_SUSPEND_WINDOW
        self._stop = os.eventfd(0)
        self._master: int | None = None
        self._threads: list[threading.Thread] = []
        self._modes_lock = threading.Lock()
        self.raw = self.interrupt_was_typed = False

    def describe(self) -> dict[str, Any]:
        """What init needs to make a pty like this one."""
        keys = [key if isinstance(key, int) else key[0] for key in self._saved[_CC]]
        modes: list[Any] = [*self._saved[:_CC], keys]
        if not self._exclusive:  # The real terminal echoes, and translates line ends.
            modes[_LFLAG] &= ~termios.ECHO
            modes[_OFLAG] &= ~termios.OPOST
        return {"modes": modes, "size": self.size()}

    def size(self) -> str:
        try:
            return fcntl.ioctl(self._fd, termios.TIOCGWINSZ, bytes(8)).hex()
        except OSError:
            return bytes(8).hex()  # Hung up.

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

    def suspend_was_typed(self) -> bool:
        """A command must not be able to halt its supervisor by stopping itself."""
        return time.monotonic() - self._typed_at < _SUSPEND_WINDOW

    def is_ours(self) -> bool:
        """Whether the terminal itself would send its signals to our process group."""
        with suppress(OSError):
            return os.tcgetpgrp(0) == os.getpgrp()
        return False

    def finish(self) -> None:
        """Call once the sandbox is gone: shows the last output, and restores the modes."""
        os.eventfd_write(self._stop, 1)
        for thread in self._threads:
            thread.join()
        self.give_back()
        os.close(self._stop)
        if self._master is not None:
            os.close(self._master)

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
            with suppress(OSError):  # Hung up. Keep reading, or the command would block in a write.
                write_all(self._screen, data)

    def _type(self, master: int) -> None:
        with suppress(OSError, termios.error):
            while ready_before(self._stop, 0, select.POLLIN):
                if not self._may_read():
                    ready({self._stop: select.POLLIN}, _LOOK_AGAIN)
                    continue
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
