"""`send=` is a bound: whatever is sent, and however, an origin never counts more."""

import random
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from hashlib import sha1

import pytest
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from wsproto.frame_protocol import FrameProtocol

from sandbox_gateway.inspect.stage import Inspector
from sandbox_gateway.inspect.tally import MemoryTally
from support.datapath import HOST, ok
from support.gateway import until

KEY = b64encode(b"sixteen bytes...")
UPGRADE = f"Upgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Key: {KEY.decode()}\r\n"
PROOF = b64encode(sha1(KEY + b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11").digest())


class Distant(MemoryTally):
    """It answers later, as Valkey and a sidecar do."""

    async def count(self, key, more, most):
        return super().count(key, more, most)


@pytest.fixture
def bounded(rig):
    def make(*rules, tally=None, **more):
        gateway = rig(*rules, **more)
        pipeline = gateway.session.pipeline
        pipeline.inspector = Inspector(pipeline.policy, sandbox_id="t", keys=None, tally=tally)
        return gateway

    return make


class Counting:
    """Counts every byte of HTTP/1 and WebSocket, and the fields and data of HTTP/2."""

    def __init__(self):
        self.sizes = {"h1": [], "h2": [], "ws": []}
        self.open = []

    def total(self):
        return sum(map(sum, self.sizes.values()))

    def __call__(self, wire):
        self.open.append(wire)
        try:
            (self.h2 if wire.sock.selected_alpn_protocol() == "h2" else self.h1)(wire)
        finally:
            self.open.remove(wire)

    def h1(self, wire):
        def got(data, kind="h1"):
            self.sizes[kind].append(len(data))
            return data

        while head := got(wire.head()).lower():
            if b"websocket" in head:
                wire.send(b"HTTP/1.1 101 Go\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n")
                wire.send(b"Sec-WebSocket-Accept: %b\r\n\r\n" % PROOF)
                while data := got(wire.sock.recv(1 << 16), "ws"):
                    wire.send(b"\x8a\x00" * data.count(b"\x89\x80"))
                return
            if b"chunked" in head:
                while size := int(got(wire.until(b"\n")).strip() or b"0", 16):
                    got(wire.read(size + 2))
                while got(wire.until(b"\n")).strip():
                    pass
            elif b"content-length" in head:
                got(wire.read(int(head.partition(b"content-length:")[2].split()[0])))
            if b"/hang-up" in head:
                return
            wire.send(ok())

    def h2(self, wire):
        h2 = H2Connection(H2Configuration(client_side=False))
        h2.initiate_connection()
        while data := wire.sock.recv(1 << 16):
            ended = set()
            for event in h2.receive_data(data):
                if isinstance(event, events.RequestReceived | events.TrailersReceived):
                    self.sizes["h2"].append(sum(len(n) + len(v) for n, v in event.headers))
                elif isinstance(event, events.DataReceived):
                    self.sizes["h2"].append(len(event.data))
                    h2.acknowledge_received_data(len(event.data), event.stream_id)
                elif isinstance(event, events.StreamEnded):
                    ended.add(event.stream_id)
                elif isinstance(event, events.StreamReset):
                    ended.discard(event.stream_id)
            for stream in ended:
                h2.send_headers(stream, [(":status", "200")], True)
            wire.send(h2.data_to_send())


@pytest.fixture
def counting(scripted):
    count = Counting()
    count.server = scripted(count)
    count.server._context.set_alpn_protocols(["h2", "http/1.1"])
    return count


def text(dice, most=600):
    return "x" * dice.choice([0, 1, dice.randrange(most)])


def over_h1(gateway, server, dice):
    wire = gateway.tls(server.port)
    path = dice.choice(["/p", "/p", "/p", "/hang-up"])  # The gateway then tries a PUT again.
    head = f"PUT {path}/{text(dice)}?{text(dice)} HTTP/1.1\r\nHost: {server.authority}\r\n"
    wire.send(f"{head}X-Data: a{text(dice)}\r\n")
    pieces = [text(dice) + "y" for _ in range(dice.randrange(4))]
    if dice.random() < 0.5:
        wire.send(f"Content-Length: {len(''.join(pieces))}\r\n\r\n")
    else:
        wire.send("Transfer-Encoding: chunked\r\n\r\n")
        pieces = [f"{len(piece):x}\r\n{piece}\r\n" for piece in pieces]
        pieces.append(f"0\r\nX-Last: a{text(dice)}\r\n\r\n")
    for piece in pieces:
        wire.send(piece)
    wire.head()
    return wire


def over_h2(gateway, server, dice):
    wire, h2 = gateway.tls(server.port, alpn="h2"), H2Connection()
    h2.initiate_connection()
    waiting = {1, 3}
    for stream in sorted(waiting):
        pseudo = {"method": "POST", "scheme": "https", "authority": server.authority}
        head = [(f":{name}", value) for name, value in pseudo.items()]
        h2.send_headers(stream, [*head, (":path", f"/p?{text(dice)}"), ("x-data", text(dice))])
        for _ in range(dice.randrange(3)):
            h2.send_data(stream, text(dice).encode())
        h2.send_headers(stream, [("x-last", text(dice))], True)
    wire.send(h2.data_to_send())
    while waiting and (data := wire.sock.recv(1 << 16)):
        for event in h2.receive_data(data):
            if isinstance(event, events.StreamEnded | events.StreamReset):
                waiting.discard(event.stream_id)
    return wire


def over_websocket(gateway, server, dice):
    wire, frames = gateway.tls(server.port), FrameProtocol(client=True, extensions=[])
    wire.send(f"GET /p?{text(dice)} HTTP/1.1\r\nHost: {server.authority}\r\n{UPGRADE}\r\n")
    assert b" 502 " not in (head := wire.head())
    if b" 101 " in head:
        for _ in range(dice.randrange(1, 12)):
            wire.send(frames.send_data(text(dice, 300), dice.random() < 0.7))
            wire.send(frames.pong(text(dice, 125).encode()))
        wire.send(frames.send_data("", True) + frames.ping())
        wire.read(2)
    return wire


def flood(gateway, counting, seed):
    """What the origin counts once clients of each kind have sent at once."""

    def client(number):
        send = (over_h1, over_h2, over_websocket)[number % 3]
        with suppress(OSError):
            send(gateway, counting.server, random.Random(f"{seed} {number}")).close()

    with ThreadPoolExecutor(9) as pool:
        list(pool.map(client, range(45)))
    gateway.call(gateway.session.close)
    until(lambda: not counting.open)
    return counting.total()


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(2, 40))]
)
def test_an_origin_never_counts_more_than_the_bound(bounded, counting, seed):
    most = random.Random(seed).randrange(12_000, 24_000)
    rule = f"ANY,WS {counting.server.authority} send={most} -> allow"
    gateway = bounded(rule, tally=Distant() if seed % 2 else None)
    assert most / 3 < flood(gateway, counting, seed) <= most
    assert any("bytes are left" in event["reason"] for event in gateway.events)


