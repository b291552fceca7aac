import contextlib
import os
import signal
import socket
import struct
import subprocess
import sys

import pytest
from dnslib import QTYPE, RCODE, DNSRecord

from sandbox_gateway.link import wire
from sandbox_gateway.link.audit.reader import read_events
from sandbox_gateway.link.audit.verify import verify
from sandbox_gateway.link.client import LinkError
from support.gateway import Gateway, policy, until
from support.run import Run


@pytest.fixture
def upstream(origin, monkeypatch):
    for name, value in origin.env.items():
        monkeypatch.setenv(name, value)
    return origin


def allow(origin, *paths, **more):
    return policy([f"GET {origin.url(path)} -> allow" for path in paths], **more)


def test_probes_send_nothing_and_only_later_refusals_are_violations(tmp_path, upstream):
    with Run(tmp_path, allow(upstream, "/ok"), extra=300) as run:
        assert run.request("GET", upstream.url("/ok")).headers["sandbox-gateway"] == "would-allow"
        assert run.request("GET", upstream.url("/no")).status == 403
        assert upstream.connections == 0
        run.link.hand_over()
        assert run.request("GET", upstream.url("/ok")).status == 200
        assert run.request("GET", upstream.url("/no")).status == 403
        assert [bool(event.get("violation")) for event in run.refusals()] == [False, True]
        closing = run.link.detach()
    assert [seen.path for seen in upstream.seen] == ["/ok"]
    assert not verify(run.log, expect=[closing]).faults
    assert {event["sandbox"] for event in read_events(run.log)} == {"box"}


def test_a_request_must_pass_the_ceiling_too_and_is_in_both_logs(tmp_path, upstream):
    with (
        Gateway(tmp_path, allow(upstream, "/both", "/ceiling")) as gateway,
        Run(tmp_path, allow(upstream, "/both", "/own"), gateway.address) as run,
    ):
        run.link.hand_over()
        paths = ("/both", "/ceiling", "/own")
        assert [run.request("GET", upstream.url(p)).status for p in paths] == [200, 403, 403]
        assert str(tmp_path / "gateway-ca/ca.key") in run.link.private_paths()
        run.link.close()
        until(lambda: not verify(run.log).faults)
        with pytest.raises(ConnectionRefusedError):
            run.request("GET", upstream.url("/both"))
    assert len(gateway.events(kind="request", sandbox="box")) == 3
    assert sum(event["kind"] == "request" for event in read_events(run.log)) == 3


def test_one_sandboxs_violation_cuts_it_alone(tmp_path, upstream):
    text = allow(upstream, "/ok", on_violation="quarantine")
    with (
        Gateway(tmp_path, text) as gateway,
        Run(tmp_path, text, gateway.address) as bad,
        Run(tmp_path, text, gateway.address) as good,
    ):
        bad.link.hand_over()
        good.link.hand_over()
        assert bad.look_up("elsewhere.example.com").header.rcode == RCODE.NXDOMAIN
        with contextlib.suppress(OSError):
            bad.request("GET", upstream.url("/ok/bad"))
        assert good.request("GET", upstream.url("/ok/good")).status == 200
    assert [seen.path for seen in upstream.seen] == ["/ok/good"]


def test_a_shared_gateway_reads_no_key_that_a_run_names(tmp_path, upstream, monkeypatch):
    monkeypatch.setenv("TEST_TOKEN", "the-real-secret")
    credentials = [{"env": "TEST_TOKEN", "for": upstream.url("/ok")}]
    text = allow(upstream, "/ok", network={"credentials": credentials})

    def key_arrives(address):
        upstream.seen.clear()
        with contextlib.suppress(LinkError), Run(tmp_path, text, address) as run:
            run.link.hand_over()
            headers = {"authorization": f"Bearer {run.setup.env['TEST_TOKEN']}"}
            assert "the-real-secret" not in repr(run.setup)
            run.request("GET", upstream.url("/ok"), headers=headers)
        return any("the-real-secret" in str(seen.headers) for seen in upstream.seen)

    with (
        Gateway(tmp_path, allow(upstream, "/ok")) as keyless,
        Gateway(tmp_path / "2", text) as keyed,
    ):
        assert [key_arrives(a) for a in (None, keyed.address, keyless.address)] == [
            True,
            True,
            False,
        ]


def test_the_resolver_answers_only_what_the_policy_could_allow(tmp_path):
    rules = ["GET *.docs.example.com/ -> allow", "POST stats.example.com/v1 -> drop"]
    with Run(tmp_path, policy(rules)) as run:
        run.link.hand_over()
        first, again, other = (
            str(run.look_up(f"{name}.docs.example.com").a.rdata) for name in ("a", "A", "b")
        )
        assert first == again != other and first.startswith("198.19.")
        for kind in ("AAAA", "TXT"):
            empty = run.look_up("a.docs.example.com", kind)
            assert (empty.header.rcode, empty.rr) == (RCODE.NOERROR, [])
        assert not run.refusals()
        for name in ("stats.example.com", "1.0.19.198.in-addr.arpa", "wpad", "docs.example.com"):
            assert run.look_up(name).header.rcode == RCODE.NXDOMAIN
        events = run.refusals()
        assert [bool(event.get("violation")) for event in events] == [False, False, False, True]
        assert "docs.example.com" in events[-1]["hint"]


