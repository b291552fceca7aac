"""A program on a terminal of its own, as a user would have it: read what it shows, and type."""

import contextlib
import fcntl
import os
import re
import struct
import termios
import threading

from support.sandbox import wait_for

_CONTROLS = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\a\x1b]*(\a|\x1b\\)|[()]?.)|\s")
# What a full-screen program asks of its terminal before it draws: the cursor's place, and its kind.
_ANSWERS = {b"\x1b[6n": b"\x1b[1;1R", b"\x1b[c": b"\x1b[?62c"}


class Screen(contextlib.AbstractContextManager):
    def __init__(self, user, *argv, **options):
        self._ours, theirs = os.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 50, 160, 0, 0))
        os.fchown(theirs, user.uid, -1)
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        self.child = user.popen(["setsid", "--ctty", *argv], **streams, **options)
        os.close(theirs)
        self.shown, self._read_from = b"", 0
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with contextlib.suppress(OSError):
            while data := os.read(self._ours, 1 << 16):
                self.shown += data
                for question, answer in _ANSWERS.items():
                    os.write(self._ours, answer * data.count(question))

    def has(self, text):
        """Since the last key. Spaces do not count: programs move the cursor in their place."""
        shown = self.shown[self._read_from :].decode(errors="replace")
        return _CONTROLS.sub("", text) in _CONTROLS.sub("", shown)

    def wait(self, text, seconds=120):
        try:
            wait_for(lambda: self.has(text) or not self._reader.is_alive(), seconds=seconds)
        finally:
            tail = _CONTROLS.sub(" ", self.shown.decode(errors="replace"))
            assert self.has(text), f"no {text!r} in: {' '.join(tail.split())[-2500:]}"

    def type(self, keys):
        self._read_from = len(self.shown)
        os.write(self._ours, keys.encode())

    def say(self, line):
        """Enter comes apart from the text, or the two would count as one paste."""
        self.type(f"\x1b[200~{line}\x1b[201~")
        self.wait(line)
        self.type("\r")

    def __exit__(self, *_):
        if self.child.poll() is None:
            self.child.terminate()
        self.child.wait(60)
        self._reader.join(10)
        os.close(self._ours)
