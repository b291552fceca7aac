"""Delete kept copies. Their changes cannot be brought back."""

import argparse
from contextlib import ExitStack, closing

from sandbox_runner.workspace import kept
from sandbox_tools.authoring.output import tell


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", metavar="NAME", nargs="+", help="as `workspaces list` shows it")


def run(args: argparse.Namespace) -> int:
    with ExitStack() as stack:  # All are taken first, so that one wrong name drops none.
        taken = [stack.enter_context(closing(kept.take(n))) for n in dict.fromkeys(args.names)]
        for workspace in taken:
            workspace.drop()
            tell(f"dropped {workspace.name}")
    return 0
