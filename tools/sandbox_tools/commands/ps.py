"""List your live sandboxes, the oldest first, with their published ports and their commands.

examples:
  sandbox-gateway ps
  sandbox-gateway ps --json
"""

import argparse
import json
import shlex
from datetime import datetime

from sandbox_gateway.link.wire import Message
from sandbox_policy.errors import printable
from sandbox_tools.authoring.output import tell
from sandbox_tools.live import runs

_HEAD, _TAIL = 30, 50  # Of a long command. A policy's flags come before the user's own words.
_HEADS = ("ID", "PID", "STATE", "STARTED", "PORTS", "FOLDER", "WORKSPACE", "COMMAND")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="one JSON object for each")


def run(args: argparse.Namespace) -> int:
    found = sorted(runs.listed(), key=lambda each: each.get("started", 0))
    if args.json:
        for each in found:
            print(json.dumps(each))
    elif found:
        rows = [_HEADS, *(tuple(map(printable, _row(each))) for each in found)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            print("  ".join(map(str.ljust, row, widths)).rstrip())
    else:
        tell("no sandbox is running")
    return 0


def _row(run: Message) -> tuple[str, ...]:
    first = run["id"], str(run.get("pid", "-")), run["state"]
    if run["state"] == "paused":
        return *first, "-", "-", "-", "-", "-"
    started = datetime.fromtimestamp(run["started"]).strftime("%Y-%m-%d %H:%M")
    ports = ",".join(f"{port['host']}:{port['inside']}" for port in run["ports"])
    commands = [shlex.join(argv) for argv in run["commands"]] or ["-"]
    command = commands[0]
    if len(command) > _HEAD + _TAIL:
        command = f"{command[:_HEAD]}...{command[-_TAIL:]}"
    more = f" (+{len(commands) - 1})" if commands[1:] else ""
    return *first, started, ports or "-", run["workdir"], run["workspace"] or "-", command + more
