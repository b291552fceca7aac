"""HTTP/2 on both sides: a decision for each stream, flow control, trailers and gRPC."""

import os
import queue
import subprocess
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc
import pytest
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.settings import SettingCodes

from support.datapath import HOST, ok
from support.gateway import PATIENCE, until
from support.nginx import nginx


class Peer:
    """An HTTP/2 client that will send anything."""

    def __init__(self, gateway, port):
        self.wire, self.authority = gateway.tls(port, alpn="h2"), f"{HOST}:{port}"
        config = H2Configuration(validate_outbound_headers=False, normalize_outbound_headers=False)
        self.h2 = H2Connection(config)
        self.h2.initiate_connection()
        self.heads, self.bodies, self.ends, self.resets = {}, defaultdict(bytes), {}, {}

    def ask(self, path, method="GET", *fields, end=True, **pseudo):
        pseudo = {"method": method, "scheme": "https", "authority": self.authority, **pseudo}
        head = [(f":{name}", value) for name, value in {**pseudo, "path": path}.items()]
        stream = self.h2.get_next_available_stream_id()
        self.h2.send_headers(stream, [*head, *fields], end)
        return stream

    def status(self, stream):
        """Once the stream has ended: its status, or None if it or the connection was reset."""
        while stream not in self.ends:
            self.wire.send(self.h2.data_to_send())
            data = self.wire.sock.recv(1 << 16)
            if not data:
                return None
            for event in self.h2.receive_data(data):
                if isinstance(event, events.ResponseReceived):
                    self.heads[event.stream_id] = dict(event.headers)
                elif isinstance(event, events.DataReceived):
                    self.bodies[event.stream_id] += event.data
                    self.h2.acknowledge_received_data(len(event.data), event.stream_id)
                elif isinstance(event, events.StreamEnded | events.StreamReset):
                    self.ends.setdefault(event.stream_id, isinstance(event, events.StreamEnded))
                    self.resets[event.stream_id] = getattr(event, "error_code", None)
                elif isinstance(event, events.ConnectionTerminated) and event.error_code:
                    return None
        return int(self.heads[stream][b":status"]) if self.ends[stream] else None


@pytest.fixture
def h2_origin(upstreams, tmp_path):
    certificate, key = upstreams.certificate(HOST)
    server = f"""
        ssl_certificate {certificate}; ssl_certificate_key {key}; keepalive_requests 7;
        location / {{ return 200 "$server_protocol $uri"; }}
        location /files {{ root {tmp_path}; dav_methods PUT; client_max_body_size 0; }}"""
    (tmp_path / "files").mkdir()
    with nginx(tmp_path, server, "ssl http2") as port:
        yield port


def test_each_stream_is_decided(rig, origin):
    peer = Peer(rig(f"GET {origin.url('/a')} -> allow"), origin.port)
    streams = [peer.ask(path) for path in ("/a/1", "/b", "/a/../b", "/a/2")]
    assert [peer.status(stream) for stream in streams] == [200, 403, 403, 200]
    assert sorted(seen.path for seen in origin.seen) == ["/a/1", "/a/2"]


def test_streams_outlive_an_upstreams_goaway(rig, h2_origin):
    peer = Peer(rig(f"GET {HOST}:{h2_origin} -> allow"), h2_origin)
    for _ in range(3):
        streams = [peer.ask(f"/{number}") for number in range(40)]
        assert {peer.status(stream) for stream in streams} == {200}, peer.bodies[streams[-1]]
        assert [peer.bodies[s] for s in streams] == [b"HTTP/2.0 /%d" % n for n in range(40)]


def test_large_bodies_pass_both_ways(rig, h2_origin, tmp_path):
    gateway = rig(f"GET,PUT {HOST}:{h2_origin} -> allow")
    data, url = os.urandom(20 << 20), f"https://{HOST}:{h2_origin}/files/a"
    env = {"https_proxy": gateway.proxy, "CURL_CA_BUNDLE": gateway.ca_file}
    curl = ["curl", "-fsS", "--http2", url]
    subprocess.run([*curl, "-T-"], input=data, env=env, check=True)
    assert (tmp_path / "files/a").read_bytes() == data
    assert subprocess.run(curl, env=env, capture_output=True).stdout == data


