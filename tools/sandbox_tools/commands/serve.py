"""Run a gateway for many sandboxes, and for any client that can use a proxy.

The one line on stdout is the address for `sandbox-run --gateway`; it comes once all is listening.
The policy is a ceiling: a sandbox's request must pass its own policy and this one. SIGTERM lets
requests under way finish.

examples:
  sandbox-gateway serve --policy ceiling.yaml --audit-log audit.jsonl --workers 4
  sandbox-gateway serve --policy p.yaml --listen 127.0.0.1:3128 --ca-dir ca
  curl --proxy 127.0.0.1:3128 --cacert ca/ca.pem https://api.example.com/v1/models
"""

import argparse
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from sandbox_gateway.link.messages import Sought
    from sandbox_policy.sealed import Policy

_Number = TypeVar("_Number", int, float)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    address: dict[str, Any] = {"type": _address, "metavar": "HOST:PORT"}
    add("--policy", required=True, metavar="F", help="the policy, which is the ceiling")
    add("--listen", **address, help="a proxy port for any client; no key is added for these")
    add("--ca-dir", metavar="D", help="keep the CA here; D/ca.pem is its certificate")
    add("--audit-log", metavar="F", help="append every decision to this file; SIGHUP reopens it")
    add("--audit-key", metavar="F", help="sign the log's closing record with this Ed25519 key")
    add("--workers", type=_within(int, 1, 256), default=1, metavar="N", help="default 1")
    add("--socket", metavar="PATH", help="a fixed place for the socket that runs link to")
    add("--group", metavar="NAME", help="serve this Unix group too; budgets are by user and day")
    add("--state-dir", metavar="D", help="keep the group's budgets here, across restarts")
    add("--admin", **address, help="serve /healthz and /metrics here")
    add(
        "--drain",
        type=_within(float, 0, 86400),
        default=25.0,
        metavar="SECONDS",
        help="how long SIGTERM waits for requests under way (default 25)",
    )
    add("--remote", **address, help="a TLS port for sandboxes on other machines")
    add("--client-ca", metavar="F", help="the CA that signs those sandboxes' certificates")
    add(
        "--valkey",
        metavar="URL",
        default=os.environ.get("SANDBOX_GATEWAY_VALKEY") or None,
        help="share budgets between replicas; with a password, set SANDBOX_GATEWAY_VALKEY instead",
    )


def run(args: argparse.Namespace) -> int:
    from sandbox_gateway.serve.shared import serve  # --help and completion need none of it.  # noqa: PLC0415

    return serve(args, _gather, _vouch)


def _vouch(base: str) -> None:
    from sandbox_runner.host.vouching import refuse_writable  # noqa: PLC0415

    refuse_writable(base, "base", None)  # The runs that link to us have it hidden.


def _gather(policy: "Policy") -> "Sought":
    from sandbox_gateway.serve.processes import say  # noqa: PLC0415
    from sandbox_runner.host.leaks.gather import gather  # noqa: PLC0415

    return gather(policy, say)


def _address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not (host and port.isascii() and port.isdigit() and int(port) < 65536):
        raise argparse.ArgumentTypeError(f"{text!r} is not HOST:PORT, such as 127.0.0.1:3128")
    return host.strip("[]"), int(port)


def _within(kind: Callable[[str], _Number], least: int, most: int) -> Callable[[str], _Number]:
    def parse(text: str) -> _Number:
        try:
            if least <= (number := kind(text)) <= most:
                return number
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from {least} to {most}")

    return parse
