"""Show what NEW allows that OLD did not, with an example of each.

Exits 0 if NEW allows nothing more, 1 if it does, and 2 if either is not a valid policy.

examples:
  sandbox-gateway policy diff sandbox-policy.yaml next.yaml
  sandbox-gateway policy diff <(git show main:sandbox-policy.yaml) sandbox-policy.yaml
  sandbox-gateway policy diff --old-locks ../main sandbox-policy.yaml sandbox-policy.yaml
"""

import argparse
import json

from sandbox_policy.errors import printable
from sandbox_policy.load.loader import load_policy, parse_policy
from sandbox_policy.load.source import read_text
from sandbox_tools.authoring.diff import widenings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD")
    parser.add_argument("new", metavar="NEW")
    parser.add_argument(
        "--old-locks", metavar="DIR", help="read the files that OLD names in lock= from DIR"
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace) -> int:
    text = read_text(args.old)
    old, new = parse_policy(text, name=args.old), load_policy(args.new)
    if args.old_locks:
        locked = parse_policy(text, name=args.old, workdir=args.old_locks).network.locked
        old = old._replace(network=old.network._replace(locked=locked))
    found = widenings(old, new)
    if args.json:
        print(json.dumps({"v": 1, "widenings": [w._asdict() for w in found]}, indent=2))
        return int(bool(found))
    lines = []
    for key, example, before, after in found:
        lines += [f"+ {key}: {example}", f"    was: {before}", f"    now: {after}"]
    if found:
        ways = f"{len(found)} way{'s' * (len(found) != 1)}"
        lines.append(f"{args.new} is wider than {args.old} in {ways}.")
    else:
        lines.append(f"{args.new} allows nothing that {args.old} did not.")
    if not args.old_locks and any(rule.lock for rule in old.network.rules):
        lines.append("Lock files were read as they are now; --old-locks compares earlier ones.")
    print("\n".join(map(printable, lines)))
    return int(bool(found))
