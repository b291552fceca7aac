"""Resolving, the address guard, verification, pooling, retries and the parent proxy."""

import json
import socket
import threading
from base64 import b64encode

import pytest

from sandbox_gateway.proxy import dialer
from sandbox_gateway.proxy.parent import parent_for
from sandbox_gateway.proxy.resolver import is_own
from sandbox_policy.errors import PolicyError
from support.datapath import HOST, ok
from support.gateway import until
from support.origin import Origin


@pytest.fixture
def lookups(monkeypatch):
    """Stands in for the system's resolver, and knows no name."""
    asked, real = [], socket.getaddrinfo

    def getaddrinfo(host, *args, **keywords):
        if host == "127.0.0.1":
            return real(host, *args, **keywords)
        asked.append(host)
        raise socket.gaierror(socket.EAI_NONAME, "no such name")

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    return asked


@pytest.fixture
def dials(monkeypatch):
    """Stands in for the network: nothing is dialled."""
    dialled = []

    async def connect(addresses, port):
        dialled.extend(addresses)
        raise ConnectionRefusedError(111, "refused")

    monkeypatch.setattr(dialer, "_connect", connect)
    return dialled


def test_a_name_is_resolved_only_after_an_allow(rig, lookups):
    gateway = rig("GET listed.example.com/a -> allow")
    assert gateway.request("GET", "https://unlisted.example.com/a").status == 403
    assert gateway.request("GET", "https://listed.example.com/b").status == 403
    assert lookups == []
    reply = gateway.request("GET", "https://listed.example.com/a")
    assert (reply.status, lookups) == (502, [b"listed.example.com"])
    assert b"cannot resolve" in reply.body


def test_abandoned_look_ups_still_count_against_their_sandbox(rig, monkeypatch):
    asked, go = [], threading.Event()
    gateway = rig("GET http://*.example.com -> allow")
    wires = [gateway.connect(80, f"n{number}.example.com") for number in range(30)]
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda host, *_, **__: (asked.append(host), go.wait(), [])[2]
    )
    for number, wire in enumerate(wires):
        wire.send(f"GET / HTTP/1.1\r\nHost: n{number}.example.com\r\n\r\n")
        exchange = until(lambda: next(iter(gateway.session.table.exchanges), None))
        until(lambda number=number: len(asked) >= min(number + 1, 16))
        gateway.call(exchange.abandon)
    assert len(asked) == 16
    go.set()
    until(lambda: not gateway.session.pipeline.pool._lookups.locked())


def test_inner_addresses_are_refused_in_every_spelling(rig, upstreams, dials):
    inner = "127.0.0.1 127.9.9.9 0.0.0.0 10.0.0.1 100.64.0.1 169.254.7.7 192.168.0.1 :: ::1 fe80::1"
    inner += " fd00::1 ::ffff:127.0.0.1 ::ffff:a00:1 64:ff9b::a00:1 2002:a00:1::"
    gateway = rig("GET *.example.com -> allow", network={"private": ["10.7.0.0/16"]})
    for number, address in enumerate(inner.split()):
        upstreams.add(f"n{number}.example.com", address=address)
        assert gateway.request("GET", f"https://n{number}.example.com").status == 403, address
    for literal in ("2130706433", "0x7f.1", "127.1", "[::ffff:127.0.0.1]", "127.0.0.1"):
        assert gateway.plain().get(f"http://{literal}/", literal).status == 403
    assert dials == []
    upstreams.add("mixed.example.com", address="10.0.0.1")
    upstreams.add("mixed.example.com", address="10.7.0.1")
    assert gateway.request("GET", "https://mixed.example.com").status == 502
    assert dials == ["10.7.0.1"]


def test_the_hosts_own_public_address_is_refused(rig, upstreams, dials, monkeypatch):
    assert is_own("127.0.0.1") and not is_own("203.0.113.77")
    upstreams.add("own.example.com", address="11.0.0.1")
    gateway = rig("GET own.example.com -> allow")
    for own, status in ((True, 403), (False, 502)):
        monkeypatch.setattr(dialer, "is_own", lambda address, own=own: own)
        assert gateway.request("GET", "https://own.example.com").status == status


def test_a_denied_address_and_the_gateways_own_port_are_not_dialled(rig, origin):
    allow = f"GET {origin.url()} -> allow"
    assert rig("ANY 127.0.0.1 -> deny", allow).request("GET", origin.url()).status == 403
    gateway = rig(allow)
    gateway.dialer.own_ports.add(origin.port)
    assert gateway.request("GET", origin.url()).status == 403
    assert origin.connections == 0
    assert rig(allow).request("GET", origin.url()).status == 200


def test_the_next_address_is_tried_and_ipv6_works(rig, scripted, upstreams):
    server = scripted(lambda wire: (wire.head(), wire.send(ok())), tls=False, address="::1")
    upstreams.add(HOST, address="::1")
    literal = f"http://[::1]:{server.port}/"
    private = {"private": ["127.0.0.0/8", "::1/128"]}
    gateway = rig(f"GET {server.url} -> allow", f"GET {literal} -> allow", network=private)
    assert [gateway.request("GET", url).status for url in (server.url, literal)] == [200, 200]


