"""`tools=` and `graphql=`."""

import gzip
import json
from urllib.parse import urlencode

import pytest

from support.gateway import policy
from support.origin import Origin


@pytest.fixture
def origin(tmp_path):
    with Origin(tmp_path) as server:
        yield server


@pytest.fixture
def start(origin, keyed):
    """The rule with the option is followed by one that would allow anything."""

    def start(option, **options):
        rules = [f"ANY {origin.url('/rpc')} {option} -> allow", f"ANY {origin.url('/')} -> allow"]
        return keyed(policy(rules), origin.env, **options)

    return start


def holds(origin, guarded, unguarded, passing, refused):
    url = origin.url("/rpc")
    assert [document for document in passing if guarded.post(url, document).status != 200] == []
    origin.seen.clear()
    assert [document for document in refused if guarded.post(url, document).status != 403] == []
    assert not origin.seen
    assert {unguarded.post(url, document).status for document in refused} == {200}


def rpc(method, **params):
    return {"jsonrpc": "2.0", "id": 7, "method": method, "params": params}


def call(name):
    return rpc("tools/call", name=name, arguments={"name": "delete", "Name": 1})


def test_only_the_named_tools_can_be_called(origin, start):
    passing = [call("search"), call("read_file"), [call("search"), rpc("ping")]]
    passing += [rpc("initialize"), rpc("tools/list"), rpc("notifications/initialized")]
    passing += [rpc("tasks/update", taskId="t", inputResponses={})]
    passing += [{"jsonrpc": "2.0", "id": 1, "result": {}}]
    refused = [call("delete"), call("Search"), call("search2"), call("read_/../delete"), call(None)]
    refused += [[call("search"), call("delete")], [[call("delete")]], {}, b""]
    refused += [rpc("resources/read", uri="file:///"), rpc("Tools/Call", name="delete")]
    refused += [rpc("tools/call", name="search", Name="delete"), {**call("x"), "Method": "ping"}]
    refused += [{"method": "tools/call", "params": ["delete"]}]
    refused += [b'{"method": "tools/call", "params": {"name": "delete", "name": "search"}}']
    holds(origin, start("tools=search,read_*"), start(""), passing, refused)


def test_a_refused_tool_gets_a_json_rpc_error(origin, start):
    body = json.loads(start("tools=search").post(origin.url("/rpc"), call("delete")).body)
    assert body["id"] == 7 and "'delete' is not in tools=search" in body["error"]["message"]
    assert not -32768 <= body["error"]["code"] <= -32000  # Reserved, and -32001 is a timeout.


def test_headers_cannot_hide_a_tool(origin, start):
    gateway, url = start("tools=search"), origin.url("/rpc")
    packed = gzip.compress(json.dumps(call("delete")).encode())
    assert gateway.post(url, packed, {"content-encoding": "gzip"}).status == 403
    for header in ({"mcp-name": "delete"}, {"content-type": "application/json; charset=utf-7"}):
        assert gateway.post(url, call("search"), header).status == 403
    assert gateway.post(url, call("search"), {"mcp-name": "search"}).status == 200
    assert [gateway.request(method, url).status for method in ("GET", "DELETE")] == [200, 200]


def test_a_tool_must_pass_the_ceiling_too(origin, start):
    ceiling = policy([f"POST {origin.url('/rpc')} tools=a,b -> allow"])
    gateway = start("tools=b,c", ceiling=ceiling)
    assert [gateway.post(origin.url("/rpc"), call(name)).status for name in "abc"] == [
        403,
        200,
        403,
    ]


def test_only_queries_and_the_named_mutations_pass(origin, start):
    passing = [
        "{ viewer { deleteRepository } }",
        'query Q { a(text: "mutation { deleteRepository }") } # mutation',
        "mutation { deleteRepository: createIssue { id } __typename }",
        "mutation { ...F } fragment F on Mutation { addComment { id } ...F }",
    ]
    refused = [
        "mutation { deleteRepository }",
        "mutation { createIssue: deleteRepository }",
        "mutation { createIssue deleteRepository }",
        "mutation { ... on Mutation { deleteRepository } }",
        "mutation { ...F } fragment F on M { deleteRepository } fragment F on M { createIssue }",
        "mutation { query }",
        "query A { a } mutation B { deleteRepository }",
        "subscription { events }",
        "{ a } # \u2028 mutation { deleteRepository }",
        "type T { a: Int }",
        "{ a",
        "{ a " * 3000,
    ]
    passing, refused = ([{"query": text} for text in texts] for texts in (passing, refused))
    passing += [{"query": "{ a }", "variables": {"id": 1}, "operationName": None}]
    refused += [[passing[0], refused[0]], {"query": "{ a }", "documentId": "1"}, {}]
    refused += [{"query": "{ a }", "extensions": {"persistedQuery": {"sha256Hash": "1"}}}]
    holds(origin, start("graphql=query,createIssue,add*"), start(""), passing, refused)


def test_queries_are_closed_unless_named(origin, start):
    reply = start("graphql=createIssue").post(origin.url("/rpc"), {"query": "{ a }"})
    assert "a query is not in graphql=" in json.loads(reply.body)["errors"][0]["message"]


def test_an_operation_in_the_url_is_checked(origin, start):
    gateway = start("graphql=query")
    query, mutation = (urlencode({"query": text}) for text in ("{ a }", "mutation { a }"))
    assert gateway.request("GET", origin.url(f"/rpc?{query}")).status == 200
    for text in (mutation, f"{mutation}&{query}", f"{query};{mutation}"):
        assert gateway.request("GET", origin.url(f"/rpc?{text}")).status == 403
    assert gateway.post(origin.url(f"/rpc?{mutation}"), {"query": "{ a }"}).status == 403
