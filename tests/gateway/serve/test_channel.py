import asyncio
import socket

import uvloop

from sandbox_gateway.link import wire
from sandbox_gateway.link.channel import UnixChannel


def test_a_run_that_dies_with_unread_messages_is_seen_to_end():
    async def main():
        ours, theirs = socket.socketpair()
        ours.send(b"never read")
        theirs.send(wire.encode("flush"))
        theirs.close()
        channel = UnixChannel(ours)
        with channel:
            await asyncio.wait_for(channel.arrived.wait(), 30)
            return channel.inbox.next()["type"], channel.ended

    assert uvloop.run(main()) == ("flush", True)


def test_a_peer_that_sends_without_end_is_dropped(monkeypatch):
    async def main(count):
        ours, theirs = socket.socketpair()
        with theirs:
            theirs.send(wire.encode("flush") * count)
            channel = UnixChannel(ours)
            channel.inbox = wire.Inbox(100)
            with channel:
                await asyncio.wait_for(channel.arrived.wait(), 30)
                return channel.ended

    monkeypatch.setattr(wire, "_AHEAD", 1000)
    assert [uvloop.run(main(count)) for count in (10, 100)] == [False, True]