def test_each_upstream_failure_is_a_502_that_names_its_cause(rig, scripted, upstreams, tmp_path):
    with socket.socket() as closed, Origin(tmp_path / "stranger") as stranger:
        closed.bind(("127.0.0.1", 0))
        upstreams.add("other.example.com")

        def replying(text):
            return scripted(lambda wire: (wire.head(), wire.send(text))).url

        causes = {
            f"https://{HOST}:{closed.getsockname()[1]}": "Connection refused",
            stranger.url(): "not trusted",
            replying(ok()).replace(HOST, "other.example.com"): "not trusted",
            scripted(lambda wire: None, tls=False).url.replace("http", "https"): "TLS with",
            replying(""): "without a reply",
            replying("nonsense"): "not valid HTTP",
            replying(ok(fields=b"Content-Length: 1\r\n")): "malformed",
            replying("HTTP/1.1 101 Switch\r\nConnection: upgrade\r\nUpgrade: x\r\n\r\n"): "unasked",
        }
        gateway = rig(*(f"GET {url} -> allow" for url in causes))
        for url, cause in causes.items():
            reply = gateway.request("GET", url)
            assert (reply.status, reply.headers["sandbox-gateway"]) == (502, "upstream-failed")
            assert cause in json.loads(reply.body)["reason"]
        assert stranger.seen == []
        assert {(e["decision"], e.get("violation")) for e in gateway.events} == {("allow", None)}


@pytest.mark.parametrize(("method", "status", "seen"), [("PUT", 200, 3), ("POST", 502, 2)])
def test_only_an_idempotent_request_is_retried_on_a_stale_connection(
    rig, scripted, method, status, seen
):
    bodies = []

    def script(wire):
        for answers in (True, False):
            if wire.head():
                bodies.append(wire.read(4))
            if answers:
                wire.send(ok())

    server = scripted(script)
    gateway = rig(f"ANY {server.url} -> allow")
    assert [gateway.request(method, server.url, b"body").status for _ in "ab"] == [200, status]
    assert bodies == [b"body"] * seen


def test_sandboxes_share_no_upstream_connection(rig, origin):
    for gateway in [rig(f"GET {origin.url()} -> allow") for _ in "ab"] * 2:
        assert gateway.request("GET", origin.url()).status == 200
    assert origin.connections == 2


def test_a_parent_proxy_is_chained_after_the_decision(rig, scripted, origin, lookups, tmp_path):
    heads = []

    def parent(wire):
        heads.append(wire.head())
        if b64encode(b"me:p@ss") not in heads[-1]:
            wire.send("HTTP/1.1 407 Who\r\nContent-Length: 0\r\n\r\n")
        elif not heads[-1].startswith(b"CONNECT"):
            wire.send(ok(b"from the parent"))
        else:
            with socket.create_connection(("127.0.0.1", origin.port)) as far:
                wire.send("HTTP/1.1 200 OK\r\n\r\n")
                threading.Thread(target=copy, args=(far, wire.sock), daemon=True).start()
                copy(wire.sock, far)

    def copy(source, sink):
        try:
            while data := source.recv(65536):
                sink.sendall(data)
        except OSError:
            pass

    port = scripted(parent, tls=False).port
    plain = f"http://{HOST}/a"

    def behind(password, hosts="", **more):
        url = f"http://me:{password}@127.0.0.1:{port}"
        env = {"HTTPS_PROXY": url, "http_proxy": url, "NO_PROXY": "", "no_proxy": ""}
        env["SANDBOX_GATEWAY_HOSTS"] = hosts
        return rig(f"GET {origin.url('/a')} -> allow", f"GET {plain} -> allow", env=env, **more)

    gateway = behind("p%40ss")
    assert gateway.request("GET", origin.url("/b")).status == 403
    inner = behind("p%40ss", origin.env["SANDBOX_GATEWAY_HOSTS"], network={"private": []})
    assert inner.request("GET", origin.url("/a")).status == 403
    assert heads == []
    assert gateway.request("GET", origin.url("/a")).status == 200
    assert gateway.request("GET", plain).body == b"from the parent"
    assert [head.split()[1].decode() for head in heads] == [origin.authority, plain]
    assert "Proxy-Authorization" not in origin.seen[0].headers
    wrong = behind("hunter2")
    for url in (origin.url("/a"), plain):
        reply = wrong.request("GET", url)
        assert reply.status == 502 and b"407" in reply.body
        assert "hunter2" not in reply.body.decode() + json.dumps(wrong.events)


@pytest.mark.parametrize(
    ("no_proxy", "host", "direct"),
    [
        ("example.com", "a.example.com", True),
        (" x, .Example.com", "example.com", True),
        ("*.example.com", "a.example.com", True),
        ("example.com", "badexample.com", False),
        ("example.com:443", "example.com", True),
        ("example.com:80", "example.com", False),
        ("10.0.0.0/8", "10.1.2.3", True),
        ("[fd00::1]:443,x", "fd00::1", True),
        ("2.3", "10.1.2.3", False),
        ("*", "example.com", True),
        ("", "localhost", True),
    ],
)
def test_no_proxy(no_proxy, host, direct):
    environ = {"HTTPS_PROXY": "proxy.example.com:8080", "NO_PROXY": no_proxy}
    assert (parent_for(environ, "https", host, 443) is None) == direct


@pytest.mark.parametrize("name", ["ALL_PROXY", "all_proxy", "HTTPS_PROXY"])
def test_a_socks_parent_is_named_at_the_start_and_in_a_reply(rig, origin, name):
    rule = f"GET {origin.url()} -> allow"
    env = {name: "socks5://me:hunter2@127.0.0.1:1", "NO_PROXY": "", "no_proxy": ""}
    gateway = rig(rule, env=env)
    reason = gateway.request("GET", origin.url()).headers["sandbox-gateway-reason"]
    with pytest.raises(PolicyError, match="SOCKS") as refused:
        gateway.dialer.check(gateway.policy)
    for said in (reason, str(refused.value)):
        assert said.startswith(f"{name} of the gateway") and "hunter2" not in said
    for spared in ({"no_proxy": HOST}, {"https_proxy": "http://127.0.0.1:1"}):
        rig(rule, env=env | spared, session={"probing": True})
