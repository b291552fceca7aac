"""Check that no line of an audit log was edited, dropped or reordered.

Exit 0 if the log is whole, 1 if not, 2 if it cannot be read.

examples:
  sandbox-gateway audit verify run.jsonl
  sandbox-gateway audit verify run.jsonl --hash 9f2c...   # as printed when the log closed
  sandbox-gateway audit verify gateway.jsonl --live
  sandbox-gateway audit verify gateway.jsonl* --key audit.pub
"""

import argparse

from sandbox_gateway.link.audit.reader import in_order
from sandbox_gateway.link.audit.signing import checker
from sandbox_gateway.link.audit.verify import Fault, verify
from sandbox_policy.errors import printable

_SHOWN = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("logs", metavar="F", nargs="+", help="the audit log, and its rotated files")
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
    parser.add_argument(
        "--rotated", action="store_true", help="accept that older or newer files are not given"
    )
    parser.add_argument("--key", metavar="F", help="the public key that must have signed its end")


def run(args: argparse.Namespace) -> int:
    verdict = verify(
        *in_order(args.logs),
        expect=args.hash,
        live=args.live,
        excerpt=args.excerpt,
        rotated=args.rotated,
        signed=checker(args.key) if args.key else None,
    )
    if args.key and not verdict.closing:
        verdict.faults.append(Fault(None, "it has no closing record, so nothing is signed"))
    for line, cause in verdict.faults[:_SHOWN]:
        print(printable(f"{verdict.place(line)}: {cause}"))
    for line in verdict.breaks[:_SHOWN]:
        note = "this gateway was lost here, and its last events may be missing"
        print(printable(f"{verdict.place(line)}: {note}"))
    if verdict.faults:
        print(f"not verified: {len(verdict.faults)} fault(s) in {verdict.events} events")
        return 1
    still_open = f", {verdict.unclosed} writer(s) still open" if verdict.unclosed else ""
    print(f"verified: {verdict.events} events{still_open}")
    if verdict.elsewhere:
        print(f"{verdict.elsewhere} chain(s) reach into files that were not checked")
    for last in verdict.closing:
        print(f"closing hash: {last}{', signed' if args.key else ''}")
    return 0
