"""A peer's last bytes and its reset reach the gateway together. Both must be noticed."""

import asyncio
import contextlib
import queue
import socket
import struct
import threading

import pytest

from support.datapath import ok
from support.gateway import PATIENCE, until

either_scheme = pytest.mark.parametrize("tls", [True, False], ids=["https", "http"])


@contextlib.contextmanager
def stalled(gateway):
    """The gateway finds all that happens in here in one turn of its loop."""
    began, ended = threading.Event(), threading.Event()
    gateway.loop.call_soon_threadsafe(lambda: (began.set(), ended.wait(PATIENCE)))
    assert began.wait(PATIENCE)
    try:
        yield
    finally:
        ended.set()


def send_at_once(wire, data):
    wire.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    wire.send(data)


def send_and_reset(wire, data):
    send_at_once(wire, data)
    wire.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    wire.close()


@pytest.fixture
def puppet(scripted, stack):
    """A server that hands each connection to the test."""

    def make(tls):
        wires, over = queue.Queue(), threading.Event()
        stack.callback(over.set)
        server = scripted(lambda wire: (wires.put(wire), over.wait()), tls=tls)
        server.accept = lambda: wires.get(timeout=PATIENCE)
        return server

    return make


@pytest.fixture
def posted(rig, puppet):
    """The gateway, the client's wire and the server's, once the head of a POST has arrived."""

    def make(tls, length=0):
        server = puppet(tls)
        gateway = rig(f"POST {server.url} -> allow")
        client = gateway.tls(server.port) if tls else gateway.plain()
        target = "/" if tls else server.url
        client.send(f"POST {target} HTTP/1.1\r\nHost: {server.authority}\r\n")
        client.send(f"Content-Length: {length}\r\n\r\n")
        upstream = server.accept()
        assert upstream.head().startswith(b"POST")
        return gateway, client, upstream

    return make


@either_scheme
def test_a_reply_that_is_cut_short_ends(posted, tls):
    gateway, client, upstream = posted(tls)
    with stalled(gateway):
        send_and_reset(upstream, ok(b"whole")[:-1])
    assert client.rest().endswith(b"\r\n\r\nwhol")
    assert "middle of its reply" in gateway.event(kind="reply")["error"]


@either_scheme
def test_a_connection_that_was_reset_leaves_the_pool(posted, tls):
    gateway, client, upstream = posted(tls)
    with stalled(gateway):
        send_and_reset(upstream, ok(b"whole"))
    assert client.reply().body == b"whole"
    until(lambda: gateway.session.pipeline.pool._idle.count == 0, 20)  # An idle one stays for 50 s.


@either_scheme
def test_an_upload_that_is_cut_short_ends(posted, tls):
    gateway, client, upstream = posted(tls, length=9)
    with stalled(gateway):
        send_and_reset(client, b"half")
    assert upstream.rest() == b"half"


@either_scheme
def test_an_early_reply_survives_the_reset_that_follows_it(posted, tls):
    gateway, client, upstream = posted(tls, length=1 << 20)
    with stalled(gateway):
        send_at_once(client, bytes(1000))  # First in line, and passing it on would fail.
        send_and_reset(upstream, ok(b"early"))
    assert client.reply().body == b"early"


def test_a_reset_is_noticed_after_a_pause(rig, puppet):
    server = puppet(tls=False)
    gateway = rig(network={"tunnels": [server.authority]})
    client, upstream = gateway.connect(server.port), server.accept()
    (tunnel,) = gateway.call(list, gateway.session.table.connections)
    gateway.call(tunnel.far.transport.pause_reading)
    send_and_reset(upstream, b"last words")
    gateway.start(asyncio.sleep(0.01)).result(PATIENCE)
    gateway.call(tunnel.far.transport.resume_reading)
    assert client.rest() == b"last words"


@pytest.mark.parametrize("side", ["client", "server"])
def test_a_tunnel_ends_after_its_last_bytes(rig, puppet, side):
    server = puppet(tls=False)
    gateway = rig(network={"tunnels": [server.authority]})
    ends = [gateway.connect(server.port), server.accept()]
    leaving, staying = ends if side == "client" else reversed(ends)
    with stalled(gateway):
        send_and_reset(leaving, b"last words")
    assert staying.rest() == b"last words"
