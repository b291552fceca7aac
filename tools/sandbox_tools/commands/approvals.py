"""Answer the requests that wait for approval under `-> ask`, in any of this user's gateways.

On a terminal it waits and asks about each one. An answer covers that one request, or with `for=`
its host for that long. No answer is a refusal. Exit 1 if the named request no longer waits.

examples:
  sandbox-gateway approvals
  sandbox-gateway approvals list --json
  sandbox-gateway approvals show 3fa9c1d2
  sandbox-gateway approvals approve 3fa9c1d2
"""

import argparse
import json
import select
import sys
import termios
import time

from sandbox_gateway.link.approvals import describe, extent, headline, query
from sandbox_gateway.link.wire import LinkError, Message
from sandbox_policy.errors import PolicyError, printable

_POLL = 0.25


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=["list", "show", "approve", "deny"])
    parser.add_argument("id", nargs="?", metavar="ID", help="the request, as `list` names it")
    parser.add_argument("--sandbox", metavar="ID", help="list or ask about this sandbox only")
    parser.add_argument("--json", action="store_true", help="one JSON object for each request")


def run(args: argparse.Namespace) -> int:
    try:
        if args.action in ("show", "approve", "deny"):
            if args.id:
                return _do(args.action, args.id, args.json)
            raise PolicyError(
                f"`{args.action}` needs a request's id", "`approvals list` shows them"
            )
        if args.action is None and sys.stdin.isatty() and not args.json:
            return _watch(args.sandbox)
        requests = _waiting(args.sandbox)
    except LinkError as error:
        raise PolicyError(error.cause, error.fix) from None
    for request in requests:
        print(json.dumps(request) if args.json else headline(request))
    if not requests and not args.json:
        print("no request waits", file=sys.stderr)
    return 0


def _do(action: str, key: str, as_json: bool = False) -> int:
    approve = action == "approve"
    for request in query("list" if action == "show" else "answer", approval=key, approve=approve):
        if action == "show":
            print(json.dumps(request) if as_json else describe(request, whole=True))
        else:
            print("approved" if approve else "refused", headline(request))
        return 0
    print(printable(f"no request {key} waits"), file=sys.stderr)
    return 1


def _watch(sandbox: str | None) -> int:
    print("Waiting for requests. Ctrl-C ends this, and unanswered ones are refused.", flush=True)
    try:
        while True:
            for request in _waiting(sandbox)[:1]:
                _prompt(request)
            time.sleep(_POLL)
    except (KeyboardInterrupt, EOFError):
        print()
        return 0


def _prompt(request: Message) -> None:
    key = request["approval"]
    termios.tcflush(sys.stdin, termios.TCIFLUSH)  # What was typed for another is no answer to it.
    print(
        f"\n{describe(request, whole=False)}\nAllow {extent(request)}? [y/N] ", end="", flush=True
    )
    # Even if the sandbox withdraws it, the prompt stays, so that a "y" never lands on a swap.
    if not select.select([sys.stdin], [], [], max(0.0, request["expires"] - time.time()))[0]:
        print("\nno answer in time: refused")
        return
    _do("approve" if input().strip().lower() in ("y", "yes") else "deny", key)


def _waiting(sandbox: str | None) -> list[Message]:
    return [request for request in query("list") if sandbox in (None, request["sandbox"])]
