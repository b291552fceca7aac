"""Ask about a request that waits for approval, on the terminal that the command runs on.

The sandbox is frozen, so that its clients wait. What protects the answer is that its output is
held and the keyboard is ours.
"""

import os
import re
import select
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

from sandbox_gateway.link.approvals import describe, extent, query
from sandbox_gateway.link.events import Event
from sandbox_gateway.link.wire import LinkError, Message
from sandbox_policy.errors import printable
from sandbox_runner.cli.confirm import PLAIN, new_code
from sandbox_runner.cli.terminal import Terminal
from sandbox_runner.errors import SandboxError
from sandbox_runner.host.streams import ready, write_all
from sandbox_runner.run.commands import Init
from sandbox_runner.run.monitor import Monitor, ask_elsewhere

_TRIES = 3
_LOOK_AGAIN = 1.0  # Seconds between looks at whether a request still waits.
_SETTLE = 0.1  # For the command's last output to be shown, or for it to notice a size.
# No margins, the usual colours, plain keys, and an empty screen.
_OURS = "\x1b[?69l\x1b[r\x1b]110\x1b\\\x1b]111\x1b\\\x1b[>0u"
_CLEAR = "\x1b[H\x1b[2J"
# What a terminal sends by itself: mouse and focus reports, and replies.
_REPORT = re.compile(
    rb"\x1b(?:\[M...|\[[0-?]*[ -/]*[@-~]|[]P_^X][^\x07\x1b]*(?:\x07|\x1b\\)|O.)", re.S
)

_Answer = Literal["yes", "no", "no to all", "gone", "later"]


class Questions:
    """The watching thread calls `add`. The main one calls `put` when `wake` is readable."""

    def __init__(self, terminal: Terminal, monitor: Monitor, say: Callable[[str], None]) -> None:
        self._terminal, self._monitor, self._say = terminal, monitor, say
        self._new: deque[Event] = deque()
        self.wake = os.eventfd(0)

    def add(self, request: Event) -> bool:
        self._new.append(request)
        os.eventfd_write(self.wake, 1)
        return True

    def put(self, caught: int, init: Init) -> None:
        """Ask about all that wait. If a signal is `caught`, the rest are kept for the next call."""
        os.eventfd_read(self.wake)
        requests = [self._new.popleft() for _ in range(len(self._new))]
        keys, terminal = [request["approval"] for request in requests], self._terminal
        # The sandbox may not freeze, the terminal may be gone, or the gateway another user's.
        with suppress(LinkError, SandboxError, OSError):
            if terminal.can_ask() and _waiting(keys):
                with self._monitor.frozen():
                    time.sleep(_SETTLE)
                    with terminal.borrowed():
                        left = _converse(keys, terminal.alternate, caught)
                for request in requests:
                    if request["approval"] in left:
                        self.add(request)
                if terminal.full_screen():  # Many programs redraw only for a size that is new.
                    init.tell({"op": "resize", "size": terminal.size(narrower=True)})
                    time.sleep(_SETTLE)
                    init.tell({"op": "resize", "size": terminal.size()})
                return
        for request in requests:
            self._say(ask_elsewhere(request))

    def close(self) -> None:
        os.close(self.wake)


def _waiting(keys: list[str]) -> list[Message]:
    return [request for request in query("list") if request["approval"] in keys]


def _converse(keys: list[str], alternate: bool, caught: int) -> list[str]:
    """Return the keys that are left to ask about."""
    # Entering the other screen saves the command's cursor and pen, and leaving restores them.
    _draw("\x18\x1b\\" + ("\x1b7" if alternate else "\x1b[?1049h") + PLAIN + _OURS)
    try:
        answer = None
        for request in _waiting(keys):
            if answer != "no to all":
                answer = _question(request, caught)
            if answer == "later":
                return [each["approval"] for each in _waiting(keys)]
            if answer != "gone":
                query("answer", approval=request["approval"], approve=answer == "yes")
        return []
    finally:
        _draw(f"{_CLEAR}\x1b[<u" + ("\x1b8" if alternate else "\x1b[?1049l"))


def _question(request: Message, caught: int) -> _Answer:
    for attempt in range(_TRIES):
        code, typed = new_code(), b""
        _draw(_page(request, code, attempt))
        while not re.search(rb"[\r\n\x03]", text := _REPORT.sub(b"", typed)):
            _draw(f"\r\x1b[K> {ascii(_line(text)[-20:])[1:-1]}")
            found = ready({0: select.POLLIN, caught: select.POLLIN}, _LOOK_AGAIN)
            if caught in found:
                return "later"
            if found:
                if not (data := os.read(0, 256)):
                    return "gone"
                typed = typed[-4096:] + data
            elif not _waiting([request["approval"]]):
                return "gone"
        if b"\x03" in text:
            return "no to all"
        if _line(text) == code:
            return "yes"
        if _line(text).lower() in ("n", "no"):
            break
    return "no"


def _line(typed: bytes) -> str:
    line = ""
    for char in re.split(rb"[\r\n]", typed)[0].decode("latin-1"):
        line = line[:-1] if char in "\x7f\b" else "" if char == "\x15" else line + char
    return line.strip()


def _page(request: Message, code: str, attempt: int) -> str:
    """What a yes allows comes last, so that nothing can push it off the screen."""
    columns, rows = os.get_terminal_size(1)
    width, height = max(columns or 80, 20) - 1, rows or 24

    def wrapped(text: str, margin: str = "") -> list[str]:
        # Only ASCII has a width that we know, and no letter that passes for another.
        text, room = (
            printable(text).encode("ascii", "backslashreplace").decode(),
            width - len(margin),
        )
        return [margin + text[at : at + room] for at in range(0, len(text) or 1, room)]

    url = request["url"] + (f"?{request['query']}" if request["query"] else "")
    asked = wrapped(f"{request['method']} {url}", "  | ")
    end = ["", *wrapped(f"rule: {request['rule']}")]
    end += wrapped(f"Allow {extent(request)}?")
    end += wrapped(
        f"{'That was not it. ' * bool(attempt)}Type {code} and Enter to allow, n to refuse."
    )
    sent = [line for line in describe(request, whole=False).split("\n") if line[:4] == "  | "]
    details = asked + [part for line in sent for part in wrapped(line[4:], "  | ")]
    room = max(height - len(end) - 5, 1)
    if len(details) > room or request["size"]:
        whole = f"all of it ({request['size']} bytes): sandbox-gateway approvals show "
        details = details[:room] + wrapped(whole + request["approval"])
    lines = ["sandbox-run: the sandbox is paused. It asks to send:", *details, *end, ""]
    return _CLEAR + "\r\n".join(lines)


def _draw(text: str) -> None:
    write_all(1, text.encode())
