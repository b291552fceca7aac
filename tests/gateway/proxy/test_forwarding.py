"""HTTP/1 requests and replies arrive whole, in every shape that ordinary clients use."""

import hashlib
import json
import os
import socket
import ssl
import subprocess
import threading
from http.client import IncompleteRead

import pytest

from support.datapath import HOST, Wire, ok
from support.gateway import PATIENCE, until
from support.origin import Origin


def test_each_request_of_a_kept_alive_connection_is_decided(rig, origin):
    gateway = rig(f"GET {origin.url('/v1')} -> allow")
    wire = gateway.tls(origin.port)
    asked = [("GET", "/v1/a"), ("POST", "/v1/a"), ("GET", "/exfil"), ("GET", "/v1/b?k=secret")]
    statuses = [wire.get(path, origin.authority, method=method).status for method, path in asked]
    assert statuses == [200, 403, 403, 200]
    assert [seen.path for seen in origin.seen] == ["/v1/a", "/v1/b?k=secret"]
    assert origin.connections == 1
    assert [(e["decision"], e["status"]) for e in gateway.events] == [
        ("allow", 200),
        ("deny", 403),
        ("deny", 403),
        ("allow", 200),
    ]
    assert "secret" not in json.dumps(gateway.events)


def test_curl_needs_no_flag_but_the_proxy_and_its_ca(rig, origin):
    gateway = rig(f"GET {origin.url('/v1')} -> allow")
    for version in ("--http1.0", "--http1.1", "--http2"):
        command = ["curl", "-sS", version, origin.url("/v1/x"), origin.url("/exfil")]
        env = {"https_proxy": gateway.proxy, "CURL_CA_BUNDLE": gateway.ca_file}
        out = subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout
        assert '"path": "/v1/x"' in out and "sandbox-gateway refused GET" in out


def test_whole_urls_of_both_schemes_are_taken_on_a_plain_connection(rig, origin, tmp_path):
    with Origin(tmp_path, tls=False) as plain:
        wire = rig(f"GET {plain.url()} -> allow", f"GET {origin.url()} -> allow").plain()
        assert wire.get(plain.url("?a=1"), f"{HOST}:{plain.port}").status == 200
        assert wire.get(origin.url("/b"), origin.authority).status == 200
        assert (plain.seen[0].path, origin.seen[0].path) == ("/?a=1", "/b")


def test_plain_http_inside_a_connect_is_still_read(rig, tmp_path):
    with Origin(tmp_path, tls=False) as plain:
        wire = rig(f"GET {plain.url('/a')} -> allow").connect(plain.port)
        assert [wire.get(p, f"{HOST}:{plain.port}").status for p in ("/a", "/b")] == [200, 403]


def test_connect_may_follow_other_requests(rig, origin):
    gateway = rig(f"GET {origin.url('/a')} -> allow")
    wire = gateway.plain()
    assert wire.get("http://other.example.com/", "other.example.com").status == 403
    wire.send(f"CONNECT {origin.authority} HTTP/1.1\r\n\r\n")
    assert wire.head().startswith(b"HTTP/1.1 200")
    secure = gateway.secure(wire)
    assert [secure.get(p, origin.authority).status for p in ("/a", "/b")] == [200, 403]
    secure.close()
    until(lambda: not gateway.session.table.connections)


def test_a_hello_may_come_in_pieces_and_ahead_of_the_connects_answer(rig, origin):
    gateway = rig(f"GET {origin.url()} -> allow")
    incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
    context = ssl.create_default_context(cafile=gateway.ca_file)
    tls = context.wrap_bio(incoming, outgoing, server_hostname=HOST)
    with pytest.raises(ssl.SSLWantReadError):
        tls.do_handshake()
    hello, wire = outgoing.read(), gateway.plain()
    wire.send(f"CONNECT {origin.authority} HTTP/1.1\r\n\r\n".encode() + hello[:40])
    assert wire.head().startswith(b"HTTP/1.1 200")
    wire.send(hello[40:])
    while tls.version() is None:
        incoming.write(wire.sock.recv(1 << 16))
        try:
            tls.do_handshake()
        except ssl.SSLWantReadError:
            pass
    assert ("DNS", HOST) in tls.getpeercert()["subjectAltName"]


