"""A message that waits for the end of the loop's turn is neither lost nor overtaken."""

import pytest

from fuzz.wired import Wired
from support.datapath import ok

GET = b"GET /ok HTTP/1.1\r\nHost: h\r\n\r\n"


@pytest.fixture
def wired():
    """A connection whose reply waits, since another's request is under way."""
    other = Wired()
    other.feed(GET)
    wired = Wired()
    wired.feed(GET)
    wired.upstreams[0].data_received(ok(b"first"))
    assert wired.tape.data == b""
    yield wired
    other.client.connection_lost(None)
    wired.close()


def test_a_reply_leaves_in_the_next_turn(wired):
    wired.settle()
    assert wired.tape.data == ok(b"first")


@pytest.mark.parametrize("end", ["drop", "drain", "eof_received", "busy"])
def test_a_reply_leaves_before_its_connection_ends(wired, end):
    getattr(wired.client, end)()
    assert wired.tape.data == ok(b"first")


@pytest.mark.parametrize("second", [b"small", bytes(100_000)], ids=len)
def test_a_later_reply_stays_behind(wired, second):
    wired.feed(GET)
    wired.upstreams[1].data_received(ok(second))
    wired.settle()
    assert wired.tape.data == ok(b"first") + ok(second)


def test_a_request_that_is_alone_does_not_wait():
    wired = Wired()
    wired.feed(GET)
    wired.upstreams[0].data_received(ok())
    assert wired.tape.data == ok()
    wired.close()


def test_the_same_fields_again_are_decided_again():
    wired = Wired()
    for path in (b"/ok", b"/ok/no", b"/ok"):
        wired.feed(GET.replace(b"/ok", path))
        wired.settle(ok())
    assert len(wired.upstreams) == 2 and wired.tape.data.count(b"HTTP/1.1 403") == 1
    wired.close()
