"""What left and to whom, and what was stopped or found on the way."""

from collections import Counter

from sandbox_gateway.link.events import Event
from sandbox_runner.plan.heal import is_refusal


def number(event: Event, field: str) -> int:
    value = event.get(field)
    return value if type(value) is int and 0 < value < 1 << 62 else 0


class Flow:
    """To one host."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.largest = 0
        self.where = ""  # The request that sent the most.
        self.refs: dict[str, None] = {}

    def add(self, event: Event) -> None:
        sent = number(event, "sent")
        self.counts.update(
            exchanges=1,
            sent=sent,
            received=number(event, "received"),
            queries=bool(event.get("query")),
        )
        if sent > self.largest:
            self.largest, self.where = sent, f"{event.get('method', '')} {event.get('url')}".strip()
        if isinstance(refs := event.get("refs"), list) and len(self.refs) < 20:
            self.refs |= dict.fromkeys(str(ref)[:200] for ref in refs[:20])


def finding(event: Event) -> str:
    """What the top of the page says of an event, or "". Each kind of finding is a case here."""
    if isinstance(leaks := event.get("leaks"), list):
        fate = "stopped" if event["decision"] == "deny" else "LET OUT"
        return f"{fate}: {', '.join(map(str, leaks))}"
    if is_refusal(event):
        # A bound's reason goes on with figures, which would give each refusal a row of its own.
        return f"refused: {event['reason'].partition(' in this run:')[0]}"
    if isinstance(marks := event.get("marked"), list):
        return f"set the mark {', '.join(map(str, marks))}"
    return ""


def reason(event: Event) -> str:
    """With the names of what was found, which the command is not told."""
    if isinstance(leaks := event.get("leaks"), list):
        return f"{event['reason']}: {', '.join(map(str, leaks))}"
    return event["reason"]


def size(count: int) -> str:
    for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >= 1 << power:
            return f"{count / (1 << power):,.1f} {unit}"
    return f"{count} B"