def test_the_query_host_and_letter_case_go_on_unchanged(rig, scripted):
    heads = []
    server = scripted(lambda wire: (heads.append(wire.head()), wire.send(ok()), wire.rest()))
    wire = rig(f"GET {server.url} -> allow").tls(server.port)
    fields = "SOAPAct: x\r\nConnection: Private\r\nPrivate: 1\r\nProxy-Authorization: Basic eA\r\n"
    wire.get("/a/./%62/../%7Ec%2fd?x=%2f%7e&&y", f"API.Example.com:{server.port}", fields)
    assert heads == [
        b"GET /a/~c%%2fd?x=%%2f%%7e&&y HTTP/1.1\r\nHost: API.Example.com:%d\r\nSOAPAct: x\r\n\r\n"
        % server.port
    ]


@pytest.mark.parametrize("buffered", [0, 256])
@pytest.mark.parametrize("chunked", [False, True])
def test_large_bodies_pass_both_ways(rig, origin, chunked, buffered, monkeypatch):
    monkeypatch.setattr("sandbox_gateway.proxy.tls._MOST_BUFFERED", buffered)
    data = os.urandom(12 << 20)
    pieces = [data[at : at + 70001] for at in range(0, len(data), 70001)]
    origin.routes["/"] = lambda seen: (200, {}, iter(pieces) if chunked else seen.body)
    gateway = rig(f"PUT {origin.url()} -> allow")
    reply = gateway.request("PUT", origin.url("/"), iter(pieces) if chunked else data)
    digests = {hashlib.sha256(body).digest() for body in (data, reply.body, origin.seen[0].body)}
    assert len(digests) == 1


@pytest.mark.parametrize("bytewise", [False, True])
def test_pipelined_requests_are_answered_in_order(rig, origin, bytewise):
    wire = rig(f"ANY {origin.url('/ok')} -> allow").tls(origin.port)
    host = f"HTTP/1.1\r\nHost: {origin.authority}\r\n"
    inner = f"GET /ok/hidden {host}\r\n"
    text = (
        f"POST /ok/1 {host}Transfer-Encoding: chunked\r\n\r\n4;x=y\r\n\r\n\r\n\r\n0\r\n\r\n"
        f"POST /no {host}Content-Length: {len(inner)}\r\n\r\n{inner}\r\n"
        f"HEAD /ok/2 {host}\r\nHEAD /no {host}\r\nGET /ok/3 {host}Connection: close\r\n\r\n"
    )
    for piece in text if bytewise else [text]:
        wire.send(piece)
    replies = [wire.reply(method) for method in ("POST", "POST", "HEAD", "HEAD", "GET")]
    assert [reply.status for reply in replies] == [200, 403, 200, 403, 200]
    assert [(seen.path, seen.body) for seen in origin.seen] == [
        ("/ok/1", b"\r\n\r\n"),
        ("/ok/2", b""),
        ("/ok/3", b""),
    ]
    assert wire.rest() == b""


