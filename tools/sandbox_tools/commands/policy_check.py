"""Validate a policy, and warn of rules that cannot match and of risky mixes of rights.

It also says the most that can leave to each host. Exits 0 if it is valid and 2 if not.

examples:
  sandbox-gateway policy check sandbox-policy.yaml
  sandbox-gateway policy check --strict policies/*.yaml
"""

import argparse
import sys

from sandbox_policy.errors import PolicyError, printable
from sandbox_policy.load.bases import Extended
from sandbox_policy.load.document import Document
from sandbox_policy.load.loader import parse_policy
from sandbox_policy.load.source import read_text
from sandbox_policy.sealed import Policy
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import rundir
from sandbox_tools.authoring import bounds, packages
from sandbox_tools.authoring.lint import decimal_sizes, findings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", metavar="F", nargs="+")
    parser.add_argument("--strict", action="store_true", help="exit 2 on a warning too")
    parser.add_argument("--ceiling", metavar="F", help="exit 2 if it has a right beyond F")


def run(args: argparse.Namespace) -> int:
    status = 0
    for name in args.files:
        try:
            text = read_text(name)
            policy = parse_policy(text, name=name)
            bound = policy.bases or rundir.ceilings(args.ceiling)
            notes = _hold(policy._replace(source=name), args.ceiling) if bound else []
        except (PolicyError, SandboxError) as error:
            print(error, file=sys.stderr)
            status = 2
            continue
        found = [*findings(policy), *packages.findings(policy)]
        source = Document(text, name)
        extended = Extended(source.data, source, name) if policy.bases else None
        for place, cause, fix in found:
            origin, where = extended.origin(place) if extended else (source, place)
            print((origin or source).error_at(where, f"warning: {cause}", fix), file=sys.stderr)
        notes += decimal_sizes(extended.data if extended else source.data)
        for note in (*notes, *bounds.notes(policy), *packages.notes(policy)):
            print(printable(f"{name}: note: {note}"), file=sys.stderr)
        warned = f", {len(found)} warning{'s' * (len(found) != 1)}" if found else ""
        print(printable(f"{name}: valid{warned}; seal {policy.digest}"))
        if found and args.strict:
            status = 2
    return status


def _hold(policy: Policy, ceiling: str | None) -> list[str]:
    from sandbox_tools.authoring import binding  # noqa: PLC0415
    from sandbox_tools.authoring.inside import Inside, as_it_runs  # noqa: PLC0415

    held = as_it_runs(policy, ceiling)
    if held.ceilings:
        Inside(held).plan()
    return list(binding.notes(policy, held))
