"""Turn an audit log into the narrowest readable rules, for you to review.

With --policy, prints that policy with rules added for what it refuses. Without, prints rules for
every request in the log, which is also the way to tighten a broad policy.

examples:
  sandbox-gateway policy suggest run.jsonl --policy sandbox-policy.yaml -o next.yaml
  sandbox-gateway policy diff sandbox-policy.yaml next.yaml
  sandbox-gateway policy suggest run.jsonl --refused --host '*.example.com'
"""

import argparse
import os

from sandbox_gateway.link.audit.reader import read_events
from sandbox_policy.load.loader import parse_policy
from sandbox_policy.load.source import read_text
from sandbox_policy.sealed import Policy
from sandbox_tools.authoring import document, output
from sandbox_tools.authoring.suggest import suggest
from sandbox_tools.reports import events

_WARNING = "The sandbox chose these URLs, and any rule lets it send its host a query and headers."
_SHOWN = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("logs", metavar="LOG", nargs="+")
    parser.add_argument("--policy", metavar="F", help="the policy to build on; it is not changed")
    output.add_arguments(parser)
    events.add_filters(parser)


def run(args: argparse.Namespace) -> int:
    text = read_text(args.policy).replace("\r\n", "\n") if args.policy else ""
    policy = parse_policy(text, name=args.policy) if args.policy else Policy(os.getcwd())
    logged = (e for log in args.logs for e in read_events(log) if events.is_wanted(e, args))
    found = suggest(logged, policy, allowed_too=not args.policy)
    if args.policy:
        text = document.add_rules(text, found.rules) if found.rules else text
    else:
        alone = document.blank(network={"rules": found.rules})
        text = document.write(alone, "Suggested rules, for review.")
    parse_policy(text, name=args.policy if policy.bases else "the suggested policy")
    output.save(text, args.output, force=args.force)

    count = len(found.rules)
    output.tell(f"Suggested {count} rule{'s' * (count != 1)}. {_WARNING if count else ''}".strip())
    if found.left:
        output.tell("No rule was made for:")
        for line, times in found.left.most_common(_SHOWN):
            output.tell(f"  {times:>4}x {line[:400]}")
        if len(found.left) > _SHOWN:
            output.tell(f"  and {len(found.left) - _SHOWN} more, which `audit show` lists")
    return 0
