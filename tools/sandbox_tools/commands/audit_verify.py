"""Check that no line of an audit log was edited, dropped or reordered.

Exit 0 if the log is whole, 1 if not, 2 if it cannot be read.

examples:
  sandbox-gateway audit verify run.jsonl
  sandbox-gateway audit verify run.jsonl --hash 9f2c...   # as printed when the log closed
  sandbox-gateway audit verify gateway.jsonl --live
"""

import argparse

from sandbox_gateway.link.audit.verify import verify
from sandbox_policy.errors import printable

_SHOWN = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("log", metavar="F", help="the audit log")
    parser.add_argument(
        "--hash",
        action="append",
        default=[],
        help="a closing hash that the log must hold; without one, a rewritten log passes",
    )
    parser.add_argument("--live", action="store_true", help="accept writers that have not closed")
    parser.add_argument(
        "--excerpt", action="store_true", help="accept one run's lines, copied from a longer log"
    )


def run(args: argparse.Namespace) -> int:
    verdict = verify(args.log, expect=args.hash, live=args.live, excerpt=args.excerpt)
    for line, cause in verdict.faults[:_SHOWN]:
        print(printable(f"{args.log}:{line}: {cause}" if line else f"{args.log}: {cause}"))
    for line in verdict.breaks[:_SHOWN]:
        note = "this gateway was lost here, and its last events may be missing"
        print(printable(f"{args.log}:{line}: {note}"))
    if verdict.faults:
        print(f"not verified: {len(verdict.faults)} fault(s) in {verdict.events} events")
        return 1
    still_open = f", {verdict.unclosed} writer(s) still open" if verdict.unclosed else ""
    print(f"verified: {verdict.events} events{still_open}")
    for last in verdict.closing:
        print(f"closing hash: {last}")
    return 0
