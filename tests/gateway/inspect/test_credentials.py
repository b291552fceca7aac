import asyncio
import base64
import gzip
import json
import os
import ssl

import aiohttp
import pytest
from aiohttp import web

from sandbox_gateway.http.messages import Refusal
from sandbox_gateway.inspect.environment import placeholder, sandbox_env
from sandbox_gateway.inspect.keys import Key
from sandbox_policy.errors import PolicyError
from sandbox_policy.load.loader import parse_policy
from sandbox_policy.sealed import KeySource
from support.gateway import policy, until
from support.origin import Origin

SECRET = "made-up-token-3Fg8Jk2Mn5Pq"
MASK = "*" * len(SECRET)
STAND_IN = placeholder("TOKEN")


def basic(pair):
    return "Basic " + base64.b64encode(pair.encode()).decode()


@pytest.fixture
def origin(tmp_path):
    with Origin(tmp_path) as server:
        yield server


@pytest.fixture
def text(origin):
    def text(*credentials, action="allow"):
        rules = [f"ANY {origin.url('/', host)} -> {action}" for host in origin.hosts]
        listed = [{"env": "TOKEN", "for": origin.url("/repos"), **each} for each in credentials]
        return policy(rules, network={"credentials": listed})

    return text


@pytest.fixture
def start(origin, keyed, text):
    return lambda **changes: keyed(text(changes), {**origin.env, "TOKEN": SECRET})


@pytest.mark.parametrize(
    "changes, sent, received",
    [
        ({}, None, f"Bearer {SECRET}"),
        ({}, f"Bearer {STAND_IN}", f"Bearer {SECRET}"),
        ({}, f"token {STAND_IN}", f"token {SECRET}"),
        ({}, "Bearer agents-own", f"Bearer {SECRET}"),
        ({}, basic(f"me:{STAND_IN}"), basic(f"me:{SECRET}")),
        ({}, basic(f"{STAND_IN}:"), basic(f"{SECRET}:")),
        ({}, basic(f"{STAND_IN}:agents-own"), f"Bearer {SECRET}"),
        ({"user": "bot"}, None, basic(f"bot:{SECRET}")),
        ({"header": "X-Service-Key"}, "agents-own", SECRET),
    ],
    ids=range(9),
)
def test_the_real_credential_replaces_what_was_sent(changes, sent, received, origin, start):
    name = changes.get("header", "authorization")
    start(**changes).request("GET", origin.url("/repos/x"), None, {name: sent} if sent else {})
    assert origin.seen[0].headers.get_all(name) == [received]


def test_the_agents_other_credentials_are_dropped_in_scope_only(origin, start):
    gateway, own = start(), {"cookie": "own", "private_token": "own", "x-api-key": "own"}
    own["x.auth.token"] = "own"
    for path in ("/repos", "/else"):
        gateway.request("GET", origin.url(path + "?a=%2f&access%5Ftoken=own&b"), None, own)
    inside, outside = origin.seen
    assert inside.path == "/repos?a=%2f&b" and "own" not in inside.headers.values()
    assert "own" in outside.path and outside.headers["cookie"] == "own"


@pytest.mark.parametrize("passes", [False, True])
def test_a_short_lived_token_is_swapped_and_reported_unless_it_may_pass(passes, origin, start):
    gateway, url = start(**{"pass-own": passes}), origin.url("/repos?access_token=issued")
    gateway.request("GET", url, None, {"authorization": "Bearer issued"})
    assert origin.seen[0].headers.get_all("authorization") == [
        "Bearer issued" if passes else f"Bearer {SECRET}"
    ]
    assert ("issued" in origin.seen[0].path) == passes
    (event,) = until(lambda: gateway.events)
    removed = ["removed the header authorization", "removed the parameter access_token"]
    reported = (None, None) if passes else (removed, "pass-own: true")
    assert (event.get("altered"), event.get("hint")) == reported
    assert "issued" not in str(event)


@pytest.mark.parametrize("sent", [{}, {"authorization": basic(f"me:{STAND_IN}")}])
@pytest.mark.parametrize("passes", [False, True])
def test_a_placeholder_gets_the_key_and_no_report(sent, passes, origin, start):
    gateway = start(**{"pass-own": passes})
    gateway.request("GET", origin.url("/repos"), None, sent)
    expected = basic(f"me:{SECRET}") if sent else f"Bearer {SECRET}"
    assert origin.seen[0].headers.get_all("authorization") == [expected]
    assert "altered" not in until(lambda: gateway.events)[0]


@pytest.mark.parametrize("own, above", [(True, False), (False, True), (None, False), (True, True)])
def test_a_token_of_its_own_must_pass_the_ceiling_too(own, above, origin, keyed, text):
    inner = text() if own is None else text({"pass-own": own})
    gateway = keyed(inner, {**origin.env, "TOKEN": SECRET}, ceiling=text({"pass-own": above}))
    gateway.request("GET", origin.url("/repos"), None, {"authorization": "Bearer issued"})
    assert (origin.seen[0].headers["authorization"] == "Bearer issued") == bool(own and above)