@pytest.mark.parametrize(
    ("sent", "status", "body"),
    [
        (b"HTTP/1.0 200 OK\r\n\r\nto the end", 200, b"to the end"),
        (b"HTTP/1.1 204 No Content\r\n\r\n", 204, b""),
        (b"HTTP/1.1 304 Not Modified\r\nContent-Length: 9\r\n\r\n", 304, b""),
        (
            b"HTTP/1.1 206 Part\r\nContent-Range: bytes 1-2/9\r\nContent-Length: 2\r\n\r\nbc",
            206,
            b"bc",
        ),
        (b"HTTP/1.1 200\r\nContent-Length: 1\r\nKeep-Alive: timeout=5\r\n\r\nx", 200, b"x"),
        (ok(b"x") + ok(b"a reply to nothing"), 200, b"x"),
    ],
)
def test_every_framing_of_a_reply_leaves_the_client_connection_usable(
    rig, scripted, sent, status, body
):
    def script(wire):
        wire.head()
        wire.send(sent)

    server = scripted(script)
    wire = rig(f"GET {server.url} -> allow").tls(server.port)
    for _ in range(2):
        reply = wire.get("/", server.authority, "Range: bytes=1-2\r\n")
        assert (reply.status, reply.body) == (status, body)


@pytest.mark.parametrize("name", ["Sandbox-Gateway", "alt-svc", "KEEP-ALIVE", "Upgrade"])
def test_an_upstream_cannot_pose_as_the_gateway_or_steer_the_connection(rig, scripted, name):
    sent = ok(fields=b"%b: x\r\nX-Kept: 1\r\n" % name.encode())
    server = scripted(lambda wire: (wire.head(), wire.send(sent)))
    reply = rig(f"GET {server.url} -> allow").request("GET", server.url)
    assert (reply.headers[name], reply.headers["X-Kept"]) == (None, "1")


def test_trailers_and_early_hints_pass(rig, scripted):
    bodies = []

    def script(wire):
        wire.head()
        bodies.append(wire.head())
        wire.send("HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n")
        wire.send(
            "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\nsum: 2\r\n\r\n"
        )

    server = scripted(script)
    wire = rig(f"POST {server.url} -> allow").tls(server.port)
    wire.send(f"POST / HTTP/1.1\r\nHost: {server.authority}\r\nTransfer-Encoding: chunked\r\n\r\n")
    wire.send("1\r\nx\r\n0\r\nsum: 1\r\nX-HTTP-Method-Override: DELETE\r\nHost: b\r\n\r\n")
    assert wire.head() == b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n"
    assert wire.head().startswith(b"HTTP/1.1 200")
    assert wire.head() == b"1\r\na\r\n0\r\nsum: 2\r\n\r\n"
    assert bodies == [b"1\r\nx\r\n0\r\nsum: 1\r\n\r\n"]


def test_expect_waits_for_the_upstreams_word(rig, origin, scripted):
    server = scripted(lambda w: (w.head(), w.send("HTTP/1.1 401 No\r\nContent-Length: 0\r\n\r\n")))
    gateway = rig(f"PUT {origin.url('/ok')} -> allow", f"PUT {server.url} -> allow")

    def put(port, path):
        wire = gateway.tls(port)
        fields = f"Host: {HOST}:{port}\r\nContent-Length: 2\r\nExpect: 100-continue"
        wire.send(f"PUT {path} HTTP/1.1\r\n{fields}\r\n\r\n")
        return wire

    wire = put(origin.port, "/ok")
    assert wire.head() == b"HTTP/1.1 100 Continue\r\n\r\n"
    wire.send("hi")
    assert (wire.reply().status, origin.seen[0].body) == (200, b"hi")
    assert put(origin.port, "/no").rest().startswith(b"HTTP/1.1 403")
    assert put(server.port, "/").rest().startswith(b"HTTP/1.1 401")


@pytest.mark.parametrize("tls", [False, True])
def test_an_early_reply_reaches_a_client_that_sends_its_whole_body_first(rig, scripted, tls):
    def script(wire):
        wire.head()
        wire.send("HTTP/1.1 413 Large\r\nContent-Length: 3\r\nConnection: close\r\n\r\nbig")
        wire.rest()

    server = scripted(script, tls=tls)
    gateway = rig(f"POST {server.url}/ok -> allow")
    reply = gateway.request("POST", server.url + "/ok", bytes(16 << 20))
    assert (reply.status, reply.body) == (413, b"big")
    assert gateway.request("POST", server.url + "/no", bytes(16 << 20)).status == 403


