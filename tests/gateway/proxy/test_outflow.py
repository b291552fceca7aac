"""What a check on the way out is shown, and that it can hold back, delay and refuse."""

import asyncio
import os
import ssl
import threading
from types import SimpleNamespace

import pytest
from websockets.sync.client import connect
from websockets.sync.server import serve

from sandbox_gateway.http.messages import Refusal
from sandbox_gateway.proxy.outflow import Check, Outflow
from support.datapath import HOST


class Finder(Check):
    """Keeps five bytes back, so that `secret` never leaves whole."""

    def __init__(self, parts, slow):
        self.parts, self.slow, self.kept = parts, slow, b""

    def see(self, part, data, end):
        return self.later(part, data, end) if self.slow else self.now(part, data, end)

    async def later(self, *seen):
        await asyncio.sleep(0.001)
        return self.now(*seen)

    def now(self, part, data, end):
        self.parts[part] = self.parts.get(part, b"") + data
        if part in ("body", "message", "stream"):
            data = self.kept + data
            self.kept = b"" if end else data[-5:]
        if b"secret" in data:
            raise Refusal(f"found in the {part}")
        return data if end else data[:-5]

    def close(self):
        return {"hint": "closed"}


@pytest.fixture(params=[False, True], ids=["at once", "delayed"])
def checked(request, rig):
    def outflow(*_):
        return Outflow(lambda: [Finder(parts, request.param)])

    def make(*rules, **more):
        claims = SimpleNamespace(claim=lambda *_: None, outflow=outflow, tunnel_outflow=outflow)
        gateway = rig(*rules, session={"inspector": claims}, **more)
        gateway.parts = parts
        return gateway

    parts = {}
    return make


def test_a_request_arrives_as_it_was_sent(checked, origin):
    gateway, body = checked(f"POST {origin.url()} -> allow"), os.urandom(2 << 20)
    assert gateway.request("POST", origin.url("/a?b"), body, {"X-C": "d"}).status == 200
    assert origin.seen[0].body == gateway.parts["body"] == body
    assert gateway.parts["head"].startswith(b"POST /a?b HTTP/1.1\r\nHost: " + HOST.encode())
    assert b"\r\nX-C: d\r\n" in gateway.parts["head"]
    gateway.event(hint="closed")


@pytest.mark.parametrize("part", ["head", "body", "trailers"])
def test_a_refusal_in_any_part_keeps_the_request_from_ending(checked, scripted, part):
    seen = []
    server = scripted(lambda wire: seen.append(wire.rest()))
    gateway = checked(f"POST {server.url} -> allow")
    word = {"head": "public", "body": "public", "trailers": "public", part: "secret"}
    wire = gateway.tls(server.port)
    wire.send(f"POST /{word['head']} HTTP/1.1\r\nHost: {server.authority}\r\n")
    wire.send("Transfer-Encoding: chunked\r\n\r\n")
    for piece in (*(f"1\r\n{c}\r\n" for c in word["body"]), f"0\r\nX: {word['trailers']}\r\n\r\n"):
        wire.send(piece)
    assert wire.reply().status == 403
    assert gateway.event(decision="deny")["reason"] == f"found in the {part}"
    assert (server.connections == 0) == (part == "head")
    assert not any(b"secret" in data or b"\r\n0\r\n" in data for data in seen)


def test_websocket_messages_are_seen_plain_and_arrive_whole(checked, upstreams):
    def echo(socket):
        for message in socket:
            socket.send(message)

    context = upstreams.authority.new_context([HOST], ("http/1.1",))
    with serve(echo, "127.0.0.1", 0, ssl=context, max_size=None) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        place = f"{HOST}:{server.socket.getsockname()[1]}"
        gateway = checked(f"WS {place} -> allow")
        trust = ssl.create_default_context(cafile=gateway.ca_file)
        messages = ["", "é" * 200_000, os.urandom(300_000)]
        with connect(f"wss://{place}/", proxy=gateway.proxy, ssl=trust, max_size=None) as socket:
            for message in messages:
                socket.send(message)
                assert socket.recv() == message
            assert socket.ping(b"there?").wait(30)
    assert gateway.parts["message"] == messages[1].encode() + messages[2]
    assert gateway.parts["control"] == b"there?"


def test_a_tunnel_gets_what_was_held_back_before_its_end(checked, scripted):
    server = scripted(lambda wire: wire.send(wire.rest()), tls=False)
    gateway, data = checked(network={"tunnels": [server.authority]}), os.urandom(2 << 20)
    wire = gateway.connect(server.port)
    wire.send(data)
    wire.sock.shutdown(1)
    assert wire.rest() == data == gateway.parts["stream"]
