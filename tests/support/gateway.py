"""Run the real `sandbox-gateway serve`.

with Gateway(tmp_path, policy(rules=[f"GET {origin.url()} -> allow"]), env=origin.env) as gw:
    gw.request("GET", origin.url("/x")).status     # through --listen
    gw.address                                     # for --gateway
gw.events()
"""

import http.client
import json
import os
import re
import shutil
import signal
import ssl
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from sandbox_gateway.link.audit.reader import read_events

COMMAND = str(Path(sys.executable).with_name("sandbox-gateway"))
PATIENCE = 60


def policy(rules=(), *, network=None, **domains):
    """The text of a policy whose names may resolve to loopback. Use _ for - in a domain's name."""
    fields = {
        "version": 1,
        "filesystem": {"read": ["/usr"]},
        "network": {"rules": list(rules), "private": ["127.0.0.0/8"], **(network or {})},
        "process": {},
        "inference": {},
    }
    return json.dumps(fields | {k.replace("_", "-"): v for k, v in domains.items()}, indent=1)


def until(condition, patience=PATIENCE):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def cli(*args, **options):
    command = [COMMAND, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **options)


class Reply(NamedTuple):
    status: int
    headers: object
    body: bytes


class Gateway:
    """Keywords other than `env` are flags: `workers=2`; `audit_log=None` leaves one out."""

    def __init__(self, folder, policy_text, *, env=None, **flags):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.policy = self.folder / "gateway-policy.yaml"
        self.policy.write_text(policy_text)
        flags = {
            "policy": self.policy,
            "listen": "127.0.0.1:0",
            "ca_dir": self.folder / "gateway-ca",
            "audit_log": self.folder / "gateway.jsonl",
            **flags,
        }
        self.log = flags["audit_log"]
        words = [f"--{k.replace('_', '-')}={v}" for k, v in flags.items() if v is not None]
        self._stderr = self.folder / f"gateway-{os.urandom(4).hex()}.stderr"
        with self._stderr.open("w") as stderr:
            self.process = subprocess.Popen(
                [COMMAND, "serve", *words],
                env=os.environ | (env or {}),
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=stderr,
                text=True,
            )
        with self.process.stdout:
            self.address = self.process.stdout.readline().strip()
        assert self.address, (self.process.wait(), self.stderr)
        self.ca_file = self.folder / re.search("CA certificate in (.*)", self.stderr)[1]
        self.port, self.admin_port, self.remote_port = map(
            self._port, ("proxy", "admin", "remote sandboxes")
        )
        self.proxy = f"http://127.0.0.1:{self.port}"

    @property
    def stderr(self):
        return self._stderr.read_text()

    def children(self):
        pid = self.process.pid
        return [int(n) for n in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]

    def events(self, **wanted):
        """Those logged so far that have these fields. A live gateway may be 50 ms behind."""
        return [event for event in read_events(self.log) if wanted.items() <= event.items()]

    def request(self, method, url, body=None, headers=None):
        return request_through(self.port, self.ca_file, method, url, body, headers)

    def stop(self):
        """Send SIGTERM, and return the exit status."""
        self.process.send_signal(signal.SIGTERM)
        try:
            return self.process.wait(PATIENCE)
        finally:
            self.process.kill()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        folder = Path(self.address).parent
        if self.process.returncode < 0 and folder.name.startswith("sandbox-gateway-"):
            shutil.rmtree(folder, ignore_errors=True)  # Killed, it could not remove its own.
        assert "Traceback" not in self.stderr, self.stderr

    def _port(self, name):
        found = re.search(rf": {name} on \S+:(\d+)", self.stderr)
        return found and int(found[1])


def request_through(port, ca_file, method, url, body=None, headers=None):
    """One request on a new connection to the proxy at `port`."""
    parts = urlsplit(url)
    if parts.scheme == "https":
        context = ssl.create_default_context(cafile=ca_file)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        client = http.client.HTTPSConnection("127.0.0.1", port, timeout=PATIENCE, context=context)
        client.set_tunnel(parts.hostname, parts.port or 443)
        url = url.partition(parts.netloc)[2] or "/"
    else:
        client = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
    try:
        client.request(method, url, body, headers or {})
        reply = client.getresponse()
        return Reply(reply.status, reply.headers, reply.read())
    finally:
        client.close()
