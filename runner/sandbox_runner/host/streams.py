"""Standard streams that are not terminals, copied through pipes of our own.

The caller's descriptors never enter the sandbox. With a file's, a command could change the file's
mode; with a socket's, connect it anew on the host's network; with a pipe's, open the other end and
write to a shell that reads its script from it.
"""

import fcntl
import os
import select
import stat
import sys
import termios
import threading

from sandbox_runner import linux

_CHUNK = 1 << 16
_SPLICE_F_NONBLOCK = 2


def pipe() -> tuple[int, int]:
    reader, writer = os.pipe()
    os.fchmod(reader, 0o666)  # Or /dev/stdout would not open for a sandbox with another uid.
    return reader, writer


def write_all(fd: int, data: bytes) -> None:
    """Write everything, even if another process has made the descriptor non-blocking."""
    while data:
        try:
            data = data[os.write(fd, data) :]
        except BlockingIOError:
            ready({fd: select.POLLOUT})


def ready(wanted: dict[int, int], seconds: float | None = None) -> dict[int, int]:
    """Wait for poll events. `select.select` fails on descriptors from 1024 up."""
    poll = select.poll()
    for fd, events in wanted.items():
        poll.register(fd, events)
    return dict(poll.poll(None if seconds is None else min(max(seconds, 0), 3600) * 1000))


class Output:
    """Copies what is written to `inner` to `target`, until every writer has gone."""

    def __init__(self, target: int) -> None:
        self.failure: OSError | None = None
        self._reader, self.inner = pipe()
        self._thread = threading.Thread(target=self._copy, args=(target,), daemon=True)
        self._thread.start()

    def finish(self) -> None:
        self._thread.join()

    def _copy(self, target: int) -> None:
        try:
            while data := os.read(self._reader, _CHUNK):
                write_all(target, data)
        except ConnectionError:
            pass  # Closing our end passes the broken pipe on.
        except OSError as error:
            self.failure = error
        finally:
            os.close(self._reader)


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
        self._held = 0  # Bytes taken from the source and not yet in our pipe.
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
            os.lseek(self._source, -min(unread, self._sent) - self._held, os.SEEK_CUR)

    def _copy(self) -> None:
        try:
            os.set_blocking(self._writer, False)
            if stat.S_ISFIFO(os.fstat(self._source).st_mode):
                self._lend()
            while True:
                self._await(self._source, select.POLLIN)
                data = os.read(self._source, _CHUNK)
                if not data:
                    return
                while data:
                    self._held = len(data)
                    self._await(self._writer, select.POLLOUT)
                    written = os.write(self._writer, data)
                    self._sent += written
                    data = data[written:]
                self._held = 0
        except (EOFError, OSError):
            pass  # The command reads the end of its input.
        finally:
            os.close(self._writer)

    def _lend(self) -> None:
        page = os.sysconf("SC_PAGE_SIZE")
        fcntl.fcntl(self._writer, fcntl.F_SETPIPE_SZ, page)  # Now writable means empty.
        self._await(self._source, select.POLLIN)
        self._lent = linux.call("tee", self._source, self._writer, page, _SPLICE_F_NONBLOCK)
        self._await(self._writer, select.POLLOUT)
        os.read(self._source, self._lent)
        self._lent = 0
        try:
            fcntl.fcntl(self._writer, fcntl.F_SETPIPE_SZ, _CHUNK)
        except PermissionError:
            pass  # The user has used up their pipe pages. A small pipe is only slower.

    def _await(self, fd: int, event: int) -> None:
        while not (found := ready({fd: event, self._stop: select.POLLIN})):
            pass
        if self._stop in found:
            raise EOFError
