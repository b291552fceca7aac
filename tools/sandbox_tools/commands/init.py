"""Write a first policy for the project in this folder.

With no --preset, the project's files choose them. Package hosts come from your own pip and npm
settings, never from the project's.

examples:
  sandbox-gateway init
  sandbox-gateway init --preset claude-code --preset python
  sandbox-gateway init --preset github --repo acme/widgets -o ci-policy.yaml
"""

import argparse
import shlex
from pathlib import Path

from sandbox_policy.load.loader import parse_policy
from sandbox_tools.authoring import init, output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-p", "--preset", action="append", choices=init.presets(), help="use this one; repeatable"
    )
    parser.add_argument("--list", action="store_true", help="describe the presets")
    parser.add_argument("--repo", metavar="OWNER/NAME", help="for github (default: from origin)")
    output.add_arguments(parser, default="sandbox-policy.yaml")


def run(args: argparse.Namespace) -> int:
    if args.list:
        for name, header in init.presets().items():
            print(f"{name:<14}{header['about']}")
        return 0
    project = Path.cwd()
    names = args.preset or init.detect(project)
    made = init.starter(project, [*names, "github"] if args.repo else names, args.repo)
    parse_policy(made.text, name="the generated policy")
    output.save(made.text, args.output, force=args.force)
    for note in made.notes:
        output.tell(f"note: {note}")
    if args.output != "-":
        output.tell(
            f"Wrote {args.output} ({', '.join(made.presets) or 'no preset'}). Read it, then:"
        )
        policy = shlex.quote(args.output)
        output.tell(f"  sandbox-run --policy {policy} --audit-log run.jsonl -- {made.command}")
    return 0
