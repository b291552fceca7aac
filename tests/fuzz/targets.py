"""One function for each parser of our own. It takes any bytes, and asserts what must still hold.

A parser may raise only the error that its callers handle.
"""

import asyncio
import json
import ssl
from contextlib import suppress
from types import SimpleNamespace
from urllib.parse import unquote

import h11
from h2.config import H2Configuration
from h2.connection import H2Connection
from httptools import HttpRequestParser

from fuzz.wired import Wired, read_with_h11
from sandbox_gateway.http import hello
from sandbox_gateway.http.framing import Heads, read_fields
from sandbox_gateway.http.messages import Refusal, Request
from sandbox_gateway.inspect import git, graphql, mcp
from sandbox_gateway.inspect.usage import Meter
from sandbox_gateway.link import wire
from sandbox_gateway.proxy import intake, parent
from sandbox_gateway.sandbox.stray import StrayWatcher
from sandbox_policy.canonical import join_authority, parse_url, split_authority
from sandbox_policy.errors import PolicyError, UrlError
from sandbox_policy.rules import parse_rule
from sandbox_policy.scan import Scan
from sandbox_policy.trie import Trie

TARGETS = {}
_USED = Heads(HttpRequestParser)
_FIELDS = "closes declared expects host length kept overrides websocket".split()
OK = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"


def target(*seeds):
    def register(function):
        TARGETS[function.__name__] = function, seeds
        return function

    return register


def pieces(data):
    """The first byte says how the rest is cut up."""
    size = (data[0] or 4096) if data else 1
    return [data[at : at + size] for at in range(1, len(data), size)]


def _only_allowed_requests_left(wired):
    for upstream in wired.upstreams:
        server = h11.Connection(h11.SERVER, max_incomplete_event_size=1 << 20)
        (request, *_), rest = read_with_h11(server, upstream.transport.data)
        segments = unquote(request.target.decode().partition("?")[0]).split("/")
        assert rest == b"" and segments[1] == "ok" and segments[2:3] != ["no"], request
        assert request.method not in (b"GET", b"HEAD") or server.their_state != h11.SEND_BODY


@target(
    b"\0GET /ok/a?b=c HTTP/1.1\r\nHost: h\r\nConnection: x\r\n\r\nGET /ok/no HTTP/1.0\r\n\r\n",
    b"\7POST https://h/ok/../ok HTTP/1.1\r\nHost: h:443\r\nContent-Length: 3\r\n\r\nabcGET /",
    b"\1PUT /ok HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: chunked\r\nExpect: 100-continue\r\n\r\n"
    b"2;a=b\r\nab\r\n0\r\nT: 1\r\n\r\nGET /ok HTTP/1.1\r\nHost: h\r\nUpgrade: websocket\r\n\r\n",
    b"\0POST /ok?_method=GET HTTP/1.1\r\nHost: h\r\nX-HTTP-Method: PUT\r\nTE: trailers\r\n\r\n",
)
def http1_requests(data):
    wired = Wired()
    for piece in pieces(data):
        wired.feed(piece)
        wired.settle(OK)
    wired.close()
    _only_allowed_requests_left(wired)


def read_both_ways(block):
    """A parser that has read other heads gives what a new one does."""
    found = []
    for heads in (_USED, Heads(HttpRequestParser)):
        try:
            fields = read_fields(heads, block)
            found.append([getattr(fields, name) for name in _FIELDS])
        except Refusal as refusal:
            found.append(refusal.reason)
    assert found[0] == found[1], block


@target(
    b"Host: h\r\nUser-Agent: a b\r\nConnection: keep-alive\r\nContent-Length: 12\r\nX-A: b",
    b"host: h:1\r\nX-Forwarded-Host: a\r\nTE: trailers\r\nTransfer-Encoding: chunked\r\nX_Host: a",
)
def header_fields(data):
    block = b"\r\n%b\r\n\r\n" % data
    read_both_ways(block[: block.index(b"\r\n\r\n") + 4])


