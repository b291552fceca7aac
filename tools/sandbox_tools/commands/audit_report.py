"""Turn an audit log into one self-contained HTML page: timeline, refusals, hosts and tokens.

examples:
  sandbox-gateway audit report run.jsonl -o report.html
  sandbox-gateway audit report gateway.jsonl --sandbox 3f2a --since 1d > report.html
"""

import argparse
import os

from sandbox_gateway.link.audit.reader import read_events
from sandbox_tools.authoring import output
from sandbox_tools.reports import events, page


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("log", metavar="LOG")
    output.add_arguments(parser)
    events.add_filters(parser)


def run(args: argparse.Namespace) -> int:
    wanted = (event for event in read_events(args.log) if events.is_wanted(event, args))
    output.save(page.render(wanted, os.path.basename(args.log)), args.output, force=args.force)
    return 0
