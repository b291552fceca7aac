"""Check a policy against a file of expected decisions. Nothing is resolved, sent or run.

Exits 0 if all hold, 1 if one does not, and 2 if a file is not valid. The file looks like this:

  version: 1
  expect:
    - GET https://api.example.com/v1/models -> allow
    - write .git/hooks/pre-commit -> deny

examples:
  sandbox-gateway policy test sandbox-policy.yaml expected.yaml
"""

import argparse
import re
from collections.abc import Iterator

from sandbox_policy.errors import printable
from sandbox_policy.load.document import Document
from sandbox_policy.load.loader import load_policy
from sandbox_policy.load.source import read_text
from sandbox_policy.rules import ACTIONS, METHODS
from sandbox_tools.authoring.inside import VERBS, as_it_runs
from sandbox_tools.commands.policy_explain import Explainer

_CASE = re.compile(r"(\S+)\s+(\S.*)(?:->|→)\s*(\w+)")
_FORM = "write it like `GET https://api.example.com/v1 -> allow` or `read ~/.ssh -> deny`"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("policy", metavar="F", help="the policy file")
    parser.add_argument("expected", metavar="EXPECTED", help="the file of expected decisions")
    parser.add_argument("--ceiling", metavar="F", help="as under `sandbox-run --ceiling F`")


def run(args: argparse.Namespace) -> int:
    explainer = Explainer(as_it_runs(load_policy(args.policy), args.ceiling))
    document = Document(read_text(args.expected), args.expected)
    cases, failed = list(_cases(document)), 0
    for index, (verb, what, expected) in enumerate(cases):
        action, (_, *why) = explainer.explain(verb, what, [])
        if action != expected:
            failed += 1
            line = document.error_at(("expect", index), "", "").line
            print(printable(f"{args.expected}:{line}: {verb} {what}: {action}, not {expected}"))
            for reason in why:
                print(printable(f"  {reason}"))
    print(f"{len(cases) - failed} of {len(cases)} decisions are as expected.")
    return int(bool(failed))


def _cases(document: Document) -> Iterator[tuple[str, str, str]]:
    data = document.data if isinstance(document.data, dict) else {}
    for key in data.keys() - {"version", "expect"}:
        raise document.error_at((key,), f"{key}: unknown key", "use `version` and `expect`")
    if data.get("version") not in (None, "1"):
        raise document.error_at(("version",), "this build reads version 1", "write `version: 1`")
    if not (isinstance(items := data.get("expect"), list) and items):
        raise document.error_at(("expect",), "there is no list under `expect`", _FORM)
    for index, item in enumerate(items):
        found = _CASE.fullmatch(item.strip()) if isinstance(item, str) else None
        if not found or found[3].lower() not in ACTIONS:
            raise document.error_at(("expect", index), "this is not an expected decision", _FORM)
        verb, what = found[1].upper(), found[2].strip()
        # A misspelt verb would be refused as a method, and so pass for a deny.
        if verb not in VERBS and (verb not in METHODS - {"ANY"} or " " in what):
            cause = "this is not one method and a URL, nor `read`, `write`, `env` or `call`"
            raise document.error_at(("expect", index), cause, _FORM)
        yield verb, what, found[3].lower()
