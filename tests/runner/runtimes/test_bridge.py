import json
import os
import random
import select
import socket
import struct
import threading
from contextlib import ExitStack

import pytest

from sandbox_gateway.link import wire
from sandbox_runner.runtimes.guest.bridge import Bridge

MESSAGE, DATA, CREDIT, END, REFUSE, DIAL = range(6)


@pytest.fixture
def lanes():
    """The two ends of one lane, with a host's and a guest's bridge between them."""
    with ExitStack() as held:
        streams, host, guest = ([held.enter_context(s) for s in socket.socketpair()] for _ in "123")
        bridges = Bridge(streams[0].fileno(), host[1:], ()), Bridge(streams[1].fileno(), guest[1:])
        threads = [threading.Thread(target=each.run, daemon=True) for each in bridges]
        for thread in threads:
            thread.start()
        yield host[0], guest[0]
        streams[0].shutdown(socket.SHUT_RDWR)
        for thread in threads:
            thread.join()


def output(lanes, number):
    """As for a command's stdout: the host's reader, and the guest's writer."""
    reader, writer = os.pipe()
    wire.send(lanes[0], {"id": number, "fds": ["w"]}, [writer])
    os.close(writer)
    return open(reader, "rb", 0), open(wire.receive(lanes[1])[1][0], "wb", 0)


def fill(writer, size):
    os.set_blocking(writer.fileno(), False)
    sent = 0
    while sent < size and select.select([], [writer], [], 2)[1]:
        sent += writer.write(bytes(4096)) or 0
    return sent


def test_a_socket_carries_both_ways_and_half_closes(lanes):
    near, given = socket.socketpair()
    wire.send(lanes[1], {"fds": ["rw"]}, [given.fileno()])
    data = random.Random(2).randbytes(2 << 20)
    with near, given, socket.socket(fileno=wire.receive(lanes[0])[1][0]) as far:
        given.close()
        sender = threading.Thread(target=lambda: (far.sendall(data), far.shutdown(socket.SHUT_WR)))
        sender.start()
        assert near.recv(len(data) + 1, socket.MSG_WAITALL) == data
        near.sendall(b"reply")
        assert far.recv(5) == b"reply"


def test_a_stalled_reader_holds_up_its_own_writer_and_exit_only(lanes):
    reader, writer = output(lanes, 1)
    with reader, writer:
        sent = fill(writer, 64 << 20)
        assert 1 << 17 < sent < 2 << 20
        wire.send(lanes[1], {"op": "exit", "id": 1})
        wire.send(lanes[1], {"op": "exit", "id": 2})
        assert wire.receive(lanes[0])[0]["id"] == 2
        received = 0
        while not select.select([lanes[0]], [], [], 0)[0]:
            if reader in select.select([reader, lanes[0]], [], [])[0]:
                received += len(reader.read(4096))
        # By the time of the exit, all the rest is in our own pipe.
        os.set_blocking(reader.fileno(), False)
        assert received + len(reader.read() or b"") == sent


def test_a_reader_that_leaves_breaks_the_writers_pipe(lanes):
    reader, writer = output(lanes, 1)
    reader.close()
    with writer, pytest.raises(BrokenPipeError):
        for _ in range(1000):
            writer.write(bytes(1 << 16))


def frame(kind, number, payload=b""):
    return struct.pack("!BII", kind, number, len(payload)) + payload


def message(body, *channels):
    return frame(MESSAGE, 0, json.dumps([body, channels]).encode())


def feed(data):
    """Give the host's bridge `data` from its guest, then hang up."""
    with ExitStack() as held:
        ours, stream, lane, _ = (held.enter_context(s) for _ in "12" for s in socket.socketpair())

        def send():
            try:
                ours.sendall(data)
                ours.shutdown(socket.SHUT_WR)
            except OSError:
                pass

        sender = threading.Thread(target=send)
        sender.start()
        try:
            Bridge(stream.fileno(), [lane], ()).run()
        finally:
            stream.shutdown(socket.SHUT_RDWR)
            sender.join()


def test_a_guest_that_keeps_the_rules_is_not_refused():
    feed(message({"fds": ["r"]}, 1) + frame(DATA, 1, b"x") + frame(END, 1))


CHEATS = {
    "a huge frame": struct.pack("!BII", DATA, 1, 1 << 30),
    "no JSON": frame(MESSAGE, 0, b"{"),
    "no object": message([]),
    "no such lane": frame(MESSAGE, 9, b"[{}, []]"),
    "no such mode": message({"fds": ["x"]}, 1),
    "the host's own channel": message({"fds": ["r"]}, 0),
    "a channel twice": message({"fds": ["r", "r"]}, 1, 1),
    "a port without a rule": frame(DIAL, 1, b"\0\1"),
    "data without credit": message({"fds": ["r"]}, 1) + frame(DATA, 1, bytes(1 << 20)) * 3,
    "a short credit": message({"fds": ["w"]}, 1) + frame(CREDIT, 1, b"x"),
}


@pytest.mark.parametrize("name", CHEATS)
def test_a_guest_that_cheats_ends_the_link(name):
    with pytest.raises(ValueError):
        feed(CHEATS[name])
