"""Once a mark is set, a rule with `ask-after=` needs a person."""

import ssl
import threading
from contextlib import closing, suppress

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect
from websockets.sync.server import serve

from sandbox_gateway.http.messages import Refusal
from sandbox_gateway.inspect.stage import Inspector
from support.datapath import HOST, Rig
from support.gateway import policy, until
from support.keyed import Keyed
from support.origin import Origin


class Person:
    def __init__(self):
        self.asked, self.agrees = [], False

    async def __call__(self, request, decision, body):
        self.asked.append(body)
        if not self.agrees:
            raise Refusal("a person refused this request")


@pytest.fixture
def web(tmp_path):
    with Origin(tmp_path) as origin:
        yield origin


def rules(web, more=""):
    read = f"GET {web.url('/page')} marks=web -> allow"
    return [read, f"POST {web.url('/out')} ask-after=web {more} -> allow"]


@pytest.mark.parametrize("above", [False, True])
def test_a_way_out_is_free_until_the_mark_and_asks_ever_after(tmp_path, web, above):
    person, text, wide = Person(), policy(rules(web)), policy([f"ANY {web.url()} -> allow"])
    own, ceiling = (wide, text) if above else (text, None)
    with closing(Keyed(tmp_path, own, web.env, ceiling=ceiling, ask=person)) as gateway:
        assert gateway.post(web.url("/out"), b"1").status == 200
        during = []  # While the page has not been sent yet.
        web.routes["/page"] = lambda _: (
            during.append(gateway.post(web.url("/out"), b"2").status) or (200, {}, b"")
        )
        assert (gateway.request("GET", web.url("/page")).status, during) == (200, [403])
        person.agrees = True
        assert [gateway.post(web.url("/out"), body).status for body in (b"3", b"4")] == [200, 200]
    assert person.asked == [b"2", b"3", b"4"]
    assert [event["marked"] for event in gateway.events if "marked" in event] == [["web"]]


def test_for_makes_the_yes_last(tmp_path, web):
    person = Person()
    person.agrees = True
    with closing(Keyed(tmp_path, policy(rules(web, "for=5m")), web.env, ask=person)) as gateway:
        gateway.request("GET", web.url("/page"))
        assert [gateway.post(web.url("/out"), body).status for body in (b"1", b"2")] == [200, 200]
    assert person.asked == [b"1"]


def test_a_body_begun_before_the_mark_cannot_end_after_it(web):
    with closing(Rig(web.upstreams, rules(web))) as gateway:
        pipeline, person = gateway.session.pipeline, Person()
        pipeline.inspector = Inspector(pipeline.policy, sandbox_id="t", keys=None, ask=person)
        wire = gateway.tls(web.port)
        wire.send(f"POST /out HTTP/1.1\r\nHost: {HOST}:{web.port}\r\nContent-Length: 2\r\n\r\na")
        until(lambda: gateway.session.table.exchanges)
        gateway.request("GET", web.url("/page"))
        wire.send("b")
        assert (wire.reply().status, person.asked) == (403, [b"ab"])
    assert [seen.path for seen in web.seen] == ["/page"]


def test_a_socket_opened_before_the_mark_asks_after_it(tmp_path, web):
    def echo(socket):
        with suppress(ConnectionClosed):
            for message in socket:
                seen.append(message)
                socket.send(message)

    person, seen = Person(), []
    with serve(echo, "127.0.0.1", 0, ssl=web.context) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        place = f"{HOST}:{server.socket.getsockname()[1]}"
        text = policy([*rules(web), f"WS {place} ask-after=web -> allow"])
        with closing(Keyed(tmp_path, text, web.env, ask=person)) as gateway:
            trust = ssl.create_default_context(cafile=gateway.ca_file)
            with connect(f"wss://{place}/", proxy=gateway.proxy, ssl=trust) as socket:
                socket.send("before")
                assert socket.recv() == "before"
                gateway.request("GET", web.url("/page"))
                socket.send("after")
                with pytest.raises(ConnectionClosed):
                    socket.recv()
    assert (seen, person.asked) == (["before"], [b"after"])
