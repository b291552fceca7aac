"""What the pipeline promises to an inspection."""

import asyncio
from types import SimpleNamespace

import pytest

from sandbox_gateway.http.messages import Refusal
from sandbox_gateway.proxy.inspection import Inspection
from support.gateway import until


class Shouting(Inspection):
    changes_length = True
    closes = 0

    async def admit(self, request, body):
        if request.path == "/waits":
            await asyncio.Event().wait()
        elif request.path == "/first":
            self.first = await body.more()
        elif (whole := await body.whole()) == b"no":
            raise Refusal("not that", 409, body=b"own words")
        else:
            body.replace(whole.upper() + b"!")
        request.headers.append((b"x-key", b"a\r\nb: c" if request.path == "/split" else b"k"))

    def reply_data(self, data):
        return data * 2

    def reply_end(self, trailers):
        return b"."

    def close(self):
        self.closes += 1
        return {"tokens": 7}


@pytest.fixture
def inspected(rig, origin):
    inspections = []

    def claim(request, decisions):
        if request.path != "/free":
            inspections.append(Shouting())
            return inspections[-1]
        return None

    origin.handler = lambda seen: (200, {}, b"x")
    gateway = rig(
        f"POST {origin.url()} -> allow",
        network={"limits": {"body": "1MiB"}},
        session={"inspector": SimpleNamespace(claim=claim, outflow=lambda *_: None)},
    )
    yield gateway
    assert inspections and all(inspection.closes == 1 for inspection in inspections)


def test_an_inspection_edits_the_request_and_its_reply_and_no_other(inspected, origin):
    assert inspected.request("POST", origin.url("/"), iter([b"a", b"b"])).body == b"xx."
    assert inspected.request("POST", origin.url("/free"), iter([b"a", b"b"])).body == b"x"
    assert [(s.body, s.headers["x-key"]) for s in origin.seen] == [(b"AB!", "k"), (b"ab", None)]
    requests = [event for event in inspected.events if event["kind"] == "request"]
    assert [event.get("tokens") for event in requests] == [7, None]


def test_an_inspection_may_read_only_the_start_of_a_body_that_is_over_the_limit(inspected, origin):
    body = bytes(range(256)) * 20_000
    assert inspected.request("POST", origin.url("/"), body).status == 413
    assert inspected.request("POST", origin.url("/"), iter([body])).status == 413
    assert origin.connections == 0
    assert inspected.request("POST", origin.url("/first"), body).status == 200
    assert origin.seen[0].body == body


def test_an_inspection_refuses_in_its_own_words_and_cannot_split_a_head(inspected, origin):
    reply = inspected.request("POST", origin.url("/"), b"no")
    assert (reply.status, reply.body) == (409, b"own words")
    assert inspected.request("POST", origin.url("/split")).status == 500
    assert origin.connections == 0


def test_an_inspection_that_reads_the_body_asks_for_it(inspected, origin):
    wire = inspected.tls(origin.port)
    fields = f"Host: {origin.authority}\r\nContent-Length: 1\r\nExpect: 100-continue"
    wire.send(f"POST / HTTP/1.1\r\n{fields}\r\n\r\n")
    assert wire.head().startswith(b"HTTP/1.1 100")
    wire.send("a")
    assert wire.reply().status == 200 and origin.seen[0].headers["expect"] is None


def test_a_request_that_is_left_in_its_inspection_is_not_logged_as_allowed(inspected, origin):
    wire = inspected.tls(origin.port)
    wire.send(f"POST /waits HTTP/1.1\r\nHost: {origin.authority}\r\n\r\n")
    until(lambda: inspected.session.table.exchanges)
    wire.close()
    assert "violation" not in inspected.event(decision="deny")


def test_an_ask_with_nobody_to_ask_is_refused(rig, origin):
    assert rig(f"GET {origin.url()} -> ask").request("GET", origin.url()).status == 403
    assert origin.connections == 0
