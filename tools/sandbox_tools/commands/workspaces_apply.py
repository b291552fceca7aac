"""Carry a kept copy's changes over to your files, and then remove it.

A file that you have changed since the run began is left as it is. Then the rest is applied, the
copy stays, and the exit status is 1. To take the copy's version, move yours away and apply again.
Never do that under .git: merge the commit that is named instead.
A named workspace stays, and its files arrive as uncommitted changes.
The copy of a quarantined run takes a yes on a terminal, or --quarantined.

examples:
  sandbox-gateway workspaces apply 5b1e0c9a77d2
"""

import argparse
import os
from contextlib import closing

from sandbox_runner.cli.confirm import confirmed
from sandbox_runner.errors import SandboxError
from sandbox_runner.workspace import kept
from sandbox_runner.workspace.apply import apply, apply_checkout
from sandbox_runner.workspace.changes import Changes
from sandbox_runner.workspace.review import RISKY
from sandbox_tools.authoring.output import tell
from sandbox_tools.workspaces import opened


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="as `workspaces list` shows it")
    parser.add_argument("--keep-ignored", action="store_true", help="also what git ignores")
    parser.add_argument(
        "--quarantined", action="store_true", help="do not ask, even if its run was quarantined"
    )


def run(args: argparse.Namespace) -> int:
    with opened(args.name, args.keep_ignored) as workspace:
        if workspace.record.quarantined:
            tell(kept.QUARANTINED)
        with closing(Changes(workspace)) as steps:
            for step in steps:
                if workspace.grants.covers(step.path) and workspace.is_risky(step.path):
                    tell(f"  {step.action:6}  {step.path}  {RISKY}")
        if workspace.record.quarantined and not args.quarantined and not _confirmed():
            tell("nothing was applied")
            return 1
        if workspace.is_checkout:
            sentences, whole = apply_checkout(workspace)
        else:
            sentences, whole = apply(workspace), not workspace.exists()
        for sentence in sentences:
            tell(sentence)
        if not whole:
            tell(f"applied the rest. What is left is {kept.where(workspace.path)}")
            return 1
    tell(f"applied the changes to {workspace.record.workdir}")
    return 0


def _confirmed() -> bool:
    if not (os.isatty(0) and os.isatty(1)):
        raise SandboxError(
            "a quarantined copy takes its yes only from a terminal",
            "read `workspaces diff`, and in a script add --quarantined",
        )
    return confirmed("apply them all the same")
