"""Delete kept copies and named workspaces. What they alone hold cannot be brought back.

The branch sandbox/NAME stays.

examples:
  sandbox-gateway workspaces drop fix-login
"""

import argparse
from contextlib import ExitStack, closing, suppress

from sandbox_runner.errors import SandboxError
from sandbox_runner.workspace import kept
from sandbox_runner.workspace.record import Workspace
from sandbox_tools.authoring.output import tell
from sandbox_tools.workspaces import catch_up

_NAMED = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", metavar="NAME", nargs="+", help="as `workspaces list` shows it")
    parser.add_argument("--force", action="store_true", help="even if commits have not come back")


def run(args: argparse.Namespace) -> int:
    with ExitStack() as stack:  # All are taken first, so that one wrong name drops none.
        taken = [stack.enter_context(closing(kept.take(n))) for n in dict.fromkeys(args.names)]
        for workspace in taken:
            if (lost := _lost_commits(workspace)) and not args.force:
                raise SandboxError(
                    f"{workspace.name} was not dropped: {lost}", "add --force to lose them"
                )
        for workspace in taken:
            workspace.drop()
            tell(f"dropped {workspace.name}")
    return 0


def _lost_commits(workspace: Workspace) -> str:
    if not catch_up(workspace):
        return "its commits cannot come back"
    with suppress(SandboxError):  # A damaged record can only be dropped.
        workspace.load()
        if staying := workspace.record.staying:
            return f"it alone has the commits of {', '.join(staying[:_NAMED])}"
    return ""
