"""Heads, read from plain bytes."""

import random

import pytest
from httptools import HttpRequestParser, HttpResponseParser

from sandbox_gateway.http import framing
from sandbox_gateway.http.chunked import Chunked
from sandbox_gateway.http.framing import Heads, read_fields
from sandbox_gateway.http.messages import Failure, Refusal
from sandbox_gateway.http.replies import read_reply

PLAIN = b"\r\nHost: h\r\nUser-Agent: a b \r\n\r\n"
OK = b"HTTP/1.1 200 OK\r\nETag: a\r\nContent-Length: 2\r\n\r\n"


def block(fields):
    return b"\r\nHost: h\r\n%b\r\n\r\n" % fields


@pytest.mark.parametrize(
    "fields",
    [
        b"Host: other",
        b"Content-Length: 1\r\nContent-Length: 1",
        b"Content-Length: 1\r\nTransfer-Encoding: chunked",
        b"Transfer-Encoding: gzip, chunked",
        b"Content-Length: +1",
        b"A : b",
        b"A: b\r\n c",
    ],
)
def test_a_request_with_two_readings_is_refused_and_spoils_no_later_one(fields):
    heads = Heads(HttpRequestParser)
    with pytest.raises(Refusal, match="malformed"):
        read_fields(heads, block(fields))
    assert list(read_fields(heads, PLAIN)) == [(b"user-agent", b"a b")]


@pytest.mark.parametrize(
    "fields",
    [
        b"A: b",
        b"Content-Length: 900",
        b"Transfer-Encoding: chunked",
        b"Connection: close",
        b"Proxy-Connection: close",
        b"Connection: upgrade\r\nUpgrade: websocket",
    ],
)
def test_nothing_of_one_request_reaches_the_next(fields):
    heads = Heads(HttpRequestParser)
    read_fields(heads, block(fields))
    after = read_fields(heads, PLAIN)
    assert (after.host, list(after), after.length) == (b"h", [(b"user-agent", b"a b")], 0)


def test_only_end_to_end_fields_are_kept():
    sent = b"Connection: x-a\r\nX-A: 1\r\nX_Forwarded_Host: b\r\nX-HTTP-Method: PUT"
    fields = read_fields(Heads(HttpRequestParser), block(sent))
    assert list(fields) == [(b"x-http-method", b"PUT")] and fields.overrides == ("PUT",)


@pytest.mark.parametrize("body", [b"", b"ab"])
def test_replies_follow_each_other_whether_or_not_a_body_was_seen(body):
    heads = Heads(HttpResponseParser)
    for _ in range(3):
        reply = read_reply(heads, OK + body, False)
        assert (reply.status, reply.length, reply.verbatim) == (200, 2, True)
        assert reply.headers == [(b"ETag", b"a"), (b"Content-Length", b"2")]
        assert reply.rest == body


@pytest.mark.parametrize("field", [b"Alt-Svc: x", b"Sandbox-Gateway: a", b"Connection: close"])
def test_a_reply_with_a_field_that_is_not_passed_on_is_written_anew(field):
    reply = read_reply(Heads(HttpResponseParser), OK.replace(b"ETag: a", field), False)
    assert not reply.verbatim and reply.headers == [(b"Content-Length", b"2")]


def test_a_length_inside_another_field_is_no_length():
    head = b"HTTP/1.1 200 OK\r\nTransfer-Encoding:Content-Length: 0\r\n\r\n"
    with pytest.raises(Failure):
        read_reply(Heads(HttpResponseParser), head, False)


@pytest.mark.parametrize("spell", [bytes.lower, bytes.upper, bytes.title])
def test_no_spelling_carries_a_field_that_must_be_removed(spell):
    for name in framing.URL_OVERRIDES | framing.HOP_BY_HOP - {b"transfer-encoding"}:
        for spelling in (spell(name), spell(name).replace(b"-", b"_")):
            assert not read_fields(Heads(HttpRequestParser), block(spelling + b": a")).kept
    for name in framing.NOT_REPLIED - {b"transfer-encoding"}:
        reply = read_reply(Heads(HttpResponseParser), OK.replace(b"ETag", spell(name)), False)
        assert not reply.verbatim and reply.headers == [(b"Content-Length", b"2")]


@pytest.mark.parametrize("kind", [HttpRequestParser, HttpResponseParser])
def test_each_line_of_a_head_that_llhttp_takes_is_one_well_formed_field(kind):
    """Lines are passed on as they came, so this is all that makes them safe."""
    names = b"A Host Connection Proxy-Connection Content-Length Transfer-Encoding Upgrade".split()
    values = [b"", b"1", b"close", b"keep-alive, a", b"chunked", b"a:b"]
    noise = [b""] * 40 + [b"\r\n", b"\r\n ", *(bytes([c]) for c in b" \t\r\n:\0\x0b\x7f")]
    first = b"POST / HTTP/1.1" if kind is HttpRequestParser else b"HTTP/1.1 200 OK"
    pick, heads, taken = random.Random(1).choice, Heads(kind), 0
    for _ in range(20_000):
        parts = [p for _ in "ab" for p in (b"\r\n", pick(names), b":", pick(values))]
        head = first + b"".join(part + pick(noise) for part in parts) + b"\r\n\r\n"
        head = head[: head.index(b"\r\n\r\n") + 4]
        try:
            found = [line.partition(b":") for line in heads.read(head)[1]]
        except ValueError:
            continue
        taken += 1
        assert all(colon and framing.well_formed([(n, v)]) for n, colon, v in found), head
    assert taken > 1000


@pytest.mark.parametrize("size", [1, 3, 5000, 1 << 20])
@pytest.mark.parametrize("after", [b"", b"\r\n", b"POST / HTTP/1.1\r\nContent-Length: 1\r\n\r\nx"])
def test_a_chunked_body_ends_in_the_same_place_however_it_is_cut(size, after):
    body = b"\r\n0\r\n\r\n" * 3000
    data = framing.chunk(body, True, [(b"T", b"1")]) + after
    decoder, found, at = Chunked(1000), b"", 0
    while not decoder.done:
        piece, rest = decoder.feed(data[at : at + size])
        found, at = found + piece, at + size
    assert (found, rest + data[at:], decoder.trailers) == (body, after, [(b"T", b"1")])
