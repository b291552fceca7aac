"""Turn an audit log into one self-contained HTML page: what left, refusals and tokens.

examples:
  sandbox-gateway audit report run.jsonl -o report.html
  sandbox-gateway audit report gateway.jsonl --sandbox 3f2a --since 1d > report.html
"""

import argparse
import os

from sandbox_gateway.link.audit.reader import is_unfinished, read_events, read_lines
from sandbox_gateway.link.audit.verify import verify
from sandbox_tools.authoring import output
from sandbox_tools.reports import events, page


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("log", metavar="LOG")
    output.add_arguments(parser)
    events.add_filters(parser)


def run(args: argparse.Namespace) -> int:
    wanted = (event for event in read_events(args.log) if events.is_wanted(event, args))
    # A pipe can be read only once.
    chain = verify(args.log, live=True) if os.path.isfile(args.log) else None
    text = page.render(
        wanted, os.path.basename(args.log), chain, bool(chain) and _is_torn(args.log)
    )
    output.save(text, args.output, force=args.force)
    return 0


def _is_torn(path: str) -> bool:
    """At its end, which a check of a live log passes over."""
    return any(is_unfinished(line) for _, line in read_lines(path))
