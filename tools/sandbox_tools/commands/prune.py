"""Delete old logs, evidence, homes and unpacked images. It lists them first, and asks.

What a live run uses stays, and so do workspaces, with the logs, evidence and homes of their runs.

examples:
  sandbox-gateway prune
  sandbox-gateway prune --only logs --only images --older-than 7d --yes
"""

import argparse
import os
import sys
import time
from collections.abc import Collection

from sandbox_policy.errors import printable
from sandbox_policy.units import parse_duration
from sandbox_tools.authoring.output import tell
from sandbox_tools.live import leftovers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--older-than",
        metavar="TIME",
        default="30d",
        help="since its last use (default: %(default)s)",
    )
    parser.add_argument("--only", action="append", choices=leftovers.KINDS, help="repeatable")
    parser.add_argument("--yes", action="store_true", help="do not ask")


def run(args: argparse.Namespace) -> int:
    kinds, going = dict.fromkeys(args.only or leftovers.KINDS), []
    for each, spared in leftovers.find(kinds, time.time() - parse_duration(args.older_than)):
        if spared:
            tell(f"keeping {each.path}: {spared}")
        else:
            going.append(each)
            day = time.strftime("%Y-%m-%d", time.localtime(each.used))
            print(printable(f"{each.kind:8}  {day}  {each.size / 2**20:9.1f} MiB  {each.path}"))
    sys.stdout.flush()
    if not going:
        tell("nothing to prune")
    elif args.yes or _agreed(going):
        gone = leftovers.remove(going)
        tell(f"deleted {_amount(gone)}")
        for each in (each for each in going if each not in gone):
            tell(f"left {each.path}: it has been used or removed meanwhile")
    else:
        tell(f"nothing was deleted; --yes would delete {_amount(going)}")
    return 0


def _agreed(going: Collection[leftovers.Leftover]) -> bool:
    if not (os.isatty(0) and os.isatty(1)):
        return False
    if any(each.kind == "homes" for each in going):
        print("A home holds an agent's logins and conversations.")
    print(f"Delete {_amount(going)}? [y/N] ", end="", flush=True)
    return os.read(0, 4096).strip().lower() in (b"y", b"yes")


def _amount(things: Collection[leftovers.Leftover]) -> str:
    return f"{len(things)} ({sum(each.size for each in things) / 2**20:.1f} MiB)"
