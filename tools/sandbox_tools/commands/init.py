"""Write a first policy for the project in this folder.

With no --preset, the project's files and the agents that you have choose them. Package hosts come
from your own tools' settings, never from the project's.

examples:
  sandbox-gateway init --save
  sandbox-gateway init
  sandbox-gateway init --preset claude-code --preset python
  sandbox-gateway init --preset github --repo acme/widgets -o ci-policy.yaml
"""

import argparse
import shlex
from pathlib import Path

from sandbox_policy.errors import PolicyError
from sandbox_policy.load.loader import parse_policy
from sandbox_tools.authoring import init, output

_DEFAULT = "sandbox-policy.yaml"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-p", "--preset", action="append", choices=init.presets(), help="use this one; repeatable"
    )
    parser.add_argument("--list", action="store_true", help="describe the presets")
    parser.add_argument("--repo", metavar="OWNER/NAME", help="for github (default: from origin)")
    parser.add_argument(
        "--save", action="store_true", help="keep it outside the project; sandbox-run finds it"
    )
    output.add_arguments(parser, default=_DEFAULT)


def run(args: argparse.Namespace) -> int:
    if args.list:
        for name, header in init.presets().items():
            print(f"{name:<14}{header['about']}")
        return 0
    if args.save and args.output != _DEFAULT:
        raise PolicyError("--save picks the file itself", "leave out -o, or --save")
    project = Path.cwd()
    names, notes = (args.preset, []) if args.preset else init.detect(project)
    made = init.starter(project, [*names, "github"] if args.repo else names, args.repo)
    parse_policy(made.text, name="the generated policy")
    if args.save:
        path, flags = output.keep(made.text, str(project), force=args.force), ""
    else:
        output.save(made.text, path := args.output, force=args.force)
        flags = f"--policy {shlex.quote(path)} --audit-log run.jsonl -- "
    for note in notes + made.notes:
        output.tell(f"note: {note}")
    if path != "-":
        output.tell(f"Wrote {path} ({', '.join(made.presets) or 'no preset'}). Read it, then:")
        output.tell(f"  sandbox-run {flags}{made.command}")
    return 0
