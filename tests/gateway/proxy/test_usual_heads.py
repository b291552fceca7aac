"""The short ways to read a head take only what the general ways take, and read it alike."""

import itertools

import pytest

from fuzz.targets import read_both_ways
from sandbox_gateway.http import framing

ACTED_ON = sorted(framing.NOT_REPLIED | framing._SPECIAL)
# What may follow a name and its colon.
TAILS = [b"", b"Content-Length: 0", b" a", b" 1", b" chunked", b" a ", b"  a", b" keep-alive"]


@pytest.mark.parametrize("spell", [bytes.lower, bytes.upper, bytes.title])
def test_no_field_that_must_be_acted_on_takes_the_short_way(spell):
    for name, tail, line_end in itertools.product(ACTED_ON, TAILS, (b"\r\n", b"")):
        line = spell(name) + b":" + tail + line_end
        for fields in (line, line + b"Content-Length: 0\r\n", b"Content-Length: 0\r\n" + line):
            read_both_ways(b"\r\nHost: h\r\n%b\r\n" % fields)
            head = b"HTTP/1.1 200 OK\r\n%b\r\n" % fields
            if framing.usual_reply(head):
                assert framing.read_reply(head, False).verbatim, head


def test_ordinary_heads_take_the_short_way():
    assert framing.usual_reply(b"HTTP/1.1 200 OK\r\nDate: x\r\ncontent-length: 2\r\n\r\nab")
    assert framing._USUAL_FIELDS(b"\r\nHost: h\r\nUser-Agent: a b\r\nContent-Length: 2\r\n\r\n")


def test_a_length_inside_another_field_is_no_length():
    assert not framing.usual_reply(
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding:Content-Length: 0\r\n\r\n"
    )
