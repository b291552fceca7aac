"""Link a live sandbox again, once its shared gateway is back.

The run holds the sandbox's listeners meanwhile and serves nobody, so nothing can pass.
"""

import contextlib
import os
import threading
import time

from sandbox_gateway.link.client import Link
from sandbox_gateway.link.shared import SharedLink
from sandbox_gateway.link.wire import LinkError, Unreachable
from sandbox_runner.run.log import RunLog

GRACE = 10.0  # Until then a client waits. After it, each is turned away.
_PAUSE = 0.25


class Relink:
    """Works in a thread, so that the sandbox stays watched. `done` turns readable at the end."""

    def __init__(self, lost: Link, log: RunLog) -> None:
        assert isinstance(lost, SharedLink)
        self.done = os.eventfd(0)
        self._lost, self._log = lost, log
        self._link: Link | None = None
        self._error: LinkError | None = LinkError("linking again failed", "start the sandbox again")
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def take(self) -> Link:
        """The new link, which serves nobody until `hand_over`. Raises LinkError if refused."""
        self._thread.join()
        if self._error:
            raise self._error
        link, self._link = self._link, None
        assert link
        return link

    def close(self) -> None:
        self._stop.set()
        if link := self._link:
            link.hang_up()
        self._thread.join()
        if self._link:
            self._link.close()
        os.close(self.done)

    def _run(self) -> None:
        try:
            self._log.vouch_for(self._lost.writer)
            impatient = time.monotonic() + GRACE
            while not self._stop.is_set() and not self._try():
                if time.monotonic() > impatient:
                    self._turn_away()
                self._stop.wait(_PAUSE)
        except LinkError as error:
            self._error = error
        finally:
            os.eventfd_write(self.done, 1)

    def _try(self) -> bool:
        try:
            link = self._link = self._lost.reconnect()
            link.patience, usual = _PAUSE * 8, link.patience
            link.private_paths()  # A socket that no worker serves must not hold clients up.
            link.patience = usual
            if not self._stop.is_set():
                link.attach_as(self._lost)
                link.attached()
                self._error = None
            return True
        except Unreachable:
            if self._link:
                self._link.close()
            self._link = None
            return False

    def _turn_away(self) -> None:
        for listener in self._lost.listeners():
            with contextlib.suppress(OSError):  # Until none waits, or it is no stream.
                while True:
                    listener.accept()[0].close()
