"""Standard streams that are not terminals, copied through pipes of our own.

The caller's descriptors never enter the sandbox. With a file's, a command could change the file's
mode; with a socket's, connect it anew on the host's network; with a pipe's, open the other end and
write to a shell that reads its script from it.
"""

import os
import select
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_CHUNK = 1 << 16
LINE = 512  # So much is overheard again, as a line may come in pieces.


@contextmanager
def closed(fd: int) -> Iterator[int]:
    """`contextlib.closing`, for a descriptor."""
    try:
        yield fd
    finally:
        os.close(fd)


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


def ready_before(stop: int, fd: int, event: int) -> bool:
    """Wait for `event` on `fd`. False if `stop` becomes readable."""
    while not (found := ready({fd: event, stop: select.POLLIN})):
        pass
    return stop not in found


class Output:
    """Copies what is written to `inner` to `target`, until every writer has gone."""

    def __init__(self, target: int, overhear: Callable[[bytes], None]) -> None:
        self.failure: OSError | None = None
        self._overhear, self._recent = overhear, b""
        self._reader, self.inner = pipe()
        self._thread = threading.Thread(target=self._copy, args=(target,), daemon=True)
        self._thread.start()

    def finish(self, seconds: float | None = None) -> None:
        self._thread.join(seconds)

    def _copy(self, target: int) -> None:
        try:
            while data := os.read(self._reader, _CHUNK):
                self._recent = self._recent[-LINE:] + data
                self._overhear(self._recent)
                write_all(target, data)
        except ConnectionError:
            pass  # Closing our end passes the broken pipe on.
        except OSError as error:
            self.failure = error
        finally:
            os.close(self._reader)
