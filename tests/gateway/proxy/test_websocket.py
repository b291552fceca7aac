"""WebSocket needs a rule that names it, and a real handshake."""

import os
import ssl
import threading
from base64 import b64encode
from hashlib import sha1
from types import SimpleNamespace

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect
from websockets.sync.server import serve

from sandbox_gateway.http.messages import Refusal
from sandbox_gateway.proxy.inspection import Inspection
from support.datapath import HOST, ok

KEY = b64encode(b"sixteen bytes...")
UPGRADE = f"Upgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Key: {KEY.decode()}\r\n"
PROOF = b64encode(sha1(KEY + b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11").digest())


@pytest.fixture
def echo(upstreams):
    def handler(socket):
        try:
            for message in socket:
                server.seen.append(message)
                socket.send(message)
        except ConnectionClosed:
            pass

    context = upstreams.authority.new_context([HOST], ("http/1.1",))
    with serve(handler, "127.0.0.1", 0, ssl=context, max_size=None) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        server.seen, server.place = [], f"{HOST}:{server.socket.getsockname()[1]}"
        yield server


def dial(gateway, echo):
    context = ssl.create_default_context(cafile=gateway.ca_file)
    return connect(f"wss://{echo.place}/live", proxy=gateway.proxy, ssl=context, max_size=None)


def test_only_a_ws_rule_allows_an_upgrade(rig, echo):
    with pytest.raises(InvalidStatus, match="403"):
        dial(rig(f"ANY {echo.place} -> allow"), echo).close()
    gateway = rig(f"WS {echo.place}/live -> allow")
    assert gateway.request("GET", f"https://{echo.place}/live").status == 403
    with dial(gateway, echo) as socket:
        for message in ("text", os.urandom(3 << 20)):
            socket.send(message)
            assert socket.recv() == message
    assert gateway.event(method="WS")["status"] == 101


def test_a_frame_that_comes_with_the_101_is_not_lost(rig, scripted):
    def script(wire):
        wire.head()
        head = b"HTTP/1.1 101 Go\r\nUpgrade: websocket\r\nConnection: upgrade\r\n"
        wire.send(head + b"Sec-WebSocket-Accept: %b\r\n\r\n\x81\x02hi" % PROOF)
        wire.send(wire.read(3))

    server = scripted(script)
    wire = rig(f"WS {server.url} -> allow").tls(server.port)
    wire.send(f"GET / HTTP/1.1\r\nHost: {server.authority}\r\n{UPGRADE}\r\nabc")
    assert wire.head().startswith(b"HTTP/1.1 101")
    assert wire.rest() == b"\x81\x02hiabc"


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (ok(), 502),
        (ok().replace(b"200", b"401"), 401),
        (b"HTTP/1.1 101 Go\r\nUpgrade: websocket\r\n\r\n", 502),
    ],
)
def test_without_a_real_handshake_what_follows_is_still_decided(rig, scripted, sent, status):
    after, done = [], threading.Event()
    server = scripted(lambda w: (w.head(), w.send(sent), after.append(w.rest()), done.set()))
    gateway = rig(f"WS {server.url} -> allow")
    wire = gateway.tls(server.port)
    head = f" HTTP/1.1\r\nHost: {server.authority}\r\n"
    wire.send(f"GET /{head}{UPGRADE}\r\nGET /secret{head}\r\n")
    assert [wire.reply().status for _ in "ab"] == [status, 403]
    gateway.call(gateway.session.cut)
    assert done.wait(60) and after == [b""]


def test_a_hold_sees_whole_messages_however_they_are_split(rig, echo):
    class Reading(Inspection):
        checks_messages = True

        def client_message(self, message):
            if b"forbidden" in message:
                raise Refusal("not that word")

        def server_message(self, message):
            return message.replace(b"secret", b"******")

    inspector = SimpleNamespace(claim=lambda *_: Reading())
    gateway = rig(f"WS {echo.place} -> allow", session={"inspector": inspector})
    with dial(gateway, echo) as socket:
        socket.send(["a sec", "ret"])
        assert socket.recv() == "a ******"
        assert socket.ping().wait(60)
        with pytest.raises(ConnectionClosed):
            socket.send([b"forb", b"idden"])
            socket.recv()
    assert echo.seen == ["a secret"]
    assert gateway.event(decision="deny")["reason"] == "not that word"


def test_checked_messages_that_come_in_a_flood_all_pass_up_to_the_close(rig, scripted):
    inward, outward, heard = b"\x82\x01a" * 20_000, b"\x82\x81\0\0\0\0b" * 20_000, []

    class Counting(Inspection):
        checks_messages = True

        def client_message(self, message):
            heard.append(message)

    def script(wire):
        wire.head()
        head = b"HTTP/1.1 101 Go\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
        wire.send(b"%bSec-WebSocket-Accept: %b\r\n\r\n%b" % (head, PROOF, inward))
        wire.read(len(outward))
        wire.send(inward)

    server, inspector = scripted(script), SimpleNamespace(claim=lambda *_: Counting())
    wire = rig(f"WS {server.url} -> allow", session={"inspector": inspector}).tls(server.port)
    wire.send(f"GET / HTTP/1.1\r\nHost: {server.authority}\r\n{UPGRADE}\r\n")
    assert wire.head().startswith(b"HTTP/1.1 101")
    wire.send(outward)
    assert wire.rest() == inward * 2 and heard == [b"b"] * 20_000
