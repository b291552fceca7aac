"""The real data path between two transports that only record, so that bytes can be fed to it."""

import asyncio
import socket
from types import SimpleNamespace

import h11

from sandbox_gateway.http.messages import Target
from sandbox_gateway.proxy.client_h2 import ClientH2
from sandbox_gateway.proxy.dialer import Dialer
from sandbox_gateway.proxy.intake import http1
from sandbox_gateway.proxy.outbox import Outbox
from sandbox_gateway.proxy.session import Session
from sandbox_gateway.proxy.upstream_h1 import UpstreamH1
from sandbox_policy.ceiling import Bounded
from sandbox_policy.decider import Decider
from sandbox_policy.load.loader import parse_policy
from support.gateway import policy

_LIMITS = {"limits": {"header-size": "2KiB", "url-length": "1KiB"}}
_POLICY = parse_policy(policy(["ANY h/ok/no -> deny", "ANY,WS h/ok -> allow"], network=_LIMITS))
_KEY = ("https", "h", 443)
_SILENT = socket.socketpair()


class Tape:
    def __init__(self):
        self.data, self.closed = b"", False

    def write(self, data):
        self.data += data

    def close(self):
        self.closed = True

    abort = close

    def is_closing(self):
        return self.closed

    def get_extra_info(self, name):
        return _SILENT[0]

    def can_write_eof(self):
        return False

    def pause_reading(self):
        pass

    resume_reading = pause_reading

    def get_write_buffer_size(self):
        return 0


async def _session():
    return Session(
        Bounded(Decider(_POLICY)), authority=None, dialer=Dialer({}), record=lambda event: None
    )


_PIPELINE = asyncio.run(_session()).pipeline


class Wired:
    """Each request gets an upstream connection of its own, in `upstreams`."""

    def __init__(self, h2=False):
        self.upstreams, self._soon = [], []
        loop = SimpleNamespace(call_soon=self._soon.append, call_later=lambda *_: None)
        _PIPELINE.loop = _PIPELINE.table._loop = _PIPELINE.pool._idle.loop = loop
        _PIPELINE.outbox = Outbox(loop)
        _PIPELINE.pool._without_h2.add(_KEY)
        target = Target("h", 443)
        target.scheme = "https"
        self.client = ClientH2(_PIPELINE, target) if h2 else http1(_PIPELINE, None, target)
        self.tape = Tape()
        self.client.connection_made(self.tape)

    def feed(self, data):
        self._step(lambda: self.client.data_received(data))

    def _step(self, action):
        """A step starts one request at most, which finds only a new connection in the pool."""
        pool = _PIPELINE.pool._idle
        pool._by_key, pool.count = {}, 0
        pool.keep(upstream := UpstreamH1(pool, _KEY, Tape(), None))
        action()
        _PIPELINE.outbox.send(upstream.transport)
        if upstream.transport.data:
            self.upstreams.append(upstream)

    def settle(self, reply=None):
        """Run what is scheduled, and give `reply` to each request that has been sent whole."""
        while True:
            waiting = [u for u in self.upstreams if reply and u.exchange and u.exchange.ended]
            if not (waiting or self._soon):
                return
            for upstream in waiting:
                upstream.data_received(reply)
            while self._soon:
                self._step(self._soon.pop(0))

    def close(self):
        self.client.connection_lost(None)
        assert not _PIPELINE.table.exchanges and not _PIPELINE.table.connections


def read_with_h11(connection, data):
    """A second opinion on what the gateway wrote: h11 shares no code with llhttp."""
    found = []
    if data:
        connection.receive_data(data)
    while (event := connection.next_event()) not in (h11.NEED_DATA, h11.PAUSED):
        found.append(event)
    return found, connection.trailing_data[0]
