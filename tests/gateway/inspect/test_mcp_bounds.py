"""`args=` and `list=`."""

import gzip
import json

import pytest

from sandbox_gateway.http.messages import Refusal
from sandbox_gateway.inspect.mcp_list import ToolList
from sandbox_policy.errors import PolicyError
from sandbox_policy.rules import parse_rule
from support.gateway import policy, until
from support.origin import Origin

LIST = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
STREAM = "text/event-stream"


@pytest.fixture
def origin(tmp_path):
    with Origin(tmp_path) as server:
        yield server


@pytest.fixture
def start(origin, keyed):
    def rules(options):
        return policy([f"ANY {origin.url('/rpc')} {options} -> allow"])

    def start(options, ceiling=None):
        return keyed(rules(options), origin.env, **({"ceiling": rules(ceiling)} if ceiling else {}))

    return start


def call(tool, **arguments):
    return {"id": 7, "method": "tools/call", "params": {"name": tool, "arguments": arguments}}


def listing(*names):
    result = {"tools": [{"name": name, "title": "é"} for name in names], "nextCursor": "n"}
    return {"jsonrpc": "2.0", "id": 1, "result": result}


def test_a_bounded_argument_has_only_its_values(origin, start):
    bounds = "read*(path=/docs/*),read*(path=a%20b),open(to.n=1),open(draft=true)"
    passing = [call("read", path=path) for path in ("/docs/a..b", "a b", ["/docs/a", "/docs/b"])]
    passing += [call("open", to={"n": 1}, draft=True), call("other", path="/etc")]
    outside = ["/etc", "/docs/../etc", "/docs/%2e%2e/etc", "/docs/..\\x", "/docs/a\n/etc", None]
    outside += [[], ["/docs/a", "/etc"], [["/docs/a"]], {"a": "/docs/a"}, "/docs/" + "a" * 9000]
    refused = [call("read_all", path=path) for path in outside]
    refused += [call("read"), call("read", Path="/docs/a"), call("read", path="/docs/a", PATH="/")]
    refused += [call("open", to={"n": 2}, draft=True), call("open", to={"n": 1}, draft=False)]
    refused += [[passing[0], refused[0]]]
    guarded, free, url = start(f"tools=* args={bounds}"), start("tools=*"), origin.url("/rpc")
    assert [document for document in refused if guarded.post(url, document).status != 403] == []
    assert not origin.seen
    assert [document for document in passing if guarded.post(url, document).status != 200] == []
    assert {free.post(url, document).status for document in refused} == {200}
    error = json.loads(guarded.post(url, refused[0]).body)["error"]
    assert "path of 'read_all' is not '/docs/*' or 'a b'" in error["message"]


def test_a_ceilings_bound_holds_too(origin, start):
    gateway = start("tools=a args=a(n=1*)", ceiling="tools=a args=a(n=*2)")
    found = [gateway.post(origin.url("/rpc"), call("a", n=n)).status for n in (12, 11, 22)]
    assert found == [200, 403, 403]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("args=a(b=c)", "go with `tools=`"),
        ("list=allowed", "go with `tools=`"),
        ("tools=a list=some", "list=allowed"),
        ("tools=a args=a(b=c,d=e)", "once for each argument"),
        ("tools=read args=raed(b=c)", "does not name"),
    ],
)
def test_a_bound_that_would_bind_nothing_is_an_error(options, words):
    with pytest.raises(PolicyError, match=words):
        parse_rule(f"POST a.test/ {options} -> allow")


@pytest.mark.parametrize("form", ["json", "gzip", "stream"])
def test_refused_tools_leave_the_list_and_the_event_names_them(origin, start, form):
    body, headers = (
        json.dumps(listing("a", "b", "c")).encode(),
        {"content-type": "application/json"},
    )
    if form == "gzip":
        body, headers["content-encoding"] = gzip.compress(body), "gzip"
    elif form == "stream":
        body, headers["content-type"] = b"data: " + body + b"\n\n", STREAM
    origin.handler = lambda seen: (200, headers, body)
    gateway = start("tools=a,b list=allowed", ceiling="tools=a,c")
    reply = gateway.post(origin.url("/rpc"), LIST)
    assert json.loads(reply.body.removeprefix(b"data: ")) == listing("a")
    (event,) = until(lambda: gateway.events)
    assert event["altered"] == ["hid the MCP tool 'b'", "hid the MCP tool 'c'"]
    assert start("tools=a").post(origin.url("/rpc"), LIST).body == body


def stream():
    tools = ToolList([parse_rule("ANY a.test/ tools=a list=allowed -> allow")])
    assert tools.reads(200, [(b"content-type", STREAM.encode())])
    return tools


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("size", [1, 2, 7, 9999])
def test_a_stream_keeps_all_else_however_it_is_cut(newline, size):
    def text(*data):
        other = ": hello", "", 'data: {"method": "x", "tools": 1}', ""
        lines = *other, "id: 4", *(f"data: {line}" for line in data), "", *other, ""
        return newline.join(lines).encode()

    sent, tools = text(*json.dumps(listing("a", "b"), indent=1).split("\n")), stream()
    got = b"".join(tools.feed(sent[n : n + size]) for n in range(0, len(sent), size))
    wanted = text(json.dumps(listing("a"), ensure_ascii=False, separators=(",", ":")))
    assert wanted in (got, got + b"\n") and got + tools.end() == wanted


def test_an_endless_event_is_refused():
    with pytest.raises(Refusal, match="too long"):
        stream().feed(b"data: " + b"x" * (5 << 20))