@target(
    b"\0HTTP/1.1 200 OK\r\nContent-Length: 2\r\nConnection: keep-alive\r\n\r\nab",
    b"\3HTTP/1.1 103 Hint\r\nLink: a\r\n\r\nHTTP/1.0 404 No\r\nAlt-Svc: x\r\n\r\nbody",
    b"\0HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\nT: 1\r\n\r\nHTTP/1.1",
    b"\0HTTP/1.1 304 Same\r\nContent-Length: 9\r\nConnection: close, etag\r\nETag: a\r\n\r\n",
)
def http1_replies(data):
    wired = Wired()
    wired.feed(b"GET /ok HTTP/1.1\r\nHost: h\r\n\r\n")
    for piece in pieces(data):
        wired.upstreams[0].data_received(piece)
    wired.upstreams[0].connection_lost(None)
    wired.close()
    client = h11.Connection(h11.CLIENT, max_incomplete_event_size=1 << 20)
    client.send(h11.Request(method="GET", target="/ok", headers=[("Host", "h")]))
    _, rest = read_with_h11(client, wired.tape.data)
    whole = client.their_state in (h11.DONE, h11.MUST_CLOSE)
    assert rest == b"" and (whole or wired.tape.closed)


@target(
    b":method\1GET\0:scheme\1https\0:authority\1h\0:path\1/ok?a\0cookie\1a\0cookie\1b",
    b":method\1POST\0:scheme\1https\0:path\1/ok\0host\1h\0content-length\0012\2ab",
    b":method\1PUT\0:scheme\1https\0:authority\1h\0:path\1/ok\0te\1trailers\2abc\2sum\0011",
)
def http2_requests(data):
    """The bytes spell a head, a body and trailers; the framing around them is the library's."""

    def fields(text):
        return [
            (pair.partition(b"\1")[0] or b"x", pair.partition(b"\1")[2])
            for pair in text.split(b"\0")
        ]

    head, *rest = data.split(b"\2", 2)
    config = H2Configuration(validate_outbound_headers=False, normalize_outbound_headers=False)
    peer = H2Connection(config)
    peer.initiate_connection()
    with suppress(Exception):  # Even unchecked, the library will not send everything.
        peer.send_headers(1, fields(head), not rest)
        peer.send_data(1, rest[0], len(rest) == 1)
        peer.send_headers(1, fields(rest[1]), True)
    wired = Wired(h2=True)
    wired.feed(peer.data_to_send())
    wired.settle(OK)
    wired.close()
    _only_allowed_requests_left(wired)


def _client_hello(name):
    outgoing = ssl.MemoryBIO()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=name).do_handshake()
    return outgoing.read()


_SERVER = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)


@target(_client_hello("a.example.com"), _client_hello("127.0.0.1"))
def client_hello(data):
    """Whenever both find a name, it is the one that OpenSSL finds."""
    with suppress(ValueError, hello.Unfinished):
        ours, theirs = hello.server_name(data), []
        if ours is None or ours.isascii():
            _SERVER.sni_callback = lambda _, name, __: theirs.append(name and name.encode())
            incoming = ssl.MemoryBIO()
            incoming.write(data)
            with suppress(ssl.SSLError):
                _SERVER.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True).do_handshake()
            assert theirs in ([], [ours])


_RULES = ["GET h/a/b -> deny", "GET h/a?q=1 -> deny", "GET h/a -> allow", "GET *.h/*/c$ -> allow"]
_TRIE, _SCAN = (kind([parse_rule(text) for text in _RULES]) for kind in (Trie, Scan))


@target(
    b"https://H.:443/a/./%62/../%2e%2e%2fb;x//c?q=%31&r",
    b"http://[::ffff:1.2.3.4]:80/%252e\\..",
    "https://x.h/é/c#f".encode(),
)
def canonical_form(data):
    with suppress(UrlError):
        url = parse_url(data.decode(errors="replace"))
        try:
            assert parse_url(str(url)) == url
        except UrlError as error:
            raise AssertionError(url) from error
        assert not {".", ".."} & set(url.path.split("/"))
        assert _TRIE.decide("GET", *url).action == _SCAN.decide("GET", *url).action


@target(
    b"GET,HEAD http://*.example.com:8080/a/*/b$ -> allow",
    b"POST [::1]/mcp?a=b%20c&d tools=a,b* -> ask",
    "ANY,WS h/r.git refs=agent/* → deny".encode(),
    b"POST h/q graphql=query,add* -> drop",
)
def rules(data):
    try:
        rule = parse_rule(data.decode(errors="replace"))
    except PolicyError as error:
        assert error.fix
    else:
        assert parse_rule(str(rule)) == rule


