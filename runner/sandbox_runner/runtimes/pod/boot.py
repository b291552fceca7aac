"""Pid 1 of the agent's container: the checklist, then the command, under the same controls."""

import os
import re
import select
import signal
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

from sandbox_policy.errors import printable
from sandbox_runner.errors import SandboxError
from sandbox_runner.host.checklist import report
from sandbox_runner.inside import daemons, privileges, rlimits, seccomp, spawn, wire
from sandbox_runner.inside.probes import run_checklist
from sandbox_runner.run.outcome import TIMED_OUT, exit_code
from sandbox_runner.runtimes.pod.evidence import quarantine

_QUARANTINED = 123
_RELAY_START_SECONDS = 120
_SERVICE_LINK = re.compile(r"\w+_SERVICE_(HOST|PORT)\w*=.*|\w+_PORT=\w+://.*|\w+_PORT_\d+_\w+=.*")


def main(port: str) -> int:
    if os.getpid() != 1:  # Otherwise the command could kill its supervisor.
        raise SandboxError("this is not pid 1 of its container", "turn off shareProcessNamespace")
    relay = _connect(int(port))
    setup = wire.receive(relay)[0]
    for path, data in setup["files"].items():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_bytes(bytes.fromhex(data))
    rlimits.apply_rlimits({"open_files": setup["open_files"]})
    privileges.drop_privileges()
    seccomp.install(bytes.fromhex(setup["seccomp"]), notify=False)

    targets = setup["targets"]
    targets["credential"] = list(map(_identity, targets["credential"]))
    wire.send(relay, {"op": "results", "results": run_checklist(targets, daemons.Watch().scan)})
    results = [report.Result(*result) for result in wire.receive(relay)[0]["results"]]
    print(report.as_text(results), file=sys.stderr, flush=True)
    if not all(result.passed for result in results):
        raise SandboxError(
            "the escape checklist failed, so the command was not started",
            "use a network plugin that enforces NetworkPolicy, and the manifests as written",
        )
    image = {k: v for k, v in os.environ.items() if not _SERVICE_LINK.fullmatch(f"{k}={v}")}
    return _supervise(relay, setup, image | setup["env"])


def _connect(port: int) -> socket.socket:
    deadline = time.monotonic() + _RELAY_START_SECONDS
    while time.monotonic() < deadline:
        with suppress(ConnectionRefusedError):
            return socket.create_connection(("127.0.0.1", port))
        time.sleep(0.1)
    raise SandboxError("the relay container does not answer", "read its log")


def _identity(path: str) -> tuple[str, int, int]:
    """The credential probe fails on a file with this size and time: here, on any that exists."""
    try:
        status = os.stat(path)
    except OSError:
        return path, -1, 0
    return path, status.st_size, int(status.st_mtime)


def _supervise(relay: socket.socket, setup: wire.Message, env: dict[str, str]) -> int:
    # From here on the writable files are the command's, so nothing more may be imported.
    sys.path.clear()
    watch, started = daemons.Watch(setup["daemons"]), time.time()
    deadline = time.monotonic() + setup["time"]
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        command = spawn.start(setup["argv"], env, (0, 1, 2))
    except OSError as error:
        _say(f"{setup['argv'][0]}: {error.strerror}")
        return exit_code({"errno": error.errno, "stage": "exec"})
    watch.started(command)
    signal.signal(signal.SIGTERM, lambda number, _: _forward(command, number))
    status = None
    while time.monotonic() < deadline:
        if select.select([relay], [], [], daemons.INTERVAL / 2)[0]:
            message = wire.receive(relay)[0]
            if message["op"] == "flushed" and status is not None:
                return exit_code({"status": status})
            event = message["event"]
            _say(f"refused {event.get('method', '')} {event.get('url', '')}: {event['reason']}")
            if message["quarantine"]:  # The gateway has cut the network already.
                evidence = quarantine(event, setup["writable"], started)
                wire.send(relay, {"op": "event", "event": evidence})
                _say("quarantined; the evidence is in the relay container's log")
                return _QUARANTINED
        for event in watch.scan():
            _say(str(event["reason"]))
            wire.send(relay, {"op": "event", "event": event})
        if (ended := _reap(command)) is not None:
            status = ended
            wire.send(relay, {"op": "flush"})  # A violation in its last moment still counts.
    _say(f"stopped at the time limit of {setup['time']:g} s")
    return TIMED_OUT


def _forward(pid: int, number: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, number)


def _reap(command: int) -> int | None:
    found = None
    with suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            if child[0] == command:
                found = os.waitstatus_to_exitcode(child[1])
    return found


def _say(text: str) -> None:
    print(f"sandbox-run: {printable(text[:500])}", file=sys.stderr, flush=True)
