"""A person's side of the socket on which a gateway takes answers."""

import contextlib
import os
import socket

from sandbox_gateway.link import wire
from sandbox_gateway.link.shared import APPROVALS, peer_of
from sandbox_gateway.link.wire import Message
from sandbox_policy.errors import printable
from sandbox_policy.units import format_duration

_SHOWN_LINES = 20


def query(kind: str, **fields: object) -> list[Message]:
    """Send one message to each of this user's gateways; gather the requests that they name."""
    with open("/proc/net/unix", errors="replace") as table:
        names = {line.split()[-1] for line in table if f" @{APPROVALS}{os.geteuid()}/" in line}
    found = []
    for name in names:
        # A gateway can end at any moment, and its requests with it.
        with socket.socket(socket.AF_UNIX) as sock, contextlib.suppress(OSError):
            sock.settimeout(10)
            sock.connect("\0" + name[1:])
            if peer_of(sock)[1] != os.geteuid():  # Anyone can take such a name.
                continue
            sock.sendall(wire.encode(kind, **fields))
            inbox = wire.Inbox()
            while (message := inbox.next()) or inbox.receive(sock):
                if message and message["type"] != "request":
                    break
                if message:
                    found.append(message["request"])
    return sorted(found, key=lambda request: request["expires"])


def extent(request: Message) -> str:
    """What a yes would allow. An older gateway names no `for`."""
    if seconds := request.get("for"):
        return f"{request['host']}, within that rule, for {format_duration(seconds)}"
    return f"this one request to {request['url'].split('/')[2]}"


def headline(request: Message) -> str:
    url = request["url"] + (f"?{request['query']}" if request["query"] else "")
    return printable(
        f"{request['approval']}  {request['method']} {url}  "
        f"({request['size']} bytes, sandbox {request['sandbox']})"
    )


def describe(request: Message, whole: bool) -> str:
    # The bar marks the sandbox's own words, so that they cannot pass for ours.
    sent = [": ".join(pair) for pair in request["headers"]] + ["", *request["body"].split("\n")]
    shown = sent if whole else [line[:300] for line in sent[:_SHOWN_LINES]]
    lines = [f"  rule: {request['rule']}", *(f"  | {line}" for line in shown)]
    if shown != sent or request["cut"]:
        more = "" if whole else f": see `sandbox-gateway approvals show {request['approval']}`"
        lines.append(f"  there is more{more}")
    return "\n".join([headline(request), *map(printable, lines)])