@pytest.mark.parametrize(("path", "status"), [("/no", 403), ("/ok", 200)])
def test_an_early_reply_ends_an_upload_cleanly(rig, scripted, path, status):
    early = ok(b"early", b"Connection: close\r\n")
    server = scripted(lambda wire: (wire.head(), wire.send(early), wire.rest()))
    gateway = rig(f"POST {server.url}/ok -> allow")
    env = {"https_proxy": gateway.proxy, "CURL_CA_BUNDLE": gateway.ca_file}
    curl = ["curl", "-sSm30", "--data-binary", "@-", "-w", " %{http_code}", server.url + path]
    for size in (1, 8 << 20):
        out = subprocess.run(curl, input=bytes(size), env=env, capture_output=True, check=True)
        assert out.stdout.endswith(b"early 200" if status == 200 else b"}\n 403")
    peer = Peer(gateway, server.port)
    stream = peer.ask(path, "POST", ("content-length", "1"), end=False)
    peer.wire.send(peer.h2.data_to_send())
    peer.h2.end_stream(stream)  # As curl does, short of the length, once it has the reply's head.
    late = peer.h2.data_to_send()
    assert peer.status(stream) == status
    peer.wire.send(late)
    assert peer.status(peer.ask(path, "POST")) == status
    assert [event["status"] for event in gateway.events] == [status] * 4


def test_an_early_success_waits_for_the_end_of_gits_upload(rig, scripted):
    early = ok(b"early", b"Connection: close\r\n")
    server = scripted(lambda wire: (wire.head(), wire.send(early), wire.rest()))
    gateway = rig(f"POST {server.url}/ok -> allow")
    peer = Peer(gateway, server.port)
    git = peer.ask("/ok", "POST", ("user-agent", "git/2.39.5"), end=False)
    peer.wire.send(peer.h2.data_to_send())
    gateway.event(status=200)
    assert peer.status(peer.ask("/ok", "POST", end=False)) == 200 and git not in peer.heads
    peer.h2.end_stream(git)
    assert peer.status(git) == 200 and peer.bodies[git] == b"early"


def test_nothing_in_a_stream_becomes_a_second_request_or_another_host(rig, origin):
    other = f"other.example.com:{origin.port}"
    gateway = rig(
        f"POST {origin.url('/a/read')} -> deny",
        f"ANY {origin.url('/a')} -> allow",
        f"ANY {other} -> allow",
    )
    split = "x\r\n\r\nGET /secret HTTP/1.1\r\nx: y"
    for path, method, fields, pseudo in [
        ("/a", "GET", [], {"authority": other}),
        ("/a", "GET", [("host", other)], {}),
        ("/a", "GET", [], {"scheme": "http"}),
        ("/a", "GET", [("x", split)], {}),
        ("/a", "GET", [("x y", "z")], {}),
        ("/a", "GET", [("x(", "z")], {}),
        ("/a HTTP/1.1\r\n" + split, "GET", [], {}),
        (origin.url("/a"), "GET", [], {}),
        ("/a", "GET /secret", [], {}),
        ("/a", "POST", [("transfer-encoding", "chunked")], {}),
        ("/a", "POST", [("content-length", "5")], {}),
        ("/a", "POST", [("x-http-method-override", "WS")], {}),
    ]:
        peer = Peer(gateway, origin.port)
        assert peer.status(peer.ask(path, method, *fields, **pseudo)) in (400, 403, None), fields
    for method, path, fields in [("GET", "/a/read", []), ("POST", "/a", [("content-length", "0")])]:
        peer = Peer(gateway, origin.port)
        stream = peer.ask(path, method, *fields, end=False)
        peer.h2.send_data(stream, b"GET /secret HTTP/1.1\r\n\r\n", end_stream=True)
        assert peer.status(stream) in (400, 403, None)
    assert origin.seen == []
    assert [event["decision"] for event in gateway.events] == ["deny"] * 14
    peer = Peer(gateway, origin.port)
    stream = peer.ask("/a", end=False)
    peer.h2.end_stream(stream)
    assert peer.status(stream) == 200


def test_a_protocol_error_quotes_no_field_from_either_side(rig, scripted):
    def script(wire):
        unchecked = {"validate_outbound_headers": False, "normalize_outbound_headers": False}
        h2 = H2Connection(H2Configuration(client_side=False, **unchecked))
        h2.initiate_connection()
        while data := wire.sock.recv(1 << 16):
            for event in h2.receive_data(data):
                if isinstance(event, events.RequestReceived):
                    h2.send_headers(event.stream_id, [(":status", "200"), ("x", "the-key ")])
            wire.send(h2.data_to_send())

    server = scripted(script, alpn="h2")
    gateway = rig(f"GET {server.url} -> allow")
    peer = Peer(gateway, server.port)
    assert peer.status(peer.ask("/")) == 502
    assert peer.status(peer.ask("/", "GET", ("authorization", "the-key "))) is None
    assert len(gateway.events) == 2 and "the-key" not in f"{gateway.events} {peer.bodies}"


