"""Show how a kept copy differs from your files as they are now, as `--review` does.

examples:
  sandbox-gateway workspaces diff fix-login
"""

import argparse
import sys
from contextlib import closing

from sandbox_runner.run.outputs import open_output
from sandbox_runner.workspace import kept
from sandbox_runner.workspace.changes import Changes
from sandbox_runner.workspace.patch import write_patch
from sandbox_runner.workspace.review import show
from sandbox_tools.authoring.output import tell
from sandbox_tools.workspaces import opened


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="as `workspaces list` shows it")
    parser.add_argument("--patch-out", metavar="F", help="write a patch for `git apply` instead")
    parser.add_argument("--keep-ignored", action="store_true", help="also what git ignores")


def run(args: argparse.Namespace) -> int:
    with opened(args.name, args.keep_ignored) as workspace:
        if args.patch_out is None:
            with closing(Changes(workspace)) as steps:
                show(workspace, steps, sys.stdout)
        else:
            with open_output(args.patch_out, None) as out:
                for sentence in write_patch(workspace, out):
                    tell(sentence)
        if workspace.record.quarantined:
            tell(kept.QUARANTINED)
    return 0
