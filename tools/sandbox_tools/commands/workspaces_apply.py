"""Carry a kept copy's changes over to your files, and then remove it.

A file that you have changed since the run began is left as it is. Then the rest is applied, the
copy stays, and the exit status is 1. To take the copy's version, move yours away and apply again.
Never do that under .git: merge the commit that is named instead.
"""

import argparse
from contextlib import closing

from sandbox_runner.workspace import kept
from sandbox_runner.workspace.apply import apply
from sandbox_runner.workspace.changes import compare
from sandbox_runner.workspace.review import RISKY
from sandbox_tools.authoring.output import tell


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="as `workspaces list` shows it")


def run(args: argparse.Namespace) -> int:
    with closing(kept.take(args.name)) as workspace:
        workspace.load()
        if workspace.record.quarantined:
            tell(kept.QUARANTINED)
        for step in compare(workspace):
            if workspace.grants.covers(step.path) and workspace.is_risky(step.path):
                tell(f"  {step.action:6}  {step.path}  {RISKY}")
        for sentence in apply(workspace):
            tell(sentence)
        if workspace.exists():
            tell(f"applied the rest. What is left is {kept.where(workspace.path)}")
            return 1
    tell(f"applied the changes to {workspace.record.workdir}")
    return 0