def test_without_a_bound_the_same_clients_send_more(bounded, counting):
    gateway = bounded(f"ANY,WS {counting.server.authority} -> allow")
    assert flood(gateway, counting, 0) > 24_000
    assert all(map(sum, counting.sizes.values()))


@pytest.mark.parametrize("send", [over_h1, over_h2, over_websocket])
def test_the_charge_for_each_request_covers_what_arrives(bounded, counting, send):
    """So no mix of requests can pass the bound, though the slack of one might hide another."""
    tally = MemoryTally()
    gateway = bounded(f"ANY,WS {counting.server.authority} send=1GiB -> allow", tally=tally)
    for seed in range(12):
        before = sum(tally.counts.values()) - counting.total()
        send(gateway, counting.server, random.Random(seed)).close()
        assert 0 <= sum(tally.counts.values()) - counting.total() - before < 600


def test_an_upgrade_has_no_body_whose_trailers_could_leave_uncounted(bounded, counting):
    def answer(rest):
        wire = gateway.tls(counting.server.port)
        wire.send(f"GET / HTTP/1.1\r\nHost: {counting.server.authority}\r\n{UPGRADE}{rest}")
        return wire.head().split()[1]

    gateway = bounded(f"ANY,WS {counting.server.authority} send=1KiB -> allow")
    chunked = answer(f"Transfer-Encoding: chunked\r\n\r\n0\r\nX-Last: {'x' * 8000}\r\n\r\n")
    assert (chunked, counting.total()) == (b"403", 0)
    assert answer("\r\n") == b"101"


def test_a_body_that_cannot_fit_is_refused_whole_and_costs_nothing(bounded, origin):
    gateway = bounded(f"POST {origin.url()} send=2KiB -> allow")
    refused = gateway.request("POST", origin.url("/big"), b"x" * 2048)
    assert (refused.status, b"send=2KiB" in refused.body, origin.connections) == (403, True, 0)
    assert gateway.request("POST", origin.url("/fits"), b"x" * 1800).status == 200
    assert gateway.request("POST", origin.url("/empty"), b"").status == 403
    assert [seen.path for seen in origin.seen] == ["/fits"]
    assert not any(event.get("violation") for event in gateway.events)


