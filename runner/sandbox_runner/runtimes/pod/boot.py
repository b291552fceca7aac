"""Pid 1 of the command's container: init, with the sidecar as its supervisor."""

import os
import re
import signal
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

from sandbox_gateway.link import wire
from sandbox_runner.errors import SandboxError
from sandbox_runner.inside import init
from sandbox_runner.inside.confine import confine
from sandbox_runner.inside.messages import Checklist, Signal, Spawn
from sandbox_runner.runtimes.pod.evidence import quarantine

_SIDECAR_START_SECONDS = 120
_SERVICE_LINK = re.compile(r"\w+_SERVICE_(HOST|PORT)\w*=.*|\w+_PORT=\w+://.*|\w+_PORT_\d+_\w+=.*")


def main(port: str) -> int:
    if os.getpid() != 1:  # Otherwise the command could kill init.
        raise SandboxError("this is not pid 1 of its container", "turn off shareProcessNamespace")
    sidecar = _connect(int(port))
    setup = wire.receive(sidecar)[0]
    for path, data in setup["files"].items():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_bytes(bytes.fromhex(data))
    confine(setup["controls"])
    _Init(sidecar, setup).serve()
    raise EOFError


class _Init(init.Server):
    """It also does what the sidecar cannot from another container."""

    def __init__(self, sidecar: socket.socket, setup: wire.Message) -> None:
        super().__init__(sidecar, setup["daemons"])
        self._writable, self._started = setup["writable"], time.time()

    def on_checklist(self, message: Checklist, fds: list[int]) -> None:
        targets = message["targets"]
        targets["credential"] = list(map(_identity, targets["credential"]))
        super().on_checklist(message, fds)

    def on_spawn(self, message: Spawn, fds: list[int]) -> None:
        image = {k: v for k, v in os.environ.items() if not _SERVICE_LINK.fullmatch(f"{k}={v}")}
        own: Spawn = {"env": image | message["env"], "cwd": ".", "stdio": ["fd"] * 3}
        self._started = time.time()
        super().on_spawn(message | own, [0, 1, 2])
        stop: Signal = {"id": message["id"], "signal": signal.SIGTERM, "whom": "process"}
        signal.signal(signal.SIGTERM, lambda *_: self.on_signal(stop, []))

    def on_print(self, message: wire.Message, fds: list[int]) -> None:
        print(message["text"], file=sys.stderr, flush=True)

    def on_quarantine(self, message: wire.Message, fds: list[int]) -> None:
        evidence = quarantine(message["event"], self._writable, self._started)
        wire.send(self._channel, {"op": "event", "event": evidence})
        print("sandbox-run: quarantined; the evidence is in the sidecar's log", file=sys.stderr)
        # To close on unread messages would reset the connection, and might lose the evidence.
        self._channel.shutdown(socket.SHUT_WR)
        self._channel.settimeout(10)
        with suppress(OSError):
            while self._channel.recv(1 << 16):
                pass
        self.on_end(message, fds)

    def on_end(self, message: wire.Message, fds: list[int]) -> None:
        sys.exit(message["status"])


def _connect(port: int) -> socket.socket:
    deadline = time.monotonic() + _SIDECAR_START_SECONDS
    while time.monotonic() < deadline:
        with suppress(ConnectionRefusedError):
            return socket.create_connection(("127.0.0.1", port))
        time.sleep(0.1)
    raise SandboxError("the sidecar (the container `relay`) does not answer", "read its log")


def _identity(path: str) -> tuple[str, int, int]:
    """The credential probe fails on a file with this size and time: here, on any that exists."""
    try:
        status = os.stat(path)
    except OSError:
        return path, -1, 0
    return path, status.st_size, int(status.st_mtime)
