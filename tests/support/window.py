"""A terminal window for a scripted user: read what it shows, and type.

with Window(user, *user.command("claude")) as window:
    window.say("Fix the tests")     # to a full-screen program
    window.say_yes()                # to a question, or to `sandbox-gateway widen`
"""

import codecs
import fcntl
import os
import re
import select
import struct
import termios
import threading

CODE = r"Type (\d{4}) and Enter"
_CONTROLS = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\a\x1b]*(\a|\x1b\\)|[()]?.)|\s")
# What a full-screen program asks of its terminal before it draws: the cursor's place, and its kind.
_ANSWERS = {"\x1b[6n": "\x1b[1;1R", "\x1b[c": "\x1b[?62c"}
_PATIENCE = 60


class Window:
    """`process` leads its session. `shown` is all that was written to it, which is always read."""

    def __init__(self, user, *argv, size=(24, 100), **options):
        self.master, self.slave = os.openpty()
        self.resize(*size)
        self.modes = termios.tcgetattr(self.slave)
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self.slave)
        self.process = user.popen(["setsid", "--ctty", *argv], **streams | options)
        self.shown, self._matched, self._typed = "", 0, 0
        self._grew, self._closing = threading.Condition(), os.eventfd(0)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def resize(self, rows, columns):
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def type(self, text):
        self._typed = len(self.shown)
        os.write(self.master, text.encode())

    def expect(self, pattern):
        """The first match after the last one."""
        search = re.compile(pattern).search
        found = self._wait(lambda: search(self.shown, self._matched), pattern)
        self._matched = found.end()
        return found

    def expect_drawn(self, text):
        """Since the last key. Spaces do not count: programs move the cursor in their place."""
        wanted = _CONTROLS.sub("", text)
        self._wait(lambda: wanted in _CONTROLS.sub("", self.shown[self._typed :]), text)

    def say(self, line):
        """Enter comes apart from the text, or the two would count as one paste."""
        self.type(f"\x1b[200~{line}\x1b[201~")
        self.expect_drawn(line)
        self.type("\r")

    def say_yes(self):
        self.type(self.expect(CODE)[1] + "\r")

    def close(self):
        os.eventfd_write(self._closing, 1)
        self._reader.join()
        for fd in (self.master, self.slave, self._closing):
            os.close(fd)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _read(self):
        decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        while self._closing not in select.select([self.master, self._closing], [], [])[0]:
            text = decode(os.read(self.master, 1 << 16))
            for question, answer in _ANSWERS.items():
                os.write(self.master, answer.encode() * text.count(question))
            with self._grew:
                self.shown += text
                self._grew.notify_all()

    def _wait(self, condition, wanted):
        with self._grew:
            found = self._grew.wait_for(condition, _PATIENCE)
        assert found, f"no {wanted!r} in: {self._last_words()}"
        return found

    def _last_words(self):
        return " ".join(_CONTROLS.sub(" ", self.shown).split())[-2500:]
