"""One framing serves the link and init."""

import os
import socket

import pytest

from sandbox_gateway.link import wire


def test_receive_leaves_the_next_message_and_its_descriptors_unread():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        wire.send(theirs, {"n": 1})
        wire.send(theirs, {"n": 2}, [0] * 260)
        assert wire.receive(ours) == ({"n": 1}, [])
        message, fds = wire.receive(ours)
    for fd in fds:
        os.close(fd)
    assert (message, len(fds)) == ({"n": 2}, 260)


@pytest.mark.parametrize("data", [b"\xff" * 4, b"\0\0\0\2[]", b"\0\0\0\1{", bytes(4)])
def test_nonsense_ends_the_conversation_at_once(data):
    ours, theirs = socket.socketpair()
    with ours, theirs, pytest.raises(EOFError):
        ours.settimeout(10)
        theirs.send(data)
        wire.receive(ours)