def test_a_client_may_close_its_half_and_still_read(rig, tmp_path):
    with Origin(tmp_path, tls=False) as plain:
        wire = rig(f"GET {plain.url()} -> allow").plain()
        wire.send(f"GET {plain.url('/')} HTTP/1.1\r\nHost: {HOST}:{plain.port}\r\n\r\n" * 2)
        wire.sock.shutdown(socket.SHUT_WR)
        assert wire.rest().count(b"HTTP/1.1 200") == 2


def test_each_event_of_a_stream_arrives_before_the_next_is_sent(rig, origin):
    received = threading.Semaphore(0)

    def events():
        for number in range(3):
            yield b"data: %d\n\n" % number
            assert received.acquire(timeout=PATIENCE)

    origin.routes["/"] = lambda seen: (200, {"content-type": "text/event-stream"}, events())
    wire = rig(f"GET {origin.url()} -> allow").tls(origin.port)
    wire.send(f"GET / HTTP/1.1\r\nHost: {origin.authority}\r\n\r\n")
    for number in range(3):
        assert wire.until(b"\n\n").endswith(b"data: %d\n\n" % number)
        received.release()
    assert wire.head().endswith(b"0\r\n\r\n")


@pytest.mark.parametrize(
    "framing", ["Content-Length: 9\r\n\r\nab", "Transfer-Encoding: chunked\r\n\r\n2\r\nab\r\n"]
)
def test_a_reply_that_drops_half_way_is_an_error_and_is_audited(rig, scripted, framing):
    server = scripted(lambda wire: (wire.head(), wire.send("HTTP/1.1 200 OK\r\n" + framing)))
    gateway = rig(f"GET {server.url} -> allow")
    with pytest.raises(IncompleteRead):
        gateway.request("GET", server.url)
    assert "middle of its reply" in gateway.event(kind="reply")["error"]


def test_a_client_that_leaves_takes_its_upstream_connection_with_it(rig, scripted):
    asked, ended = threading.Event(), threading.Event()
    server = scripted(lambda wire: (wire.head(), asked.set(), wire.rest(), ended.set()))
    gateway = rig(f"GET {server.url} -> allow")
    wire = gateway.tls(server.port)
    wire.send(f"GET / HTTP/1.1\r\nHost: {server.authority}\r\n\r\n")
    assert asked.wait(PATIENCE)
    wire.close()
    assert ended.wait(PATIENCE)
    assert gateway.event(decision="allow")["error"] == "the client hung up"


def test_a_direct_connection_is_decided_by_the_address_that_was_dialled(rig, origin):
    gateway = rig(f"GET {origin.url('/a')} -> allow")
    gateway.session.names.host_at = lambda address: {"127.0.0.2": HOST}.get(address, address)
    for address in ("127.0.0.2", "127.0.0.3"):
        gateway.listen("direct", (address, origin.port))

    def get(address, path):
        wire = gateway.secure(Wire(socket.create_connection((address, origin.port))))
        return wire.get(path, origin.authority).status

    assert [get("127.0.0.2", "/a"), get("127.0.0.2", "/b"), get("127.0.0.3", "/a")] == [
        200,
        403,
        403,
    ]


def test_a_loopback_listener_leads_to_localhost_by_any_of_its_names(rig, tmp_path):
    with Origin(tmp_path, tls=False) as plain:
        gateway = rig(f"GET {plain.url('/a', 'localhost')} -> allow")
        gateway.listen("loopback", ("127.0.0.2", plain.port))
        wire = Wire(socket.create_connection(("127.0.0.2", plain.port)))
        asked = [("localhost", "/a"), ("127.0.0.1", "/a"), ("localhost", "/b"), (HOST, "/a")]
        statuses = [wire.get(path, f"{host}:{plain.port}").status for host, path in asked]
        assert statuses == [200, 200, 403, 403]