def test_nothing_is_added_outside_the_scope(origin, start):
    gateway = start()
    paths = ("/", "/reposx", "/repos/../admin", "/repos/..%2fadmin", "/repos/..;/admin")
    for url in (*map(origin.url, paths), origin.url("/repos", "other.example.com")):
        gateway.request("GET", url, None, {"authorization": f"Bearer {STAND_IN}"})
    assert len(origin.seen) >= 4
    assert {seen.headers["authorization"] for seen in origin.seen} == {f"Bearer {STAND_IN}"}


def test_a_key_goes_in_the_clear_to_loopback_only(tmp_path, keyed):
    with Origin(tmp_path, ["localhost"], tls=False) as local:
        credentials = [{"env": "TOKEN", "for": local.url("/")}]
        text = policy([f"GET {local.url('/')} -> allow"], network={"credentials": credentials})
        keyed(text, {"TOKEN": SECRET}).request("GET", local.url("/"))
        assert local.seen[0].headers["authorization"] == f"Bearer {SECRET}"
    with pytest.raises(PolicyError, match="unencrypted"):
        parse_policy(text.replace("localhost", "api.example.com"))


@pytest.mark.parametrize("path", ["/repos/echo", "/outside-the-scope"])
@pytest.mark.parametrize("coding", ["identity", "gzip"])
@pytest.mark.parametrize("chunked", [False, True])
def test_an_echo_is_scrubbed(path, coding, chunked, origin, start):
    body = f"a {SECRET} b {SECRET}".encode()
    body = gzip.compress(body) if coding == "gzip" else body
    pieces = [body[at : at + 3] for at in range(0, len(body), 3)] if chunked else body
    origin.handler = lambda seen: (200, {"content-encoding": coding, "x-echo": SECRET}, pieces)
    gateway = start()
    reply = gateway.request("GET", origin.url(path), None, {"accept-encoding": "br"})
    assert (reply.body.decode(), reply.headers["x-echo"]) == (f"a {MASK} b {MASK}", MASK)
    assert origin.seen[0].headers["accept-encoding"] == "identity"
    assert SECRET not in json.dumps(until(lambda: gateway.events))
    unguarded = gateway.request("GET", origin.url(path, "other.example.com"))
    assert (unguarded.body, unguarded.headers["x-echo"]) == (body, SECRET)


def test_a_reply_that_cannot_be_scrubbed_is_not_passed_on(origin, start):
    origin.handler = lambda seen: (200, {"content-encoding": "br"}, SECRET.encode())
    reply = start().request("GET", origin.url("/repos"))
    assert reply.status == 502 and SECRET.encode() not in reply.body


async def test_an_echo_over_a_websocket_is_scrubbed(origin, keyed, aiohttp_server):
    async def echo(request):
        socket = web.WebSocketResponse(compress=True)
        await socket.prepare(request)
        await socket.send_str(f"{await socket.receive_str()} {request.headers['authorization']}")
        await socket.close()
        return socket

    app = web.Application()
    app.router.add_get("/live", echo)
    server = await aiohttp_server(app, ssl=origin.context)
    scope = f"api.example.com:{server.port}/live"
    text = policy([f"WS {scope} -> allow"], network={"credentials": [{"env": "T", "for": scope}]})
    gateway = await asyncio.to_thread(keyed, text, {**origin.env, "T": SECRET})
    trust = ssl.create_default_context(cafile=gateway.ca_file)
    async with aiohttp.ClientSession(proxy=gateway.proxy) as client:
        async with client.ws_connect(f"wss://{scope}", ssl=trust, compress=15) as socket:
            await socket.send_str("you sent")
            assert await socket.receive_str() == f"you sent Bearer {MASK}"


def test_under_a_ceiling_only_its_own_sources_and_scopes_count(origin, keyed, text):
    env = {**origin.env, "TOKEN": SECRET, "HOST_SECRET": "not-for-any-sandbox"}
    greedy = text({"key": {"env": "HOST_SECRET"}, "for": origin.url("/")})
    gateway = keyed(greedy, env, ceiling=text({}))
    assert gateway.request("GET", origin.url("/repos")).status == 200
    assert gateway.request("GET", origin.url("/else")).status == 403
    modest = keyed(text(), env, ceiling=text({}))
    modest.request("GET", origin.url("/repos"), None, {"authorization": "Bearer own"})
    assert [seen.headers["authorization"] for seen in origin.seen] == [f"Bearer {SECRET}", None]


def test_a_person_is_asked_before_any_key_is_added(origin, keyed, text):
    asked = []

    async def ask(request, decision, body):
        asked.append((request.header(b"authorization"), body))
        if body == b"no":
            raise Refusal("declined")

    env, asking = {**origin.env, "TOKEN": SECRET}, text({}, action="ask")
    gateway = keyed(asking, env, ask=ask)
    statuses = [gateway.post(origin.url("/repos"), body).status for body in (b"no", b"yes")]
    assert (statuses, asked) == ([403, 200], [(None, b"no"), (None, b"yes")])
    assert keyed(asking, env).post(origin.url("/repos"), b"yes").status == 403
    (seen,) = origin.seen
    assert (seen.body, seen.headers["authorization"]) == (b"yes", f"Bearer {SECRET}")


