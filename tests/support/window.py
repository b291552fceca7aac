"""A terminal window for a scripted user.

with Window(user, *user.command("claude")) as window:
    window.say_yes()        # to a question, or to `sandbox-gateway widen`
"""

import fcntl
import os
import re
import select
import struct
import termios
import time

CODE = r"Type (\d{4}) and Enter"


class Window:
    """`shown` is all that was written to it."""

    def __init__(self, user, *argv, **options):
        self.master, self.slave = os.openpty()
        self.resize(24, 100)
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self.slave)
        self.process = user.popen(["setsid", "--ctty", *argv], **streams | options)
        self.shown, self._read = "", 0

    def resize(self, rows, columns):
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def type(self, text):
        os.write(self.master, text.encode())

    def expect(self, pattern):
        deadline = time.monotonic() + 60
        while not (found := re.compile(pattern).search(self.shown, self._read)):
            left = max(deadline - time.monotonic(), 0)
            assert select.select([self.master], [], [], left)[0], (pattern, self.shown[-3000:])
            self.shown += os.read(self.master, 65536).decode(errors="replace")
        self._read = found.end()
        return found

    def say_yes(self):
        self.type(self.expect(CODE)[1] + "\r")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        os.close(self.master)
        os.close(self.slave)
