"""Print an audit log, one event a line.

examples:
  sandbox-gateway audit show run.jsonl --decision deny
  sandbox-gateway audit show run.jsonl --host '*.example.com' --since 15m
  sandbox-gateway audit show run.jsonl --follow --json | jq .url
"""

import argparse
import contextlib
import json
import signal

from sandbox_gateway.link.audit.reader import read_events
from sandbox_tools.reports import events


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("log", metavar="LOG")
    parser.add_argument("-f", "--follow", action="store_true", help="wait for more events")
    parser.add_argument("--json", action="store_true", help="print whole events")
    events.add_filters(parser)


def run(args: argparse.Namespace) -> int:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # End quietly under `| head`.
    with contextlib.suppress(KeyboardInterrupt):
        for event in events.follow(args.log) if args.follow else read_events(args.log):
            if events.is_wanted(event, args):
                print(json.dumps(event) if args.json else events.line(event), flush=args.follow)
    return 0