def test_one_stream_over_a_limit_is_refused_alone(rig, origin):
    limits = {"limits": {"streams": 2, "header-size": "4KiB"}}
    gateway = rig(f"ANY {origin.url()} -> allow", network=limits)
    peer = Peer(gateway, origin.port)
    assert peer.status(peer.ask("/", "GET", ("x", "a" * 5000))) == 431
    assert peer.h2.remote_settings.max_concurrent_streams == 2
    del peer.h2.remote_settings[SettingCodes.MAX_CONCURRENT_STREAMS]  # Or it would keep to that.
    *streams, third = [peer.ask("/", "POST", end=False) for _ in range(3)]
    assert (peer.status(third), peer.resets[third]) == (None, ErrorCodes.REFUSED_STREAM)
    assert "network.limits.streams" in gateway.events[1]["reason"]
    for stream in streams:
        peer.h2.send_data(stream, b"x", end_stream=True)
    assert [peer.status(stream) for stream in streams] == [200, 200]


def test_a_broken_reply_resets_its_stream_and_a_reset_ends_its_request(rig, scripted):
    def script(wire):
        wire.send(ok(b"whole")[:-1]) if b"/broken" in wire.head() else wire.rest()

    server = scripted(script)
    gateway = rig(f"GET {server.url} -> allow")
    peer = Peer(gateway, server.port)
    waiting, broken = peer.ask("/waits"), peer.ask("/broken")
    assert peer.status(broken) is None
    peer.h2.reset_stream(waiting)
    peer.wire.send(peer.h2.data_to_send())
    assert "reset" in gateway.event(url=server.url + "/waits")["error"]
    until(lambda: not gateway.session.table.exchanges)


@pytest.mark.parametrize("scheme", ["https", "http"])
def test_a_grpc_stream_flows_both_ways_and_keeps_its_trailers(rig, upstreams, scheme):
    def chat(requests, context):
        yield from (request.upper() for request in requests)
        context.set_trailing_metadata([("total", "3")])
        context.abort(grpc.StatusCode.OUT_OF_RANGE, "no more")

    server = grpc.server(ThreadPoolExecutor(2))
    methods = dict.fromkeys(("Chat", "Admin"), grpc.stream_stream_rpc_method_handler(chat))
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("t.Echo", methods)])
    certificate, key = upstreams.authority.issue([HOST])
    if scheme == "https":
        port = server.add_secure_port(
            "127.0.0.1:0", grpc.ssl_server_credentials([(key, certificate)])
        )
    else:
        port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    gateway = rig(f"POST {scheme}://{HOST}:{port}/t.Echo/Chat -> allow")
    place, options = f"{HOST}:{port}", [("grpc.http_proxy", gateway.proxy)]
    trust = grpc.ssl_channel_credentials(gateway.authority.ca_pem)
    secure = scheme == "https"
    channel = (
        grpc.secure_channel(place, trust, options)
        if secure
        else grpc.insecure_channel(place, options)
    )
    try:
        outbox = queue.SimpleQueue()
        call = channel.stream_stream("/t.Echo/Chat")(iter(outbox.get, None), timeout=PATIENCE)
        for message in (b"a", b"b" * (2 << 20), b"c"):
            outbox.put(message)
            assert next(call) == message.upper()
        outbox.put(None)
        assert (call.code(), call.details()) == (grpc.StatusCode.OUT_OF_RANGE, "no more")
        assert ("total", "3") in call.trailing_metadata()
        refused = channel.stream_stream("/t.Echo/Admin")(iter([b"x"]), timeout=PATIENCE)
        assert refused.code() == grpc.StatusCode.PERMISSION_DENIED
        assert "sandbox-gateway refused" in refused.details()
    finally:
        channel.close()
        server.stop(0).wait()


def test_frames_that_wait_for_a_later_turn_are_all_read(rig, h2_origin, tmp_path):
    (tmp_path / "files/large").write_bytes(body := bytes(range(256)) * 4000)
    gateway = rig(f"GET {HOST}:{h2_origin} -> allow")
    peer = Peer(gateway, h2_origin)
    assert peer.status(peer.ask("/")) == 200
    (shared,) = gateway.session.pipeline.pool._shared.values()
    shared[0].turn = 0.0
    streams = [peer.ask("/files/large") for _ in range(9)]  # The origin closes after seven.
    assert [(peer.status(s), peer.bodies[s] == body) for s in streams] == [(200, True)] * 9


def test_a_head_that_would_take_long_is_refused_unread(rig, origin):
    gateway = rig(f"GET {origin.url()} -> allow")
    peer = Peer(gateway, origin.port)
    assert peer.status(peer.ask("/", "GET", *[("a", "")] * 2001)) == 431
    assert peer.status(peer.ask("/", "GET", *[("a", "")] * 50)) == 200
    with suppress(OSError):
        assert (
            peer.status(peer.ask("/", "GET", *[(f"a{n}", "~" * 1000) for n in range(99)])) is None
        )
    assert "DenialOfService" in gateway.event(decision="deny", violation=True)["reason"]
