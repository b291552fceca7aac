"""A pod's supervisor, in its second container: the remote link, the log, and the clock."""

import json
import math
import os
import select
import signal
import socket
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

from sandbox_gateway.link.audit.writer import AuditWriter
from sandbox_gateway.link.client import Attached
from sandbox_gateway.link.events import Event
from sandbox_gateway.link.remote import RemoteLink
from sandbox_gateway.link.wire import LinkError, Message, Unreachable
from sandbox_policy.errors import printable
from sandbox_policy.sealed import Policy, from_json
from sandbox_runner.errors import SandboxError
from sandbox_runner.host.checklist import printed, report
from sandbox_runner.host.checklist.targets import portable_targets
from sandbox_runner.host.filter import compile_filter
from sandbox_runner.inside.confine import Controls
from sandbox_runner.plan import heal
from sandbox_runner.plan.exits import FAILED, QUARANTINED, TIMED_OUT, exit_code
from sandbox_runner.run.commands import Init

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
    # One connection, ever. A restarted sidecar would offer another, but by then the run has ended.
    with socket.create_server(("127.0.0.1", int(port))) as listener:
        init = Init(listener.accept()[0])

    def refused(event: Event) -> None:
        if event.get("probe"):
            return
        if not event.get("quiet"):
            what = f"{event.get('method', '')} {event.get('url', '')}"
            _say(init, f"refused {what}: {event['reason']}")
        if heal.response(policy, event) != "log":  # The gateway has cut the network already.
            init.tell({"op": "quarantine", "event": event, "status": QUARANTINED})

    ca, cert, key = (Path(secret_dir, name) for name in ("ca.pem", "client.pem", "client.key"))
    link = RemoteLink(gateway, ca=ca, cert=cert, key=key, on_refusal=refused)
    with closing(init), closing(link):
        setup, process = _attach(link, policy), policy.process
        targets = portable_targets(policy, ("127.0.0.1", link.port))
        targets["host"] |= {"direct": list(map(_address, blocked)), "patience": _DROP_SECONDS}
        targets |= {"write": ["/", "/etc", "/usr"], "policy": [f"{policy_dir}/policy.yaml"]}
        targets["credential"] = [_TOKEN, str(key)]
        controls: Controls = {
            "rlimits": {"open_files": process.limits.open_files},
            "seccomp": compile_filter(process, notify=False).hex(),
            "notify": False,
        }
        files = {path: data.hex() for path, data in setup.files.items()}
        rights = {"daemons": process.may_detach, "writable": policy.filesystem.write}
        init.tell({"op": "setup", "files": files, "controls": controls, **rights})
        log = AuditWriter(sys.stdout.fileno(), socket.gethostname(), policy.digest)
        with closing(log), suppress(EOFError):  # Pid 1 ends by hanging up.
            status = FAILED
            if _passes(init, log, targets):
                link.hand_over()
                env = run["env"] | setup.env
                status = _run(init, log, link, run["argv"], env, process.limits.time)
            _ask(init, log, {"op": "end", "status": status})
    signal.pause()  # The kubelet restarts a sidecar that exits.
    return 0


def _passes(init: Init, log: AuditWriter, targets: Message) -> bool:
    answer = _ask(init, log, {"op": "checklist", "targets": targets})
    results = report.read_results(targets, answer["results"] if answer else [])
    log.record(report.event(results))
    init.tell({"op": "print", "text": printed.as_text(results)})
    if not (passed := all(result.passed for result in results)):
        _say(init, "the escape checklist failed, so the command was not started")
        _say(init, "fix: use a plugin that enforces NetworkPolicy, and the manifests as written")
    return passed


def _run(
    init: Init, log: AuditWriter, link: RemoteLink, argv: list[str], env: Message, seconds: float
) -> int:
    answer = _ask(init, log, {"op": "spawn", "argv": argv, "env": env}, seconds)
    if answer is None:
        _say(init, f"stopped at the time limit of {seconds:g} s")
        return TIMED_OUT
    if "errno" in answer:
        _say(init, f"{argv[0]}: {os.strerror(answer['errno'])}")
    with suppress(LinkError):
        link.flush()  # A violation in its last moment still counts.
    return exit_code(answer)


def _ask(init: Init, log: AuditWriter, what: Message, seconds: float = math.inf) -> Message | None:
    """Init's answer, or None if the time runs out. Its events go to the log meanwhile."""
    deadline = time.monotonic() + seconds
    with init.ask(what) as request:
        while request.answer is None and (left := deadline - time.monotonic()) > 0:
            if select.select([init], [], [], min(left, 3600))[0]:
                for event in init.receive():
                    log.record(event)
                    if event["kind"] == "daemon":
                        _say(init, event["reason"])
        return request.answer


def _say(init: Init, text: str) -> None:
    init.tell({"op": "print", "text": f"sandbox-run: {printable(text[:500])}"})


def _attach(link: RemoteLink, policy: Policy) -> Attached:
    """The gateway's pods are created with this one, and may still be starting."""
    deadline = time.monotonic() + _GATEWAY_START_SECONDS
    while True:
        try:
            return link.attach(policy.digest, ("127.0.0.1", 0), _TRUST_DIR)
        except Unreachable:
            if time.monotonic() > deadline:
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