def test_a_flood_of_harmless_names_is_counted_and_hides_no_violation(tmp_path):
    with Run(tmp_path, policy()) as run:
        run.link.hand_over()
        for name in [*(f"{n}.local" for n in range(1000)), "secret.example.com"]:
            run.look_up(name)
        events = run.refusals()
    assert sum(event.get("count", 1) for event in events) == 1001
    assert [event["host"] for event in events if event.get("violation")] == ["secret.example.com"]
    assert any("count" in event for event in events)


def test_a_bad_message_gets_an_error_and_harms_nobody_else(tmp_path):
    with Gateway(tmp_path, policy()) as gateway, Run(tmp_path, policy(), gateway.address) as run:
        for data in (b"GET / HTTP/1.1\r\n\r\n", wire.encode("attach"), wire.encode("cut")):
            with socket.socket(socket.AF_UNIX) as sock:
                sock.connect(gateway.address)
                sock.sendall(data)
                assert b'"type": "error"' in sock.makefile("rb").read()
        assert run.link.detach()


def test_the_resolver_survives_packets_that_are_not_queries(tmp_path):
    head = struct.pack("!6H", 7, 0, 1, 0, 0, 0)
    answer = DNSRecord.question("a.example.com").reply().pack()
    with Run(tmp_path, policy(["GET a.example.com/ -> allow"])) as run:
        for broken in (head, head + b"\xc0\x0c\0\1\0\1", head + b"\x3fshort"):
            assert run.ask(b"", b"\0", answer, broken).header.rcode == RCODE.FORMERR
        assert run.ask(head + b"\3a b\3com\0\0\1\0\1").header.rcode == RCODE.NXDOMAIN
        assert run.look_up("a.example.com").a.rtype == QTYPE.A


@pytest.mark.parametrize(
    ("options", "env", "cause"),
    [
        ({"log": "/dev/full"}, {"TEST_TOKEN": "the-real-secret"}, "audit log cannot be written"),
        ({}, {}, "TEST_TOKEN"),
        ({"address": "/no/such.sock"}, {}, "cannot reach the gateway"),
    ],
)
def test_a_gateway_that_cannot_serve_a_run_says_why(tmp_path, monkeypatch, options, env, cause):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    credentials = [{"env": "TEST_TOKEN", "for": "a.example.com/"}]
    text = policy(["GET a.example.com/ -> allow"], network={"credentials": credentials})
    with pytest.raises(LinkError, match=cause):
        Run(tmp_path, text, **options)


def test_a_run_learns_that_its_gateway_died_or_stopped(tmp_path):
    with Run(tmp_path, policy()) as run:
        os.kill(run.link.pid, signal.SIGKILL)
        with pytest.raises(LinkError, match="has stopped"):
            until(run.link.refusals)
    with Gateway(tmp_path, policy()) as gateway, Run(tmp_path, policy(), gateway.address) as run:
        gateway.stop()
        with pytest.raises(LinkError, match="was stopped"):
            run.link.flush()
    assert not verify(run.log).faults


def test_another_version_or_user_namespace_is_turned_away(tmp_path, monkeypatch):
    script = (  # Not by `connect`, whose own check would come first.
        "import socket, sys, sandbox_gateway.link.client as l; s = socket.socket(socket.AF_UNIX);"
        "s.connect(sys.argv[1].removeprefix('unix:')); l.Link(s).private_paths()"
    )
    with Gateway(tmp_path, policy()) as gateway:
        command = [sys.executable, "-c", script, gateway.address]
        assert subprocess.run(command).returncode == 0
        inside = subprocess.run(["unshare", "-c", *command], capture_output=True, text=True)
        assert "its own user namespace" in inside.stderr
        monkeypatch.setattr(wire, "VERSION", 2)
        with pytest.raises(LinkError, match="speaks version 1"):
            Run(tmp_path, policy(), gateway.address)


def test_a_plain_run_imports_nothing_slow():
    script = (
        "import sys, sandbox_gateway.link.client; print(*sys.modules);"
        "import sandbox_gateway.serve.control; print(*sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    runner, embedded = (set(line.split()) for line in done.stdout.splitlines())
    assert not runner & {"asyncio", "ssl", "cryptography"}
    assert not embedded & {"aiohttp", "pydantic", "yaml", "dnslib", "graphql", "valkey"}


def test_violations_in_one_domain_hide_none_in_another(tmp_path):
    with Run(tmp_path, policy(on_violation={"inference": "quarantine"})) as run:
        run.link.hand_over()
        for name in [*(f"{n}.example.com" for n in range(101)), "api.openai.com"]:
            run.look_up(name)
        assert "inference" in {event["domain"] for event in run.refusals()}