def test_a_name_is_charged_before_it_is_looked_up(bounded):
    gateway, names = bounded("GET http://*.example.com/ send=100 -> allow"), []

    async def resolve(host):
        names.append(host)
        return ["192.0.2.1"]

    gateway.dialer.resolver.resolve = resolve
    assert gateway.request("GET", f"http://{'a' * 60}.example.com/").status == 403
    assert not names


@pytest.mark.parametrize(("own", "above"), [("send=1KiB", ""), ("", "send=1KiB")])
def test_the_smaller_of_a_bound_and_its_ceiling_holds(bounded, origin, own, above):
    rule = f"POST {origin.url()} {{}} -> allow"
    gateway = bounded(rule.format(own or "send=1MiB"), ceiling=[rule.format(above)])
    replies = [gateway.request("POST", origin.url("/"), b"x" * 600) for _ in range(2)]
    assert [reply.status for reply in replies] == [200, 403]
    assert (b"the gateway's own policy" in replies[1].body) == bool(above)


def test_another_spelling_cannot_reach_a_wider_rule(bounded, origin):
    gateway = bounded(f"GET {origin.url('/a')} send=1 -> allow", f"GET {origin.url()} -> allow")
    for path in ("/a", "/A", "/%61", "/a;x", "/b/..%2fa"):
        assert gateway.request("GET", origin.url(path)).status == 403
    assert gateway.request("GET", origin.url("/b")).status == 200


@pytest.mark.parametrize("tally", [MemoryTally, Distant])
def test_a_tunnel_is_bounded_over_all_its_connections(bounded, scripted, tally):
    def script(wire):
        seen.append(data := wire.rest())
        wire.send(b"%d" % len(data))

    def send(size):
        wire = gateway.connect(server.port)
        wire.send(b"x" * size)
        wire.sock.shutdown(1)
        return wire.rest()

    seen, server = [], scripted(script, tls=False)
    gateway = bounded(network={"tunnels": [f"{server.authority} send=1KiB"]}, tally=tally())
    assert [send(600), send(600), send(350)] == [b"600", b"", b"350"]
    wire = gateway.plain()
    wire.send(f"CONNECT {HOST}:{server.port} HTTP/1.1\r\n\r\n")
    assert b"send=1KiB" in wire.rest()
    assert (sum(map(len, seen)), server.connections) == (950, 3)


def test_the_log_says_what_left_and_to_whom(rig, origin):
    gateway = rig(f"POST {origin.url()} -> allow")
    origin.handler = lambda seen: (200, {}, iter([b"y" * 100_000] * 3) if seen.body else b"ok")
    wire, head = gateway.tls(origin.port), "POST {} HTTP/1.1\r\nHost: " + origin.authority
    wire.send(head.format("/small") + "\r\nX: 1\r\n\r\n")
    wire.reply()
    small = gateway.event(url=origin.url("/small"), address="127.0.0.1")
    assert (small["sent"], small["received"]) == (len(head.format("/small")) + 10, 2)
    assert ("query" in small, small["ms"] >= 0) == (False, True)
    wire.send(head.format("/big?secret") + "\r\nContent-Length: 500000\r\n\r\n" + "x" * 500_000)
    wire.reply()
    big = gateway.event(kind="reply", url=origin.url("/big"))
    assert (big["sent"] - len(head.format("/big?secret")), big["received"]) == (500_004, 300_000)
    assert big["query"] and "secret" not in str(gateway.events)
    assert sum("sent" in event for event in gateway.events) == 2


@pytest.mark.parametrize(("count", "logged"), [(2, 2), (500, 60)])
def test_the_log_names_the_refs_of_a_push(rig, origin, count, logged):
    refs = [f"refs/heads/{number:03}" for number in range(count)]
    lines = [f"{'0' * 40} {'1' * 40} {ref}" for ref in refs]
    lines[0] += "\0 report-status"
    body = "".join(f"{len(line) + 4:04x}{line}" for line in lines) + "0000PACK"
    gateway = rig(f"POST {origin.url()} -> allow")
    gateway.request("POST", origin.url("/r.git/git-receive-pack"), body.encode())
    assert gateway.event(refs=refs[:logged]).get("truncated", False) == (count > logged)
