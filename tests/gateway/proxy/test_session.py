"""A session's limits and phases: probing, cut, drain, the ceiling and a failed audit log."""

import socket
import threading

import pytest

from support.datapath import ok
from support.gateway import PATIENCE, until


def limited(**limits):
    return {"network": {"limits": {k.replace("_", "-"): v for k, v in limits.items()}}}


def test_sizes_over_a_limit_are_refused_by_its_name_without_waiting_for_the_end(rig, origin):
    gateway = rig(f"GET {origin.url()} -> allow", **limited(header_size="4KiB", url_length="2KiB"))
    head = f" HTTP/1.1\r\nHost: {origin.authority}\r\n"
    for text, status, name in [
        (f"GET /{'a' * 3000}{head}\r\n", 414, "url-length"),
        (f"GET /{'a' * 3000}", 414, "url-length"),
        (f"GET /{head}X: {'a' * 5000}\r\n\r\n", 431, "header-size"),
        (f"GET /{head}X: {'a' * 5000}", 431, "header-size"),
        (f"GET /{'a' * 2000}{head}X: {'a' * 4000}\r\n\r\n", 200, ""),
    ]:
        wire = gateway.tls(origin.port)
        wire.send(text)
        reply = wire.reply()
        assert reply.status == status and name in reply.reason


def test_one_sandbox_at_its_connection_limit_is_told_so_and_another_goes_on(rig, origin):
    full, other = (rig(f"GET {origin.url()} -> allow", **limited(connections=3)) for _ in "ab")
    held = [full.tls(origin.port) for _ in range(3)]
    assert [wire.get("/", origin.authority).status for wire in held] == [200] * 3
    reply = full.request("GET", origin.url())
    assert reply.status == 429 and b"network.limits.connections" in reply.body
    assert other.request("GET", origin.url()).status == 200
    flood = [full.plain() for _ in range(60)]
    assert flood[-1].rest() == b""
    for wire in flood + held:
        wire.close()
    until(lambda: not full.session.table.connections)
    assert full.request("GET", origin.url()).status == 200


def test_idle_and_trickling_connections_are_closed(rig, origin):
    gateway = rig(f"GET {origin.url()} -> allow", **limited(idle="1s"))
    silent, idle, slow = gateway.plain(), gateway.tls(origin.port), gateway.tls(origin.port)
    slow.send("GET / HTTP/1.1\r\nX")
    assert (silent.rest(), idle.rest()) == (b"", b"")
    assert slow.rest().startswith(b"HTTP/1.1 408")


def test_a_silent_upstream_meets_the_reply_limit_and_not_the_idle_one(rig, scripted):
    go = threading.Event()
    server = scripted(lambda wire: (wire.head(), go.wait(PATIENCE), wire.send(ok())))
    rule = f"GET {server.url} -> allow"
    patient = rig(rule, **limited(idle="1s")).tls(server.port)
    patient.send(f"GET / HTTP/1.1\r\nHost: {server.authority}\r\n\r\n")
    assert rig(rule, **limited(reply="2s")).request("GET", server.url).status == 504
    go.set()
    assert patient.reply().status == 200


def test_a_request_that_waits_long_is_logged_before_its_reply(rig, scripted):
    go = threading.Event()
    server = scripted(lambda wire: (wire.head(), go.wait(PATIENCE), wire.send(ok())))
    gateway = rig(f"GET {server.url} -> allow")
    wire = gateway.tls(server.port)
    wire.send(f"GET / HTTP/1.1\r\nHost: {server.authority}\r\n\r\n")
    exchange = until(lambda: next(iter(gateway.session.table.exchanges), None))
    for _ in "ab":
        gateway.call(exchange.tick, 10)
    assert "status" not in gateway.event(kind="request")
    go.set()
    assert gateway.event(kind="reply")["status"] == wire.reply().status == 200


def test_probes_are_decided_but_go_nowhere_and_cut_nothing(rig, origin):
    rule = f"GET {origin.url('/a')} -> allow"
    gateway = rig(rule, session={"probing": True}, on_violation="quarantine")
    wire = gateway.plain()
    answers = [wire.get(origin.url(path), origin.authority) for path in ("/b", "/a")]
    assert [reply.headers["sandbox-gateway"] for reply in answers] == ["refused", "would-allow"]
    assert all(event["probe"] and "violation" not in event for event in gateway.events)
    assert origin.connections == 0
    gateway.call(gateway.session.hand_over)
    assert wire.rest() == b""
    assert gateway.request("GET", origin.url("/a")).status == 200 and origin.seen


