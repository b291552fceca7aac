"""Show the decision on one request, and the rule behind it. Nothing is resolved or sent.

Exits 0 if the request is allowed, 1 if it is refused or needs approval, 2 on a bad policy.

examples:
  sandbox-gateway policy explain policy.yaml GET https://api.example.com/v1/models
  sandbox-gateway policy explain policy.yaml WS https://api.example.com/live
"""

import argparse

from sandbox_policy.canonical import parse_url
from sandbox_policy.decider import Decider
from sandbox_policy.errors import UrlError, printable
from sandbox_policy.load.loader import load_policy
from sandbox_policy.matching import NO_RULE
from sandbox_policy.rules import rule_for


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("policy", metavar="F", help="the policy file")
    parser.add_argument("method", metavar="METHOD", type=str.upper, help="GET, POST, … or WS")
    parser.add_argument("url", metavar="URL", help="https:// is assumed if it has no scheme")


def run(args: argparse.Namespace) -> int:
    decider = Decider(load_policy(args.policy))
    try:
        has_scheme = "://" in args.url.partition("?")[0]
        url = parse_url(args.url if has_scheme else f"https://{args.url}")
    except UrlError as error:
        print(printable(f"deny: {error}"))
        return 1
    decision = decider.decide(args.method, *url)
    lines = [f"{decision.action}: {args.method} {url}", f"  why: {decision.reason}"]
    if decision.rule:
        lines.append(f"  rule {decision.index + 1}: {decision.rule}")
    if decision.backend:
        lines.append(f"  backend: {decision.backend.api} at {decision.backend.url}")
    if decision.action == "allow" and (decision.backend or decision.rule and decision.rule.guarded):
        lines.append("  its body is checked too, when it is sent")
    if decision is NO_RULE and (line := rule_for(args.method, *url[:4])):
        lines.append(f"  to allow it, add: {line}")
    print("\n".join(map(printable, lines)))
    return 0 if decision.action == "allow" else 1
