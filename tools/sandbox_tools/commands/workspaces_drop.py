"""Delete kept copies and named workspaces. What they alone hold cannot be brought back.

The branch sandbox/NAME stays. A workspace's home goes, with its conversations.

examples:
  sandbox-gateway workspaces drop fix-login
"""

import argparse
import itertools
import os
import stat
from contextlib import ExitStack, closing, suppress

from sandbox_policy.paths import nearest
from sandbox_runner.errors import SandboxError
from sandbox_runner.run.named import uncommitted
from sandbox_runner.workspace import kept
from sandbox_runner.workspace.changes import Changes
from sandbox_runner.workspace.record import Workspace
from sandbox_tools.authoring.output import tell
from sandbox_tools.workspaces import catch_up

_NAMED = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", metavar="NAME", nargs="+", help="as `workspaces list` shows it")
    parser.add_argument("--force", action="store_true", help="even if work has not come back")


def run(args: argparse.Namespace) -> int:
    with ExitStack() as stack:  # All are taken first, so that one wrong name drops none.
        taken = [stack.enter_context(closing(kept.take(n))) for n in dict.fromkeys(args.names)]
        for workspace in taken:
            lost = _lost_commits(workspace)
            if not args.force and (lost := lost or _lost_files(workspace)):
                fix = f"see `sandbox-gateway workspaces diff {workspace.name}`, or add --force"
                raise SandboxError(f"{workspace.name} was not dropped: {lost}", fix)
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


def _lost_files(workspace: Workspace) -> str:
    """Those that are neither committed nor applied. To drop a copy is to refuse its changes."""
    try:
        workspace.load()
    except SandboxError:
        return ""
    if not workspace.is_checkout:
        return ""
    try:
        dirty = uncommitted(workspace)
    except SandboxError as error:
        return f"it may have changes that are not committed: {error}"
    with closing(Changes(workspace)) as steps:
        lost = (s.path for s in steps if not stat.S_ISDIR(s.mode) and nearest(s.path, dirty))
        first = list(itertools.islice(lost, _NAMED))
    names = ", ".join(os.path.relpath(path, workspace.record.workdir) for path in first)
    return names and f"it alone has the changes to {names}"
