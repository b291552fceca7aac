"""Show what NEW allows that OLD did not, the riskiest first, with an example and a line.

Exits 0 if NEW allows nothing more, 1 if it does, and 2 if either is not a valid policy.

examples:
  sandbox-gateway policy diff sandbox-policy.yaml next.yaml
  sandbox-gateway policy diff <(git show main:sandbox-policy.yaml) sandbox-policy.yaml
  sandbox-gateway policy diff --old-locks ../main sandbox-policy.yaml sandbox-policy.yaml
"""

import argparse
import json
import os

from sandbox_policy.errors import printable
from sandbox_policy.load.lines import Lines
from sandbox_policy.load.loader import parse_policy
from sandbox_policy.load.source import read_text
from sandbox_tools.authoring.diff import review, widenings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD")
    parser.add_argument("new", metavar="NEW")
    parser.add_argument(
        "--old-locks", metavar="DIR", help="read the files that OLD names in lock= from DIR"
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print the result as JSON")
    form.add_argument("--markdown", action="store_true", help="print it for a pull request")


def run(args: argparse.Namespace) -> int:
    text, new_text = read_text(args.old), read_text(args.new)
    old, new = parse_policy(text, name=args.old), parse_policy(new_text, name=args.new)
    if args.old_locks:
        locked = parse_policy(text, name=args.old, workdir=args.old_locks).network.locked
        old = old._replace(network=old.network._replace(locked=locked))
    found = review.ranked(widenings(old, new), Lines(new, new_text, args.new), new.workdir)
    if args.json:
        print(json.dumps({"v": 1, "widenings": [w._asdict() for w in found]}, indent=2))
        return int(bool(found))
    was, now = map(review.code if args.markdown else str, (args.old, args.new))
    verdict = f"{now} allows nothing that {was} did not."
    if found:
        verdict = f"{now} is wider than {was} in {len(found)} way{'s' * (len(found) != 1)}."
    lines = [*review.as_text(found), verdict]
    if args.markdown:
        lines = [verdict, "", *review.as_markdown(found), ""]
    if {*map(os.path.realpath, old.bases)} & {*map(os.path.realpath, new.bases)}:
        lines.append("Both were read with the same base, so a change to that is not shown.")
    if not args.old_locks and any(rule.lock for rule in old.network.rules):
        lines.append("Lock files were read as they are now; --old-locks compares earlier ones.")
    print("\n".join(map(printable, lines)))
    return int(bool(found))
