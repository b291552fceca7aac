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
from wsproto.frame_protocol import FrameProtocol

from sandbox_gateway.inspect.scrub import Patterns, Scrubber
from sandbox_gateway.proxy.inspection import Inspection
from sandbox_gateway.proxy.memory import Memory
from sandbox_gateway.proxy.websocket import Messages
from sandbox_policy.sealed import NetworkLimits
from support.datapath import HOST, ok

SECRET = "secret-0123456789"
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


class Masking(Inspection):
    """The real scrubber, and the most that it was given at once."""

    checks_messages, most = True, 0

    def __init__(self):
        self.scrubber = Scrubber(Patterns([SECRET.encode()]))

    def reply_data(self, data):
        self.most = max(self.most, len(data))
        return self.scrubber.feed(data)

    def reply_end(self, trailers):
        return self.scrubber.end()

    def server_message(self, message):
        self.most = max(self.most, len(message))
        return self.scrubber.patterns.mask(message)


def test_a_message_is_masked_in_short_pieces_however_it_is_split(rig, echo):
    masking = Masking()
    inspector = SimpleNamespace(outflow=lambda *_: None, claim=lambda *_: masking)
    gateway = rig(f"WS {echo.place} -> allow", session={"inspector": inspector})
    large = f"é{SECRET}" * 70_000  # Over a fragment, with the key across every kind of seam.
    with dial(gateway, echo) as socket:
        for pieces in (["a sec", SECRET[3:]], [large], [large[:5000]], ["end"]):
            socket.send(pieces)
            assert socket.recv() == "".join(pieces).replace(SECRET, "*" * len(SECRET))
        assert socket.ping().wait(60)
    assert echo.seen == [f"a {SECRET}", large, large[:5000], "end"]
    assert 0 < masking.most < 4096


@pytest.mark.parametrize("way", ["outward", "inward"])
def test_a_large_message_is_never_written_at_once(way):
    messages, sent = Messages(Masking(), Memory(NetworkLimits())), b" " * (3 << 20)
    data = FrameProtocol(way == "outward", []).send_data(sent)
    turns = [getattr(messages, way)(data[at : at + 4096]) for at in range(0, len(data), 4096)]
    assert max(map(len, turns)) < 1.1 * (1 << 20)
    reader = FrameProtocol(way == "inward", [])
    reader.receive_bytes(b"".join(turns))
    frames = list(reader.received_frames())
    assert b"".join(frame.payload for frame in frames) == sent
    assert [frame.message_finished for frame in frames].index(True) == len(frames) - 1


def test_checked_messages_that_come_in_a_flood_all_pass_up_to_the_close(rig, scripted):
    inward, outward, heard = b"\x82\x01a" * 20_000, b"\x82\x81\0\0\0\0b" * 20_000, []

    def script(wire):
        wire.head()
        head = b"HTTP/1.1 101 Go\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
        wire.send(b"%bSec-WebSocket-Accept: %b\r\n\r\n%b" % (head, PROOF, inward))
        reader = FrameProtocol(False, [])
        reader.receive_bytes(wire.read(len(outward)))
        heard.extend(frame.payload for frame in reader.received_frames())
        wire.send(inward)

    server, inspector = (
        scripted(script),
        SimpleNamespace(outflow=lambda *_: None, claim=lambda *_: Masking()),
    )
    wire = rig(f"WS {server.url} -> allow", session={"inspector": inspector}).tls(server.port)
    wire.send(f"GET / HTTP/1.1\r\nHost: {server.authority}\r\n{UPGRADE}\r\n")
    assert wire.head().startswith(b"HTTP/1.1 101")
    wire.send(outward)
    assert wire.rest() == inward * 2 and heard == [b"b"] * 20_000
