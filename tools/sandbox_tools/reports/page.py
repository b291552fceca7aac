"""One self-contained HTML page for a log. It has no script and no link, and loads nothing."""

from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple, TypeVar

import jinja2

from sandbox_gateway.link.audit.verify import Verdict
from sandbox_gateway.link.events import Event
from sandbox_policy.errors import printable
from sandbox_runner.cli.refused.summary import remedy, subject
from sandbox_runner.plan.heal import is_refusal
from sandbox_tools.reports.events import host_of, time_of, tokens_of
from sandbox_tools.reports.outbound import Flow, finding, number, reason, size

_ROWS = 200
_FIRST = 10  # Rows of each list that opens the page.
_LATEST = 500
_BARS = 60
_CELL = 400  # Characters.
_KEYS = 10_000  # Of each tally, so that memory does not grow with the log.
_OTHERS = "(others)"
_PARTS = ("input", "cached", "output")

_Key = TypeVar("_Key")


class Bar(NamedTuple):
    start: datetime
    allowed: int
    refused: int


@dataclass
class Totals:
    events: int = 0
    outcomes: Counter[str] = field(default_factory=Counter)
    sandboxes: set[str] = field(default_factory=set)
    policies: set[str] = field(default_factory=set)
    seconds: Counter[tuple[int, str]] = field(default_factory=Counter)
    grain: int = 1  # Of `seconds`.
    hosts: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    models: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    refusals: Counter[tuple[str, str, str, str]] = field(default_factory=Counter)
    flows: defaultdict[str, Flow] = field(default_factory=lambda: defaultdict(Flow))
    found: Counter[tuple[str, str]] = field(default_factory=Counter)
    latest: deque[Event] = field(default_factory=lambda: deque(maxlen=_LATEST))

    def add(self, event: Event) -> None:
        self.events += 1
        self.latest.append(event)
        self.policies.add(event["policy"])
        if event["domain"] != "audit":
            self.sandboxes.add(event["sandbox"])
        if tokens_of(event):
            model = _key(self.models, _text(event.get("model", "")), _OTHERS)
            self.models[model].update(calls=1, tokens=tokens_of(event))
            self.models[model].update({part: number(event, f"{part}_tokens") for part in _PARTS})
        if "sent" in event:
            self.flows[_key(self.flows, _text(host_of(event)), _OTHERS)].add(event)
        if news := finding(event):
            whom = host_of(event) or event["domain"]
            self.found[_key(self.found, (_text(whom), _text(news)), ("", _OTHERS))] += 1
        if not (outcome := _outcome(event)):
            return
        self.outcomes[outcome] += 1
        if at := time_of(event):
            self._count_at(int(at.timestamp()), outcome, 1)
            while len(self.seconds) > _KEYS:
                finer, self.seconds, self.grain = self.seconds, Counter(), self.grain * 2
                for when, count in finer.items():
                    self._count_at(*when, count)
        if host := host_of(event):
            self.hosts[_key(self.hosts, _text(host), _OTHERS)][outcome] += 1
        if outcome == "refused":
            what = subject(event).partition("?")[0]
            row = event["domain"], _text(what), _text(reason(event)), _text(remedy(event))
            self.refusals[_key(self.refusals, row, ("", _OTHERS, "", ""))] += 1

    def _count_at(self, second: int, outcome: str, count: int) -> None:
        self.seconds[second - second % self.grain, outcome] += count

    def timeline(self) -> tuple[list[Bar], int]:
        """Bars of equal length, and that length in seconds."""
        if not self.seconds:
            return [], 1
        first, last = min(self.seconds)[0], max(self.seconds)[0]
        step = (last - first) // _BARS + 1
        counts: Counter[tuple[int, str]] = Counter()
        for (second, outcome), count in self.seconds.items():
            counts[(second - first) // step, outcome] += count
        return [
            Bar(datetime.fromtimestamp(at, UTC), counts[i, "allowed"], counts[i, "refused"])
            for i, at in enumerate(range(first, last + 1, step))
        ], step


def _key(tally: Collection[_Key], key: _Key, others: _Key) -> _Key:
    return key if key in tally or len(tally) < _KEYS else others


def _outcome(event: Event) -> str:
    if is_refusal(event):
        return "refused"
    if event["decision"] == "deny":
        return "other"
    # A `reply` or an `approval` adds to a request that has its own event.
    return "allowed" if event.get("kind") in ("request", "tunnel") else ""


def _text(value: object) -> str:
    """Direction overrides and other invisible characters would make a URL read as another."""
    if isinstance(value, int):
        return f"{value:,}"
    text = printable(str(value))
    return text if len(text) <= _CELL else text[:_CELL] + "…"


def render(
    events: Iterable[Event], title: str, chain: Verdict | None = None, torn: bool = False
) -> str:
    """`chain` is of the whole log, which may be live, and `torn` says that it ends in mid-line."""
    totals = Totals()
    for event in events:
        totals.add(event)
    bars, step = totals.timeline()
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        finalize=_text,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return pages.get_template("page.html").render(
        title=title,
        totals=totals,
        bars=bars,
        step=step,
        peak=max([1, *(bar.allowed + bar.refused for bar in bars)]),
        hosts=sorted(totals.hosts.items(), key=lambda row: -row[1].total()),
        models=sorted(totals.models.items(), key=lambda row: -row[1]["tokens"]),
        tokens=sum(counts["tokens"] for counts in totals.models.values()),
        flows=sorted(totals.flows.items(), key=lambda row: -row[1].counts["sent"]),
        sent=sum(flow.counts["sent"] for flow in totals.flows.values()),
        chain=chain,
        torn=torn,
        size=size,
        first=_FIRST,
        rows=_ROWS,
        subject=subject,
    )
