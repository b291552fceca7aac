"""Run a command in a live sandbox, under the same policy and limits as the one that runs there.

It has a terminal if you do. The exit status is the command's, or one of sandbox-run's own.

examples:
  sandbox-gateway exec 5b1e -- bash
  sandbox-gateway exec 5b1e0c9a77d2 -- git status --short
"""

import argparse
import os

from sandbox_runner.cli.interrupt import die_of_interrupt
from sandbox_runner.errors import SandboxError
from sandbox_runner.plan.exits import FAILED
from sandbox_runner.run.outcome import Outcome
from sandbox_tools.authoring.output import tell
from sandbox_tools.live import runs
from sandbox_tools.live.joined import Joined


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help="an id, its start, or a workspace")
    parser.add_argument("command", metavar="-- CMD", nargs=argparse.REMAINDER)


def run(args: argparse.Namespace) -> int:
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass  # A standard stream was closed, and the socket would have taken its place.
    os.close(fd)
    try:
        if not args.command:
            raise SandboxError("no command was given", "write `sandbox-gateway exec ID -- bash`")
        with runs.reach(runs.resolve(args.id)) as sock:
            joined = Joined(sock)
            answer = joined.run(args.command)
    except SandboxError as error:
        _say(str(error))
        return FAILED
    _say(answer["message"])
    if answer["op"] == "ended":
        outcome = Outcome()
        outcome.end(answer["reason"])
        return outcome.exit_code
    terminal = joined.terminal
    if answer["interrupted"] and terminal and terminal.interrupt_was_typed:
        return die_of_interrupt(whole_job=terminal.is_ours())
    if answer["interrupted"] and joined.interrupted:
        return die_of_interrupt()
    return int(answer["status"])


def _say(text: str) -> None:
    for line in f"sandbox-gateway: {text}".splitlines() if text else ():
        tell(line)
