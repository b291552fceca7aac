"""A sandbox outlives a restart of its shared gateway, and gains nothing by it."""

import contextlib
import json
import os
import signal
import subprocess

import pytest

from sandbox_gateway.link.audit.verify import verify
from support.backends import StandIn
from support.gateway import Gateway, cli, policy, until
from support.origin import Origin

SHELL = 'while read -r line; do eval "$line" </dev/null; echo; done'
CURL = "curl -so /dev/null -w %{http_code} -m 50"
STAND_IN = """
import json, socket
server = socket.create_server("s", family=socket.AF_UNIX)
run = server.accept()[0]
hello = json.dumps({"v": 1, "type": "hello", "private": [], "relinks": True}).encode()
run.sendall(len(hello).to_bytes(4, "big") + hello)
try:
    fds = socket.recv_fds(run, 1, 200)[1]
except ConnectionError:
    fds = []
print(len(fds), "descriptors", end="")
"""


class Scene(contextlib.ExitStack):
    """A shell in a sandbox, and the gateways that serve it in turn."""

    def __init__(self, user, server, parts, socket=None):
        super().__init__()
        self.socket = socket or user.base / "s"
        self.user, self.server, self.parts = user, server, parts
        self.serve()
        own = {**json.loads(policy(**parts)), "filesystem": {"read": ["/usr"], "write": ["."]}}
        flags = ["--gateway", self.gateway.address]
        self.run = user.start("sh", "-c", SHELL, policy=own, flags=flags, stdin=subprocess.PIPE)

    def serve(self, flags=None, **changes):
        flags = {"socket": self.socket, "ca_dir": None, "listen": None, **(flags or {})}
        text = policy(**self.parts | changes)
        gateway = Gateway(self.user.base / "gateway", text, env=self.server.env, drain=0, **flags)
        self.gateway = self.enter_context(gateway)

    def kill_worker(self):
        os.kill(self.gateway.children()[0], signal.SIGKILL)

    def begin(self, line):
        print(line, file=self.run.stdin, flush=True)

    def answer(self):
        return self.run.stdout.readline().strip()

    def sh(self, line):
        self.begin(line)
        return self.answer()

    def links(self):
        return [event for event in self.user.events() if event["kind"] == "gateway"]

    def end(self):
        stderr = self.run.communicate(timeout=60)[1]
        assert self.run.returncode == 0, stderr
        return stderr


@pytest.fixture
def origin(tmp_path):
    with Origin(tmp_path) as origin:
        yield origin


def rules(origin):
    return {"rules": [f"GET {origin.url('/ok')} -> allow", "GET *.names.test/ -> allow"]}


def test_a_sandbox_goes_on_through_a_dead_worker_and_a_restart_with_a_new_ca(anyone, origin):
    def look_up(name):
        return scene.sh(f"getent ahostsv4 {name}.names.test | head -c 11")

    with Scene(anyone, origin, rules(origin)) as scene:
        assert scene.sh(f"{CURL} {origin.url('/ok/1')}") == "200"
        first = look_up("first")
        scene.kill_worker()
        until(scene.links)
        assert scene.sh(f"{CURL} {origin.url('/ok/2')}") == "200"
        ca = scene.gateway.ca_file.read_bytes()
        scene.gateway.stop()
        scene.begin(f"{CURL} --noproxy none {origin.url('/ok/3')}")
        until(lambda: len(scene.links()) == 3)
        assert len(origin.seen) == 2
        scene.serve()
        assert scene.gateway.ca_file.read_bytes() != ca
        assert scene.answer() == "200"
        assert scene.sh(f"{CURL} {origin.url('/no')}") == "403"
        assert look_up("second") != first == look_up("first") != ""
        assert scene.sh("ls -l /proc/*/fd 2>/dev/null | grep -c standing | tr -d '\\n'") == "0"
        assert scene.end().count("linked to its gateway again") == 2
    assert [event["decision"] for event in scene.links()] == ["deny", "allow"] * 2
    assert [event["url"] for event in anyone.violations()] == [origin.url("/no")]
    verdict = verify(anyone.log)
    assert (verdict.faults, len(verdict.breaks), len(verdict.closing)) == ([], 1, 1)
    shown = cli("audit", "verify", anyone.log)
    assert shown.returncode == 0 and f":{verdict.breaks[0]}: this gateway was lost" in shown.stdout
    lines = anyone.log.read_bytes().splitlines(keepends=True)
    del lines[verdict.breaks[0] - 1]
    anyone.log.write_bytes(b"".join(lines))
    assert verify(anyone.log, excerpt=True).faults


def test_the_budget_is_as_it_stood_and_a_call_in_flight_stays_charged(anyone, tmp_path):
    with StandIn(tmp_path) as backend:
        url, body = backend.call("openai")
        call = f"{CURL} -H content-type:application/json -d '{json.dumps(body)}' {url}"
        inference = {"backends": [backend.entry("openai")], "budget": {"requests": 3}}
        with Scene(anyone, backend, {"inference": inference}) as scene:
            assert scene.sh(call) == "200"
            backend.may_answer.clear()
            scene.begin(call)
            until(lambda: len(backend.seen) == 2)
            scene.kill_worker()
            assert scene.answer() == "000"
            backend.may_answer.set()
            assert [scene.sh(call), scene.sh(call)] == ["200", "403"]
            scene.end()
        assert len(backend.seen) == 3


def test_another_ceiling_is_refused_and_clients_then_fail_at_once(anyone, origin):
    with Scene(anyone, origin, rules(origin)) as scene:
        assert scene.sh(f"{CURL} {origin.url('/ok/1')}") == "200"
        scene.gateway.stop()
        scene.serve(rules=[f"GET {origin.url('/')} -> allow"])
        until(lambda: len(scene.links()) == 2)
        assert scene.sh(f"{CURL} {origin.url('/ok/2')}; printf ' %s' $?") == "000 7"
        assert "for good: the gateway's ceiling is now" in scene.end()
    assert len(origin.seen) == 1 and not verify(anyone.log).faults


@pytest.mark.long
def test_clients_are_turned_away_while_no_gateway_comes_back(anyone, origin):
    with Scene(anyone, origin, rules(origin)) as scene:
        assert scene.sh(f"{CURL} {origin.url('/ok/1')}") == "200"
        scene.gateway.stop()
        assert scene.sh(f"{CURL} {origin.url('/ok/2')}; printf ' %s' $?") in ("000 56", "000 52")
        scene.serve()
        until(lambda: len(scene.links()) == 2)
        assert scene.sh(f"{CURL} {origin.url('/ok/3')}") == "200"
        scene.gateway.stop()
        assert "no network until it is back" in scene.end()
    assert [seen.path for seen in origin.seen] == ["/ok/1", "/ok/3"]
    assert not verify(anyone.log).faults


def test_the_command_cannot_stand_in_for_the_gateway(anyone, origin):
    """It would be handed the log, the listeners, its own budget and the CA's key."""
    (anyone.work / "stand_in.py").write_text(STAND_IN)
    with Scene(anyone, origin, rules(origin), socket=anyone.work / "s") as scene:
        assert scene.sh(f"{CURL} {origin.url('/ok')}") == "200"
        scene.gateway.stop()
        assert scene.sh("/usr/bin/python3 stand_in.py") == "0 descriptors"
        until(lambda: len(scene.links()) == 2)
        assert "is served from another user namespace" in scene.end()
