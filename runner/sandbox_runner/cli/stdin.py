"""Standard input that is a file, a pipe or a socket. `host.streams` says why it is copied."""

import fcntl
import os
import select
import stat
import sys
import termios
import threading
from contextlib import suppress

from sandbox_runner import linux
from sandbox_runner.host.streams import closed, pipe, ready, ready_before

_CHUNK = 1 << 16
_SPLICE_F_NONBLOCK = 2


class Input:
    """Copies `source` to the reader of `inner`, and leaves what the command did not read.

    So `while read line; do sandbox-run ...; done` sees every line. A file is wound back. A pipe
    cannot be, so its first page is only lent, and is taken once the command has read all of it.
    """

    def __init__(self, source: int) -> None:
        self._source = source
        self._reader, self._writer = pipe()
        self.inner = os.dup(self._reader)
        self._stop = os.eventfd(0)
        self._lent = 0  # Bytes in our pipe that are still in the source too.
        self._sent = 0
        self._in_hand = 0  # Bytes taken from the source and not yet in our pipe.
        self._thread = threading.Thread(target=self._copy, daemon=True)
        self._thread.start()

    def finish(self) -> None:
        os.eventfd_write(self._stop, 1)
        self._thread.join()
        waiting = fcntl.ioctl(self._reader, termios.FIONREAD, bytes(4))
        unread = int.from_bytes(waiting, sys.byteorder)
        os.close(self._reader)
        os.close(self._stop)
        if self._lent > unread and ready({self._source: select.POLLIN}, 0):
            os.read(self._source, self._lent - unread)
        elif stat.S_ISREG(os.fstat(self._source).st_mode):
            os.lseek(self._source, -min(unread, self._sent) - self._in_hand, os.SEEK_CUR)

    def _copy(self) -> None:
        with closed(self._writer), suppress(EOFError, OSError):  # Either ends the command's input.
            os.set_blocking(self._writer, False)
            if stat.S_ISFIFO(os.fstat(self._source).st_mode):
                self._lend()
            while True:
                self._await(self._source, select.POLLIN)
                data = os.read(self._source, _CHUNK)
                if not data:
                    return
                while data:
                    self._in_hand = len(data)
                    self._await(self._writer, select.POLLOUT)
                    written = os.write(self._writer, data)
                    self._sent += written
                    data = data[written:]
                self._in_hand = 0

    def _lend(self) -> None:
        page = os.sysconf("SC_PAGE_SIZE")
        fcntl.fcntl(self._writer, fcntl.F_SETPIPE_SZ, page)  # Now writable means empty.
        self._await(self._source, select.POLLIN)
        self._lent = linux.call("tee", self._source, self._writer, page, _SPLICE_F_NONBLOCK)
        self._await(self._writer, select.POLLOUT)
        os.read(self._source, self._lent)
        self._lent = 0
        with suppress(PermissionError):  # The user's pipe pages are used up: it is only slower.
            fcntl.fcntl(self._writer, fcntl.F_SETPIPE_SZ, _CHUNK)

    def _await(self, fd: int, event: int) -> None:
        if not ready_before(self._stop, fd, event):
            raise EOFError
