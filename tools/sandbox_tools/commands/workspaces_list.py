"""List the named workspaces and the copies that runs left unapplied, the newest first.

examples:
  sandbox-gateway workspaces list
"""

import argparse
import json
import os
import sys
from contextlib import closing, suppress
from datetime import datetime

from sandbox_policy.errors import printable
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import store
from sandbox_runner.workspace import kept
from sandbox_tools.workspaces import catch_up

_LOOSE = "kept-v1"  # Plain files, which the first release kept with no record.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="one JSON object for each")


def run(args: argparse.Namespace) -> int:
    entries = kept.entries()
    for entry in entries:
        if entry.record and entry.record.kind == "checkout" and not entry.in_use:
            with suppress(SandboxError), closing(kept.take(os.path.basename(entry.path))) as taken:
                catch_up(taken)
    for row in map(_row, entries):
        line = (
            f"{row['name']}  {row['state']:11}  {row['started'] or '':25}  {row['workdir'] or ''}"
        )
        print(json.dumps(row) if args.json else printable(line.rstrip()))
    if not entries and not args.json:
        print("no copy is kept", file=sys.stderr)
    if store.names(_LOOSE):
        place = printable(store.directory(_LOOSE))
        print(f"an earlier version kept files in {place}: copy or delete them", file=sys.stderr)
    return 0


def _row(entry: kept.Entry) -> dict[str, str | None]:
    record, state, started = entry.record, "unreadable", None
    if record:
        idle = "idle" if record.kind == "checkout" else "unapplied"
        state = "quarantined" if record.quarantined else idle
        started = datetime.fromtimestamp(record.started // 10**9).astimezone().isoformat()
    return {
        "name": os.path.basename(entry.path),
        "state": "in-use" if entry.in_use else state,
        "started": started,
        "workdir": record.workdir if record else None,
        "path": entry.path,
    }
