"""Counters in memory that `serve`'s processes share. Each row has one writer, so none locks."""

import mmap
import time

from sandbox_gateway.link.events import Event

DOMAINS = ("network", "inference")
DECISIONS = ("allow", "deny")
_CELLS = (
    *(f"{domain} {decision}" for domain in DOMAINS for decision in DECISIONS),
    *("violations", "upstream errors", "tokens", "restarts"),
    *("sandboxes", "connections", "audit faults", "heartbeat"),
)
_INDEX = {name: index for index, name in enumerate(_CELLS)}
_DECIDED = {domain: {d: _INDEX[f"{domain} {d}"] for d in DECISIONS} for domain in DOMAINS}
_HASH_SIZE = 64
_STALE = 10  # Seconds without a heartbeat.


class Row:
    """One worker's. Its replacement takes it over, so that counters never go back."""

    def __init__(self) -> None:
        self._cells = memoryview(mmap.mmap(-1, 8 * len(_CELLS))).cast("q")
        self._hash = mmap.mmap(-1, _HASH_SIZE)

    def __getitem__(self, name: str) -> int:
        return self._cells[_INDEX[name]]

    def __setitem__(self, name: str, value: int) -> None:
        self._cells[_INDEX[name]] = value

    def count(self, event: Event) -> None:
        cells = _DECIDED.get(event["domain"])
        if cells is None or "probe" in event:
            return
        if event["kind"] not in ("reply", "approval"):  # Those add to another event.
            self._cells[cells[event["decision"]]] += 1
        if event.get("violation"):
            self["violations"] += 1
        if "error" in event and event["decision"] == "allow":
            self["upstream errors"] += 1
        if isinstance(event.get("tokens"), int):
            self["tokens"] = min(self["tokens"] + max(event["tokens"], 0), 1 << 62)

    def beat(self) -> None:
        self["heartbeat"] = int(time.monotonic()) + _STALE

    @property
    def alive(self) -> bool:
        return self["heartbeat"] > time.monotonic()

    def leave_hash(self, closing: str) -> None:
        self._hash[:] = closing.encode()

    def take_hash(self) -> str:
        """The closing hash that the last worker in this row left, or ""."""
        closing, self._hash[:] = self._hash[:], bytes(_HASH_SIZE)
        return closing.strip(b"\0").decode()
