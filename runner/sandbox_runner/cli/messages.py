"""What `sandbox-run` itself says. All of it goes to stderr, and all of it is made printable."""

import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from sandbox_gateway.link.events import Event
from sandbox_policy.errors import printable
from sandbox_runner.host.streams import write_all
from sandbox_runner.plan.heal import is_refusal
from sandbox_runner.run.monitor import Listeners

if TYPE_CHECKING:
    from sandbox_runner.cli.refused.summary import Summary

_LINES_PER_KIND = 5
_WIDTH = 300
_BACKLOG = 1000


class Console:
    """It writes on a thread: a command that fills stderr must not stall its own supervisor."""

    def __init__(self) -> None:
        # The command in the foreground sets these three.
        self.write: Callable[[bytes], None] = partial(write_all, 2)
        self.asks: Callable[[Event], bool] = lambda request: False
        self.remember: Callable[[str], str | None] = lambda audit_log: None
        self._queue: queue.Queue[bytes] = queue.Queue(_BACKLOG)
        self._said: dict[tuple[object, object], set[str]] = {}
        self._summary: Summary | None = None
        threading.Thread(target=self._write, daemon=True).start()

    def listeners(self, policy_file: str | None) -> Listeners:
        sum_up = partial(self._sum_up, policy_file)
        return Listeners(self.note, self._refusal, sum_up, lambda request: self.asks(request))

    def say(self, text: str) -> None:
        self.show(f"sandbox-run: {text}".splitlines())

    def note(self, sentence: str) -> None:
        """One line, even if a name from the sandbox has a line break."""
        self.show([f"sandbox-run: {sentence}"])

    def show(self, lines: list[str]) -> None:
        text = "".join(printable(line) + "\n" for line in lines)
        with suppress(queue.Full):
            self._queue.put_nowait(text.encode(errors="backslashreplace"))

    def flush(self) -> None:
        self._queue.join()

    def _refusal(self, event: Event) -> None:
        """Give the first few refusals of each kind a line at once. The summary has the rest."""
        from sandbox_runner.cli.refused import summary  # noqa: PLC0415

        if event.get("quiet"):
            return
        if refused := is_refusal(event):
            self._summary = self._summary or summary.Summary()
            self._summary.add(event)
        elif event.get("domain") == "process" and event.get("kind") == "syscall":
            return  # A call that programs try, and do without.
        what = summary.subject(event).partition("?")[0][:_WIDTH]
        said = self._said.setdefault((event.get("domain"), event.get("kind")), set())
        if what not in said and len(said) < _LINES_PER_KIND:
            said.add(what)
            verb = "refused" if refused else "failed"
            reason = str(event.get("reason"))[:_WIDTH]
            if event.get("kind") == "guard":  # No summary follows with its hint.
                verb, reason = "refused", f"{reason}; {event.get('hint')}"
            self.show([f"sandbox-run: {verb}: {what}: {reason}"])

    def _sum_up(self, policy_file: str | None, audit_log: str | None, closing_hash: str) -> None:
        if self._summary:
            self.show(self._summary.lines(audit_log, policy_file))
            step = "review them" if self._summary.has_remedy else "use an edited policy"
            self._summary = None
            if audit_log and (run := self.remember(audit_log)):
                self.show([f"  to {step} and carry on, run: sandbox-gateway widen {run}"])
        if audit_log and closing_hash:
            self.say(f"audit log {audit_log} closed with hash {closing_hash}")

    def _write(self) -> None:
        while True:
            data = self._queue.get()
            with suppress(OSError):  # Nobody is listening.
                self.write(data)
            self._queue.task_done()
