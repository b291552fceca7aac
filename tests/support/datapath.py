"""A session on a loop of its own, with raw clients and scripted servers to put on either side."""

import asyncio
import http.client
import io
import socket
import ssl
import threading
from contextlib import suppress

import uvloop

from sandbox_certs.authority import Authority
from sandbox_gateway.proxy.dialer import Dialer
from sandbox_gateway.proxy.session import Session
from sandbox_policy.ceiling import Bounded
from sandbox_policy.decider import Decider
from sandbox_policy.load.loader import parse_policy
from support.gateway import PATIENCE, policy, request_through, until

HOST = "api.example.com"


class Rig:
    """`faults` collects what the loop would have printed; there must be none."""

    def __init__(self, upstreams, rules, *, env=None, ceiling=None, session=None, **fields):
        self.policy = parse_policy(policy(rules, **fields))
        self.events, self.faults = [], []
        self.authority = Authority.ephemeral()
        self.ca_file = upstreams.folder / f"gateway-{id(self)}.pem"
        self.ca_file.write_bytes(self.authority.ca_pem)
        self.dialer = Dialer(upstreams.env | (env or {}))
        self.loop = uvloop.new_event_loop()
        self.loop.set_exception_handler(lambda _, context: self.faults.append(context))
        self._thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self._thread.start()
        self.session = self.call(
            Session,
            Bounded(
                Decider(self.policy),
                None if ceiling is None else Decider(parse_policy(policy(ceiling))),
            ),
            authority=self.authority,
            dialer=self.dialer,
            record=self.events.append,
            **(session or {}),
        )
        self.port = self.listen("proxy")
        self.proxy = f"http://127.0.0.1:{self.port}"

    def call(self, function, *args, **keywords):
        async def inside():
            return function(*args, **keywords)

        return self.start(inside()).result(PATIENCE)

    def start(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def listen(self, kind, address=("127.0.0.1", 0)):
        listener = socket.create_server(address, backlog=4096)
        port = listener.getsockname()[1]
        self.call(self.session.listeners.add, listener, kind)
        return port

    def request(self, method, url, body=None, headers=None):
        return request_through(self.port, self.ca_file, method, url, body, headers)

    def plain(self):
        return Wire(socket.create_connection(("127.0.0.1", self.port), PATIENCE))

    def connect(self, port, host=HOST):
        """A connection on which a CONNECT has succeeded."""
        wire = self.plain()
        wire.send(f"CONNECT {host}:{port} HTTP/1.1\r\nHost: {host}:{port}\r\n\r\n")
        assert wire.head().startswith(b"HTTP/1.1 200")
        return wire

    def tls(self, port, host=HOST, *, sni=None, alpn="http/1.1"):
        return self.secure(self.connect(port, host), sni or host, alpn)

    def secure(self, wire, sni=HOST, alpn="http/1.1"):
        context = ssl.create_default_context(cafile=self.ca_file)
        context.set_alpn_protocols([alpn])
        return Wire(context.wrap_socket(wire.sock, server_hostname=sni))

    def event(self, **wanted):
        """The first event with these fields, once there is one."""
        return until(lambda: next((e for e in self.events if wanted.items() <= e.items()), None))

    def close(self):
        self.call(self.session.close)
        self.start(asyncio.sleep(0.01)).result(PATIENCE)
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()
        assert not self.faults, self.faults
        memory = self.session.pipeline.memory
        assert (memory.inspected, memory.lent) == (0, 0)
        assert not self.session.table.exchanges


class Wire:
    """A blocking socket that reads no further than it is asked to."""

    def __init__(self, sock):
        self.sock = sock
        sock.settimeout(PATIENCE)

    def send(self, data):
        self.sock.sendall(data.encode("latin-1") if isinstance(data, str) else data)

    def until(self, mark):
        data = b""
        while not data.endswith(mark) and (byte := self.sock.recv(1)):
            data += byte
        return data

    def head(self):
        return self.until(b"\r\n\r\n")

    def read(self, size):
        data = bytearray()
        while len(data) < size and (piece := self.sock.recv(min(size - len(data), 1 << 20))):
            data += piece
        return bytes(data)

    def rest(self):
        """All that comes before the connection ends, in whichever way."""
        data = bytearray()
        with suppress(ConnectionError, ssl.SSLError):
            while piece := self.sock.recv(1 << 16):
                data += piece
        return bytes(data)

    def reply(self, method="GET"):
        reply = http.client.HTTPResponse(self, method=method)
        reply.begin()
        reply.body = reply.read()
        return reply

    def get(self, path, authority, fields="", method="GET"):
        self.send(f"{method} {path} HTTP/1.1\r\nHost: {authority}\r\n{fields}\r\n")
        return self.reply(method)

    def makefile(self, _):
        return _Unbuffered(self)

    def close(self):
        self.sock.close()


class _Unbuffered(io.RawIOBase):
    def __init__(self, wire):
        self.wire = wire

    def readline(self, _=-1):
        return self.wire.until(b"\n")

    def read(self, size=-1):
        return self.wire.rest() if size < 0 else self.wire.read(size)


class Scripted:
    """A server that runs `script(wire)` for each connection, and then closes it."""

    def __init__(self, script, context=None, address="127.0.0.1"):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._listener = socket.create_server((address, 0), family=family, backlog=1024)
        self.port = self._listener.getsockname()[1]
        self.authority = f"{HOST}:{self.port}"
        self.url = f"{'https' if context else 'http'}://{self.authority}"
        self.connections = 0
        self._script, self._context = script, context
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                sock, _ = self._listener.accept()
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self.connections += 1
                threading.Thread(target=self._serve, args=(sock,), daemon=True).start()

    def _serve(self, sock):
        with suppress(OSError), sock:
            with (
                self._context.wrap_socket(sock, server_side=True) if self._context else sock as own
            ):
                self._script(Wire(own))

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


def ok(body=b"ok", fields=b""):
    return b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n%b\r\n%b" % (len(body), fields, body)