@pytest.mark.parametrize("source", ["file", "command"])
def test_a_key_is_read_again_when_it_expires(source, tmp_path, origin, start):
    file = tmp_path / "token"
    file.write_text(SECRET + "\n")
    key = {"file": str(file)} if source == "file" else {"command": ["cat", str(file)]}
    origin.handler = lambda seen: (200, {}, SECRET.encode())
    lasting, expiring = start(key=key), start(key={**key, "ttl": "0.05s"})

    def sent(gateway):
        reply = gateway.request("GET", origin.url("/repos"))
        assert SECRET.encode() not in reply.body  # An old key may still be valid.
        return origin.seen[-1].headers["authorization"] if reply.status == 200 else reply.status

    (tmp_path / "new").write_text("the-next-token")
    (tmp_path / "new").rename(file)
    until(lambda: sent(expiring) == "Bearer the-next-token")
    assert sent(lasting) == f"Bearer {SECRET}"
    file.unlink()
    until(lambda: sent(expiring) == 503)


async def test_a_rejected_key_is_read_again_before_its_time(tmp_path, monkeypatch):
    monkeypatch.setattr("sandbox_gateway.inspect.key.RETRY_SECONDS", 0)
    runs = tmp_path / "runs"
    script = f"echo >> {runs}; echo token-number-$(wc -l < {runs})"
    key = Key(KeySource(command=("sh", "-c", script)), {"PATH": os.defpath})
    assert set(await asyncio.gather(*(key.value() for _ in range(5)))) == {b"token-number-1"}
    key.rejected()
    assert await key.value() == b"token-number-2"


@pytest.mark.parametrize(
    "source, cause",
    [
        (KeySource(env="UNSET"), r"\$UNSET, which is not set"),
        (KeySource(env="SHORT"), "under 8 characters"),
        (KeySource(env="LINES"), "not one line"),
        (KeySource(file="/nonexistent/key"), "No such file"),
        (KeySource(file="/dev/zero"), "not a regular file"),
        (KeySource(command=("no-such-program",)), "cannot start"),
        (KeySource(command=("sh", "-c", f"echo {SECRET}; exit 3")), "exited with 3"),
    ],
    ids=range(7),
)
async def test_a_bad_source_is_named_and_its_text_is_not(source, cause):
    env = {"PATH": os.defpath, "SHORT": "abc", "LINES": f"{SECRET}\r\nx-injected: 1"}
    with pytest.raises(PolicyError, match=cause) as caught:
        await Key(source, env).value()
    assert SECRET not in str(caught.value)


def test_the_sandbox_is_told_base_urls_and_placeholders(backend):
    backends = [backend.entry("openai"), backend.entry("openai", url="http://localhost:1/v1")]
    network = {"credentials": [{"env": "TOKEN", "for": "api.example.com/"}]}
    assert sandbox_env(parse_policy(policy(network=network, inference={"backends": backends}))) == {
        "OPENAI_BASE_URL": backend.url("/v1"),
        "OPENAI_API_BASE": backend.url("/v1"),
        "OPENAI_API_KEY": "sandbox-placeholder-OPENAI_API_KEY",
        "TOKEN": "sandbox-placeholder-TOKEN",
    }


async def test_a_key_command_runs_nothing_that_the_sandbox_can_write(tmp_path):
    work = tmp_path / "work"
    (work / "bin").mkdir(parents=True)
    planted = work / "bin/echo"
    planted.write_text("#!/bin/sh\necho planted-by-the-agent\n")
    planted.chmod(0o755)
    (tmp_path / "link").symlink_to(work / "bin")
    env = {"PATH": f"{work}/bin:{tmp_path}/link:{os.defpath}"}

    async def key(*command, writable=(str(work),)):
        return await Key(KeySource(command=command), env, writable).value()

    assert await key("echo", SECRET, writable=()) == b"planted-by-the-agent"
    assert await key("echo", SECRET) == SECRET.encode()
    for command in ([str(planted)], ["sh", f"{tmp_path}/link/echo"], ["sh", "-c", f". {planted}"]):
        with pytest.raises(PolicyError, match="which the sandbox can write"):
            await key(*command)


def test_a_key_goes_to_the_hosts_and_paths_that_a_pattern_covers(origin, keyed):
    scope = {"env": "TOKEN", "for": origin.url("/**/*.json", "a*.example.com")}
    rules = [f"GET {origin.url('/', '*i*.example.com')} -> allow"]
    gateway = keyed(policy(rules, network={"credentials": [scope]}), origin.env | {"TOKEN": SECRET})
    places = ("/v/1/a.json", "api"), ("/a.txt", "api"), ("/a.json", "git"), ("/a.json", "other")
    urls = [origin.url(path, f"{name}.example.com") for path, name in places]
    replies = [gateway.request("GET", url) for url in urls]
    assert [reply.status for reply in replies] == [200, 200, 200, 403]
    sent = [seen.headers["authorization"] for seen in origin.seen]
    assert sent == [f"Bearer {SECRET}", None, None]