@pytest.mark.parametrize(("response", "after"), [("log", 200), ("quarantine", 403)])
def test_a_violation_cuts_before_the_next_request_is_read(rig, origin, response, after):
    gateway = rig(f"GET {origin.url('/a')} -> allow", on_violation=response)
    wire, bystander = gateway.tls(origin.port), gateway.tls(origin.port)
    assert bystander.get("/a", origin.authority).status == 200
    head = f" HTTP/1.1\r\nHost: {origin.authority}\r\n"
    wire.send(f"GET /b{head}\r\nGET /a{head}Connection: close\r\n\r\n")
    assert wire.rest().count(b"HTTP/1.1 ") == len(origin.seen) == (2 if after == 200 else 1)
    assert gateway.request("GET", origin.url("/a")).status == after
    if after == 403:
        assert bystander.rest() == b""


def test_a_drain_finishes_what_is_under_way(rig, scripted):
    asked, go = threading.Event(), threading.Event()
    body = bytes(4 << 20)
    server = scripted(
        lambda w: (w.head(), asked.set(), go.wait(PATIENCE), w.send(ok(body)), w.rest())
    )
    gateway = rig(f"GET {server.url} -> allow")
    idle, busy = gateway.tls(server.port), gateway.tls(server.port)
    busy.send(f"GET / HTTP/1.1\r\nHost: {server.authority}\r\n\r\n")
    assert asked.wait(PATIENCE)
    drained = gateway.start(gateway.session.drain())
    drained.add_done_callback(lambda _: gateway.loop.call_soon_threadsafe(gateway.session.close))
    assert idle.rest() == b""
    with pytest.raises(ConnectionRefusedError):
        gateway.plain()
    assert not drained.done()
    go.set()
    assert busy.reply().body == body
    drained.result(PATIENCE)


def test_a_request_must_pass_the_ceiling_too(rig, origin):
    own = [f"GET {origin.url(path)} -> allow" for path in ("/a", "/b")]
    gateway = rig(*own, ceiling=[f"GET {origin.url(path)} -> allow" for path in ("/b", "/c")])
    replies = [gateway.request("GET", origin.url(path)) for path in ("/a", "/b", "/c")]
    assert [reply.status for reply in replies] == [403, 200, 403]
    assert b"the gateway's own policy" in replies[0].body


def test_nothing_passes_while_the_log_cannot_be_written(rig, origin):
    faults = [None, "the disk is full"]
    gateway = rig(f"GET {origin.url()} -> allow", session={"audit_error": faults.pop})
    assert [gateway.request("GET", origin.url()).status for _ in "ab"] == [503, 200]
    assert len(origin.seen) == 1


def test_a_tunnel_carries_bytes_unread_with_half_close_and_is_audited(rig, scripted):
    server = scripted(lambda w: (w.send("hello\n"), w.send(w.rest().upper())), tls=False)
    tunnels = {"network": {"tunnels": [server.authority]}}
    gateway = rig(**tunnels)
    wire = gateway.connect(server.port)
    assert wire.until(b"\n") == b"hello\n"
    wire.send(b"abc" * 1_000_000)
    wire.sock.shutdown(socket.SHUT_WR)
    assert wire.rest() == b"ABC" * 1_000_000
    assert gateway.event(kind="tunnel")["url"] == f"tcp://{server.authority}"
    assert gateway.event(kind="reply")["sent"] == 3_000_000
    for closed in (rig(), rig(ceiling=[], **tunnels)):
        wire = closed.connect(server.port)
        wire.send(b"\0")
        assert wire.rest().startswith(b"HTTP/1.1 400")
    guarded = rig(network={"tunnels": [server.authority], "private": []}).plain()
    guarded.send(f"CONNECT {server.authority} HTTP/1.1\r\n\r\n")
    assert guarded.reply().status == 403
    assert server.connections == 1


def test_a_cut_ends_a_tunnel(rig, scripted):
    server = scripted(lambda wire: wire.rest(), tls=False)
    gateway = rig(network={"tunnels": [server.authority]})
    wire = gateway.connect(server.port)
    gateway.call(gateway.session.cut)
    assert wire.rest() == b""
    again = gateway.plain()
    again.send(f"CONNECT {server.authority} HTTP/1.1\r\n\r\n")
    assert again.reply().status == 403
