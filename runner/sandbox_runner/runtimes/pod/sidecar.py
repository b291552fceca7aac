"""The container beside the agent: its link to the gateway, and the log that it cannot write."""

import json
import signal
import socket
import sys
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

from sandbox_gateway.link.audit.writer import AuditWriter
from sandbox_gateway.link.client import Attached
from sandbox_gateway.link.remote import Relay
from sandbox_gateway.link.wire import LinkError
from sandbox_policy.sealed import Policy, from_json
from sandbox_runner.errors import SandboxError
from sandbox_runner.host.checklist import report
from sandbox_runner.host.checklist.targets import portable_targets
from sandbox_runner.inside import seccomp, wire
from sandbox_runner.plan import heal

_VERSION = 1
_TRUST_DIR = "/tmp/.sandbox-gateway"
_TOKEN = "/var/run/secrets/kubernetes.io/serviceaccount/token"
_GATEWAY_START_SECONDS = 600
_DROP_SECONDS = 3  # A NetworkPolicy drops packets, so its probe can only wait.


def main(port: str, policy_dir: str, secret_dir: str, gateway: str, *blocked: str) -> int:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    policy = from_json(Path(policy_dir, "sealed.json").read_bytes())
    run = json.loads(Path(policy_dir, "run.json").read_bytes())
    if run["v"] != _VERSION:
        raise SandboxError("another release wrote these manifests", "use an image of that release")
    # One connection, ever. A restarted relay would offer another, but by then the run has ended.
    with socket.create_server(("127.0.0.1", int(port))) as listener:
        agent = listener.accept()[0]
    sending = threading.Lock()

    def tell(op: str, **fields: object) -> None:
        with sending, suppress(OSError):
            wire.send(agent, {"op": op, **fields})

    def refused(event: wire.Message) -> None:
        if not event.get("probe"):
            tell("refusal", event=event, quarantine=heal.response(policy, event) != "log")

    ca, cert, key = (Path(secret_dir, name) for name in ("ca.pem", "client.pem", "client.key"))
    with agent, closing(Relay(gateway, ca=ca, cert=cert, key=key, on_refusal=refused)) as relay:
        setup = _attach(relay, policy)
        targets = portable_targets(policy, ("127.0.0.1", relay.port))
        targets["host"] |= {"direct": list(map(_address, blocked)), "patience": _DROP_SECONDS}
        targets |= {"write": ["/", "/etc", "/usr"], "policy": [f"{policy_dir}/policy.yaml"]}
        targets["credential"] = [_TOKEN, str(key)]
        limits = policy.process.limits
        tell(
            "setup",
            argv=run["argv"],
            env=run["env"] | setup.env,
            files={path: data.hex() for path, data in setup.files.items()},
            targets=targets,
            seccomp=seccomp.compile_filter(policy.process, notify=False).hex(),
            daemons=policy.process.daemons,
            open_files=limits.open_files,
            time=limits.time,
            writable=policy.filesystem.write,
        )
        with closing(AuditWriter(sys.stdout.fileno(), socket.gethostname(), policy.digest)) as log:
            results = report.read_results(targets, wire.receive(agent)[0]["results"])
            log.record(report.event(results))
            if all(result.passed for result in results):
                relay.hand_over()
            tell("verdict", results=results)
            with suppress(EOFError, ConnectionError):
                while True:
                    if (message := wire.receive(agent)[0])["op"] == "flush":
                        with suppress(LinkError):
                            relay.flush()
                        tell("flushed")
                    else:
                        log.record(message["event"])
    signal.pause()  # The kubelet restarts a sidecar that exits.
    return 0


def _attach(relay: Relay, policy: Policy) -> Attached:
    """The gateway's pods are created with this one, and may still be starting."""
    deadline = time.monotonic() + _GATEWAY_START_SECONDS
    while True:
        try:
            return relay.attach(policy.digest, ("127.0.0.1", 0), _TRUST_DIR)
        except LinkError as error:
            if "cannot reach" not in error.cause or time.monotonic() > deadline:
                raise
            time.sleep(1)


def _address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if ":" in host or not port.isdigit():
        raise SandboxError(
            f"{text} is not the IPv4 address of a Service, so the NetworkPolicy cannot be probed",
            "create the manifests in their order, on a cluster with IPv4 Services",
        )
    return host, int(port)
