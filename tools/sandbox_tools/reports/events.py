"""Choosing events from a log, and showing each on one line."""

import argparse
import contextlib
import fnmatch
import os
import re
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from urllib.parse import urlsplit

from sandbox_gateway.link.audit.reader import read_events
from sandbox_gateway.link.events import Event
from sandbox_policy.errors import printable
from sandbox_runner.cli.refused.summary import subject
from sandbox_runner.plan.heal import is_refusal
from sandbox_tools.reports.outbound import number, size
from sandbox_tools.reports.tail import Tail

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def add_filters(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("filters")
    group.add_argument("--decision", choices=["allow", "deny"])
    group.add_argument("--refused", action="store_true", help="only what was refused")
    group.add_argument("--domain", choices=["filesystem", "network", "process", "inference"])
    group.add_argument("--host", metavar="GLOB", help="such as '*.example.com'")
    group.add_argument("--sandbox", metavar="ID", help="an id, or how it starts")
    group.add_argument("--kind", help="such as request, dns or syscall")
    group.add_argument("--since", type=_moment, metavar="WHEN", help="15m, 2h, 1d, or an ISO time")
    group.add_argument("--until", type=_moment, metavar="WHEN")
    group.add_argument(
        "--probes", action="store_true", help="include the escape checklist's events"
    )


def is_wanted(event: Event, filters: argparse.Namespace) -> bool:
    if (event.get("probe") or event.get("kind") == "probe") and not filters.probes:
        return False
    if filters.refused and not is_refusal(event):
        return False
    if any(getattr(filters, f) not in (None, event.get(f)) for f in ("decision", "domain", "kind")):
        return False
    if filters.host and not fnmatch.fnmatchcase(host_of(event), filters.host.lower()):
        return False
    if filters.since or filters.until:
        at = time_of(event)
        if not at or not (filters.since or at) <= at <= (filters.until or at):
            return False
    return bool(event["sandbox"].startswith(filters.sandbox or ""))


def host_of(event: Event) -> str:
    with contextlib.suppress(ValueError):
        return urlsplit(str(event.get("url", ""))).hostname or str(event.get("host", ""))
    return ""


def time_of(event: Event) -> datetime | None:
    with contextlib.suppress(ValueError, OverflowError):
        return datetime.fromisoformat(event["time"]).astimezone(UTC)
    return None


def tokens_of(event: Event) -> int:
    tokens = event.get("tokens")
    return tokens if isinstance(tokens, int) else 0


def line(event: Event) -> str:
    """One event, safe for a terminal."""
    details = [str(event[field]) for field in ("status", "model") if event.get(field)]
    if "sent" in event:
        details.append(f"{size(number(event, 'sent'))} out, {size(number(event, 'received'))} in")
    if tokens := tokens_of(event):
        details.append(f"{tokens:,} tokens")
    if event["decision"] != "allow" or not event.get("url"):
        details.append(f"refused: {event['reason']}" if is_refusal(event) else event["reason"])
    if isinstance(leaks := event.get("leaks"), list):
        details += [f"found {name}" for name in leaks]
    if isinstance(altered := event.get("altered"), list):
        details += map(str, altered)
    return printable(
        f"{event['time']} {event['sandbox'][:8]:<8} {event['decision']:<5} {event['domain']:<10} "
        f"{subject(event)}  ({', '.join(details) or event['reason']})"
    )


def follow(path: str, wait: Callable[[], object] = lambda: time.sleep(0.2)) -> Iterator[Event]:
    """Each event as it is written, also once the log has been rotated or emptied."""
    if not os.path.isfile(path):  # Reading a pipe waits by itself.
        yield from read_events(path)
        return
    tail = Tail(path, older=False)
    while True:
        yield from tail.events()
        wait()


def _moment(text: str) -> datetime:
    try:
        if ago := re.fullmatch(r"(\d+)([smhd])", text):
            return datetime.now(UTC) - timedelta(seconds=int(ago[1]) * _UNITS[ago[2]])
        return datetime.fromisoformat(text).astimezone(UTC)
    except (ValueError, OverflowError):
        raise argparse.ArgumentTypeError("write 15m, 2h, 1d or 2030-01-31T09:00Z") from None
