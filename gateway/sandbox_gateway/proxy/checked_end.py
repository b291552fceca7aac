"""The sandbox's end of a tunnel whose bytes pass an outflow."""

from collections.abc import Callable

from sandbox_gateway.http.messages import Refusal
from sandbox_gateway.proxy.outflow import Outflow
from sandbox_gateway.proxy.splice import End


class CheckedEnd(End):
    def __init__(
        self, outflow: Outflow, on_close: Callable[[], None], refuse: Callable[[Refusal], None]
    ) -> None:
        super().__init__(on_close)
        self._outflow, self._refuse = outflow, refuse
        self._ending = False

    def data_received(self, data: bytes) -> None:
        self._outflow.add(data, False)
        if self._outflow.behind:  # The far end resumes this one whenever it has room.
            self.transport.pause_reading()

    def eof_received(self) -> bool:
        if not self._ending:
            self._ending = True
            self._outflow.add(b"", True)
        return True

    def let_out(self, data: bytes, end: bool) -> None:
        if data:
            super().data_received(data)
        if end:
            super().eof_received()

    def reconsider(self) -> None:
        waits = self._outflow.behind or self._other is None or self._other.full
        if not (waits or self._ending or self.transport.is_closing()):
            self.transport.resume_reading()

    def refuse(self, refusal: Refusal) -> None:
        self._refuse(refusal)
