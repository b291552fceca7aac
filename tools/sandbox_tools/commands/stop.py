"""End live sandboxes. Their commands get SIGTERM, and whatever outlasts --grace is killed.

Each run then ends as usual: its log is closed, and a copy's changes are settled or kept.

examples:
  sandbox-gateway stop 5b1e
"""

import argparse
from contextlib import ExitStack, suppress

from sandbox_gateway.link import wire
from sandbox_policy.units import parse_duration
from sandbox_tools.live import runs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ids", metavar="ID", nargs="+", help="an id, its start, or a workspace")
    parser.add_argument("--grace", metavar="TIME", default="10s", help="(default: %(default)s)")


def run(args: argparse.Namespace) -> int:
    seconds = parse_duration(args.grace)
    with ExitStack() as stack:  # All are reached first, so that one wrong id stops none.
        ids = dict.fromkeys(map(runs.resolve, args.ids))
        reached = {each: stack.enter_context(runs.reach(each)) for each in ids}
        for sock in reached.values():
            with suppress(ConnectionError):
                wire.send(sock, {"op": "stop", "seconds": seconds})
        for sandbox, sock in reached.items():
            with suppress(EOFError):  # The run was quicker to exit than to answer.
                wire.receive(sock)
            print(f"stopped {sandbox}")
    return 0
