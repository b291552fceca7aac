"""Export events for a SIEM: to stdout, one JSON object a line, or to an OTLP collector.

With --follow or --cursor, the files that LOG was rotated to are read too.

examples:
  sandbox-gateway audit export run.jsonl --format ocsf
  sandbox-gateway audit export gateway.jsonl --follow --cursor sent.json --otlp http://localhost:4318
"""

import argparse
import itertools
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from sandbox_gateway.link.audit.reader import in_order, read_events
from sandbox_gateway.link.events import Event
from sandbox_policy.errors import PolicyError
from sandbox_policy.extras import how_to_install
from sandbox_tools.reports import events, ocsf
from sandbox_tools.reports.tail import Tail

_Pair = tuple[Event, Mapping[str, Any]]
_MOST_EVENTS, _MOST_BYTES = 512, 1 << 20  # Of one batch.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("logs", metavar="LOG", nargs="+")
    add("--format", choices=["ocsf", "json"], default="ocsf", help="json is the log's own form")
    add("-f", "--follow", action="store_true", help="wait for more events")
    add("--cursor", metavar="F", help="note here what has been exported, and go on from there")
    add(
        "--otlp",
        metavar="URL",
        nargs="?",
        const="",
        help="send to this OTLP/HTTP collector; with no URL, to OTEL_EXPORTER_OTLP_ENDPOINT",
    )
    events.add_filters(parser)


def run(args: argparse.Namespace) -> int:
    send = _print if args.otlp is None else _collector(args)
    runs: dict[str, Event] = {}

    def export(found: Iterable[Event], sent: Callable[[], None] = lambda: None) -> None:
        found, again = itertools.tee(found)
        bodies = ocsf.records(again, runs) if args.format == "ocsf" else again
        pairs = zip(found, bodies, strict=True)
        for batch in _batches(pair for pair in pairs if events.is_wanted(pair[0], args)):
            send(batch)
            sent()

    if not (args.follow or args.cursor):
        export(event for log in in_order(args.logs) for event in read_events(log))
        return 0
    if len(args.logs) > 1:
        fix = "name the newest file; those that it was rotated to are found"
        raise PolicyError("--follow and --cursor take one log", fix)
    tail = Tail(args.logs[0])
    if args.cursor:
        tail.load(args.cursor)
        tail.save(args.cursor)  # Find out now if it cannot be written.
    while True:
        export(tail.events(), lambda: tail.save(args.cursor) if args.cursor else None)
        if not args.follow:
            return 0
        time.sleep(0.2)


def _batches(pairs: Iterable[_Pair]) -> Iterator[list[_Pair]]:
    """Never read ahead of a batch, so that the cursor is exact when that has been sent."""
    batch, size = [], 0
    for pair in pairs:
        batch.append(pair)
        size += len(str(pair[0]))
        if len(batch) >= _MOST_EVENTS or size >= _MOST_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _print(batch: Iterable[_Pair]) -> None:
    sys.stdout.writelines(f"{json.dumps(body)}\n" for _, body in batch)
    sys.stdout.flush()


def _collector(args: argparse.Namespace) -> Callable[[Iterable[_Pair]], None]:
    try:
        from sandbox_tools.reports.otlp import Collector  # noqa: PLC0415
    except ImportError:
        fix = how_to_install("otlp")
        raise PolicyError("--otlp needs the OpenTelemetry SDK", fix) from None
    return Collector(args.otlp or None, args.follow).send