class _Body:
    def __init__(self, data):
        self.data, self.pieces = data, [data[at : at + 7] for at in range(0, len(data), 7)]

    async def more(self):
        return self.pieces.pop(0) if self.pieces else b""

    async def whole(self):
        return self.data


_LOOP = asyncio.new_event_loop()


def _passes(module, option, path, data):
    headers = [(b"content-type", b"application/json")]
    request = Request("POST", "https", "h", 443, path, "", headers, len(data))
    rule = parse_rule(f"POST h {option} -> allow")
    try:
        _LOOP.run_until_complete(module.check(rule, request, _Body(data), 4096))
    except Refusal:
        return False
    return True


_PUSH = b"%b %b refs/heads/ok\0report-status side-band-64k\n" % (b"0" * 40, b"a" * 40)


@target(b"%04x%b0000PACK" % (len(_PUSH) + 4, _PUSH))
def git_pushes(data):
    if _passes(git, "refs=ok", "/r/git-receive-pack", data):
        while size := int(data[:4], 16):
            line, data = data[4:size].partition(b"\0")[0].rstrip(b"\n"), data[size:]
            assert line.startswith(b"shallow ") or line.endswith(b" refs/heads/ok")


@target(
    b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"ok","arguments":{}}}',
    b'[{"query":"mutation A{...F} fragment F on M{x:ok(a:1){id}}","operationName":"A"}]',
)
def json_calls(data):
    _passes(graphql, "graphql=ok", "/", data)
    if _passes(mcp, "tools=ok", "/", data) and data:
        message = json.loads(data)
        if isinstance(message, dict) and message.get("method") == "tools/call":
            assert message.get("params", {}).get("name", "ok") == "ok"  # Keys ignore case.


@target(
    b'\5data: {"type":"message_start","message":{"usage":{"input_tokens":3}}}\r\n\r\n',
    b'\0data: {"choices":[],"usage":{"total_tokens":5}}\n\ndata: [DONE]\n\n',
    b'\0[{"candidates":[{"finishReason":"STOP"}],"usageMetadata":{"totalTokenCount":2}}]',
)
def usage_streams(data):
    for api in ("anthropic", "openai", "gemini"):
        meter = Meter(api, 1024)
        for piece in pieces(data):
            meter.feed(piece)
        meter.end()


@target(bytes.fromhex("4500002800000000400600000a0000010a00000230390016") + bytes(16))
def stray_packets(data):
    session = SimpleNamespace(
        names=SimpleNamespace(host_at=str), refuse=lambda *_, **f: json.dumps(f)
    )
    watcher = SimpleNamespace(session=session, _ports={443}, refuse=session.refuse)
    StrayWatcher.received(watcher, data, None)


@target(b"\3" + wire.encode("attach", id="a", listeners=[["proxy", 1]]) + wire.encode("cut"))
def link_messages(data):
    inbox = wire.Inbox(4096)
    with suppress(wire.LinkError):
        for piece in pieces(data):
            inbox.feed(piece)
            while (message := inbox.next()) is not None:
                assert isinstance(message, dict)


@target(
    b"CONNECT a.example.com:443 HTTP/1.1\r\nHost: a\r\n\r\nx", b"CONNECT [::1]:1 HTTP/1.0\r\n\r\n"
)
def connect_lines(data):
    """Only the head is consumed, and its target has one spelling."""
    if found := intake._CONNECT(data):
        assert found.end() == data.index(b"\r\n\r\n") + 4
        with suppress(UrlError):
            place = split_authority(found[1].decode("latin-1"), 0)
            assert split_authority(join_authority(*place), 0) == place


@target(b"a.test,.b.test:443 *.c.test", b"10.0.0.0/8,[fd00::1]:443,fd00::/8,*")
def no_proxy_lists(data):
    """No entry, however odd, hides a later one."""
    text = data.decode(errors="surrogateescape")
    for host in ("x.b.test", "10.1.2.3", "fd00::1"):
        assert parent._bypassed(f"{text},{host}", host, 443)
