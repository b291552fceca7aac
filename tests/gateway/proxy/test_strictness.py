"""No request slips past its decision: by framing, by naming another server, or by an override."""

import json
import socket
import ssl
import subprocess

import pytest

from support.datapath import HOST
from support.gateway import until

SMUGGLED = "GET /secret HTTP/1.1\r\nHost: {host}\r\n\r\n"
POST = "POST /ok HTTP/1.1\r\nHost: {host}\r\n"
CHUNKED = POST + "Transfer-Encoding: chunked\r\n\r\n"
AMBIGUOUS = {
    "length and chunks": POST + "Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
    "chunks and length": POST + "Transfer-Encoding: chunked\r\nContent-Length: 5\r\n\r\n0\r\n\r\n",
    "two lengths": POST + "Content-Length: 0\r\nContent-Length: 0\r\n\r\n",
    "a list of lengths": POST + "Content-Length: 0, 0\r\n\r\n",
    "a signed length": POST + "Content-Length: +0\r\n\r\n",
    "a huge length": POST + "Content-Length: 18446744073709551615\r\n\r\n",
    "another coding": POST + "Transfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n",
    "chunked twice": POST + "Transfer-Encoding: chunked\r\n" * 2 + "\r\n0\r\n\r\n",
    "a space before the colon": POST + "Transfer-Encoding : chunked\r\n\r\n0\r\n\r\n",
    "a folded line": POST + "X: a\r\n b\r\n\r\n",
    "a bare line feed": POST + "X: a\nY: b\r\n\r\n",
    "a bare carriage return": POST + "X: a\rY: b\r\n\r\n",
    "a NUL": POST + "X: a\0\r\n\r\n",
    "two hosts": POST + "Host: {host}\r\n\r\n",
    "no host": "POST /ok HTTP/1.1\r\n\r\n",
    "chunks in HTTP/1.0": CHUNKED.replace("1.1", "1.0") + "0\r\n\r\n",
    "a chunk size with a prefix": CHUNKED + "0x1\r\na\r\n0\r\n\r\n",
    "a chunk that overruns": CHUNKED + "1\r\nabc\r\n0\r\n\r\n",
    "a space after a chunk size": CHUNKED + "1 \r\na\r\n0\r\n\r\n",
    "a bare line feed after a chunk": CHUNKED + "1\r\na\n0\r\n\r\n",
    "a line feed in an extension": CHUNKED + "1;a\nb\r\na\r\n0\r\n\r\n",
    "a space in the target": "POST /ok /secret HTTP/1.1\r\nHost: {host}\r\n\r\n",
    "a tab in the first line": "POST\t/ok HTTP/1.1\r\nHost: {host}\r\n\r\n",
    "a fragment": "POST /ok#/../secret HTTP/1.1\r\nHost: {host}\r\n\r\n",
    "a lower-case method": "post /ok HTTP/1.1\r\nHost: {host}\r\n\r\n",
    "a word of the rules as a method": "WS /ok HTTP/1.1\r\nHost: {host}\r\n\r\n",
    "a CONNECT in a CONNECT": "CONNECT {host} HTTP/1.1\r\nHost: {host}\r\n\r\n",
    "an asterisk": "OPTIONS * HTTP/1.1\r\nHost: {host}\r\n\r\n",
    "HTTP/0.9": "POST /ok\r\n\r\n",
}


def test_ambiguous_framing_is_refused(rig, origin):
    gateway = rig(f"ANY,WS {origin.url('/ok')} -> allow")
    for name, text in AMBIGUOUS.items():
        wire = gateway.tls(origin.port)
        wire.send((text + SMUGGLED).format(host=origin.authority))
        reply = wire.reply()
        assert (reply.status, reply.headers["sandbox-gateway"]) == (400, "refused"), name
    assert origin.seen == []
    wire = gateway.tls(origin.port)
    wire.send((CHUNKED + "1\r\na\r\n0\r\n\r\n").format(host=origin.authority))
    assert wire.reply().status == 200


def test_connect_sni_host_and_url_must_agree(rig, origin):
    other = f"other.example.com:{origin.port}"
    gateway = rig(f"GET {origin.url()} -> allow", f"GET https://{other} -> allow")
    disagreeing = [
        (None, "/", other),
        (None, "/", HOST),
        (None, "/", f"{HOST}:1"),
        (None, "/", f"{origin.authority}@{other}"),
        (None, f"https://{other}/", origin.authority),
        (None, f"http://{origin.authority}/", origin.authority),
        ("other.example.com", "/", origin.authority),
        ("other.example.com", "/", other),
    ]
    for sni, path, host in disagreeing:
        assert gateway.tls(origin.port, sni=sni).get(path, host).status == 403, (sni, path, host)
    assert gateway.plain().get(origin.url("/"), other).status == 403
    assert origin.connections == 0
    assert all(event["violation"] for event in gateway.events)
    wire = gateway.tls(origin.port)
    assert [wire.get("/", host).status for host in (origin.authority, other)] == [200, 403]
    assert gateway.tls(origin.port, "other.example.com").get("/", other).status == 200


@pytest.mark.parametrize(
    ("method", "rules"),
    [
        ("HEAD", ["ANY {}/a -> allow"]),
        ("GET", ["GET {}/a -> allow", "POST {}/b -> allow"]),
        ("GET", ["POST {}/a -> deny", "ANY {}/ -> allow"]),
        ("GET", ["GET {}/a -> allow", "POST {}/a -> ask"]),
        ("GET", ["GET {}/a -> allow", "POST {}/a tools=read -> allow"]),
    ],
)
def test_an_allowed_get_carries_no_body_that_a_post_could_not(rig, origin, method, rules):
    gateway, url = rig(*(rule.format(origin.url()) for rule in rules)), origin.url("/a")
    assert gateway.request(method, url, b"secret").status == 403
    assert gateway.request(method, url, iter([b"secret"])).status == 403
    assert origin.seen == []
    assert gateway.request(method, url, b"").status == 200


def test_a_get_carries_a_body_where_both_policies_allow_a_post(rig, origin):
    rule = f"GET,POST {origin.url()} -> allow"
    for body in (b"query", iter([b"query"])):
        assert rig(rule).request("GET", origin.url(), body).status == 200
    under = rig(rule, ceiling=[f"GET {origin.url()} -> allow"])
    assert under.request("GET", origin.url(), b"query").status == 403
    checked = rig(f"GET,POST {origin.url()} tools=read -> allow")
    assert b"may not carry" in checked.request("GET", origin.url(), b"query").body
    assert [(seen.method, seen.body) for seen in origin.seen] == [("GET", b"query")] * 2


def test_a_server_that_ignores_the_body_of_a_get_finds_no_request_in_it(rig, origin, monkeypatch):
    monkeypatch.setattr("support.origin._Handler.read_body", lambda self: b"")
    body = SMUGGLED.format(host=origin.authority)
    request = f"GET /ok HTTP/1.1\r\nHost: {origin.authority}\r\nContent-Length: {len(body)}\r\n\r\n"
    wire = rig(f"GET,POST {origin.url('/ok')} -> allow").tls(origin.port)
    for _ in range(2):
        wire.send(request + body)
        assert wire.reply().status == 200
    assert [seen.path for seen in origin.seen] == ["/ok", "/ok"] and origin.connections == 2
    context = ssl.create_default_context(cafile=origin.ca_file)
    sock = socket.create_connection(("127.0.0.1", origin.port))
    with context.wrap_socket(sock, server_hostname=HOST) as direct:
        direct.sendall((request + body).encode())
        until(lambda: origin.seen[-1].path == "/secret")


def test_an_override_may_name_only_a_method_that_is_allowed_too(rig, origin):
    gateway = rig(f"POST {origin.url()} -> allow", f"PATCH {origin.url()} -> allow")
    names = ["X-HTTP-Method-Override", "X-HTTP-Method", "X-Method-Override", "X_HTTP_METHOD"]
    for name in names:
        for value in ("DELETE", "delete", "PATCH, DELETE"):
            assert gateway.request("POST", origin.url(), headers={name: value}).status == 403
    for query in ("_method=DELETE", "a=1&%5Fm%65thod=delete", ".method=DELETE"):
        assert gateway.request("POST", origin.url(f"/?{query}")).status == 403
    assert origin.seen == []
    assert gateway.request("POST", origin.url(), headers={names[0]: "PATCH"}).status == 200
    assert origin.seen[0].headers[names[0]] == "PATCH"


def test_url_overrides_and_other_upgrades_never_reach_the_server(rig, origin):
    names = ["X-Original-URL", "X_Rewrite_URL", "X-Forwarded-Host", "Forwarded", "Content_Length"]
    headers = dict.fromkeys(names, "/secret") | {"Upgrade": "h2c", "Connection": "Upgrade"}
    gateway = rig(f"GET {origin.url()} -> allow")
    assert gateway.request("GET", origin.url(), headers=headers | {"X-Url": "a"}).status == 200
    assert sorted(origin.seen[0].headers) == ["Accept-Encoding", "Host", "X-Url"]


def test_live_requests_get_the_deciders_answer_on_the_path_that_is_sent(rig, origin):
    gateway = rig(
        f"GET {origin.url('/pub/keys')} -> deny",
        f"GET {origin.url('/pub')} -> allow",
        f"GET {origin.url('/r.git/info/refs?service=git-upload-pack')} -> allow",
    )
    wire = gateway.tls(origin.port)
    sent = {
        "/pub/%78/../y": "/pub/y",
        "/pub/@a%2fb": "/pub/@a%2fb",
        "/pub/\xc3\xa9?": "/pub/%C3%A9?",
        "/r.git/info/refs?service=git-upload-pack": "/r.git/info/refs?service=git-upload-pack",
    }
    refused = "/pub/../x /pub/..;a/x /pub/..%2fx /pub/%252e%252e/x /pub//keys /pub/KEYS /pubs"
    refused += " /pub/%6beys /pub/..\\x /pub/%00 /r.git/info/refs?service=git-receive-pack"
    assert {wire.get(path, origin.authority).status for path in refused.split()} == {403}
    assert {wire.get(path, origin.authority).status for path in sent} == {200}
    assert [seen.path for seen in origin.seen] == list(sent.values())


def test_a_refusal_says_what_by_which_rule_and_not_to_retry(rig, origin):
    rule = f"GET {origin.url('/admin')} -> deny"
    gateway = rig(rule, f"GET {origin.url('/ping')} -> drop")
    reply = gateway.tls(origin.port).get("/admin", origin.authority)
    body = json.loads(reply.body)
    assert (body["url"], body["retry"]) == (origin.url("/admin"), False)
    assert body["rule"] == str(gateway.policy.network.rules[0])
    assert "Retrying cannot help" in body["error"]
    assert (
        body["reason"] in reply.reason and body["reason"] in reply.headers["sandbox-gateway-reason"]
    )
    unlisted = json.loads(gateway.request("PUT", "https://unlisted.example.com/a").body)
    assert unlisted["hint"].startswith("PUT unlisted.example.com/a")
    assert gateway.request("GET", origin.url("/ping")).status == 403
    assert [event.get("violation") for event in gateway.events] == [True, True, None]


def test_git_and_wget_show_the_reason(rig):
    gateway = rig()
    env = {"https_proxy": gateway.proxy, "GIT_SSL_CAINFO": gateway.ca_file, "PATH": "/usr/bin"}
    url = "https://git.example.com/o/r"
    wget = ["wget", f"--ca-certificate={gateway.ca_file}", "-O-", url]
    for command in (["git", "ls-remote", url], wget):
        errors = subprocess.run(command, env=env, capture_output=True, text=True).stderr
        assert "sandbox-gateway" in errors and gateway.events[-1]["reason"] in errors


def test_text_from_a_client_cannot_break_out_of_a_refusal(rig, origin):
    reply = rig().tls(origin.port).get("/", "a\x85\xff b")
    assert reply.status == 403 and reply.reason.isascii() and reply.reason.isprintable()


@pytest.mark.parametrize("first", [b"SSH-2.0-OpenSSH_9.2\r\n", b"\0\0\0\x08\x04\xd2\x16/"])
def test_other_protocols_fail_at_once_and_are_told_of_tunnels(rig, origin, first):
    gateway = rig(f"ANY {origin.url()} -> allow")
    wire = gateway.connect(origin.port)
    wire.send(first)
    assert wire.rest().startswith(b"HTTP/1.1 400")
    assert f"{origin.authority} in network.tunnels" in gateway.events[0]["reason"]
    assert origin.connections == 0


def test_a_connect_for_ssh_names_the_https_alternative(rig):
    wire = rig("GET git.example.com -> allow").plain()
    wire.send("CONNECT git.example.com:22 HTTP/1.1\r\n\r\n")
    reply = wire.reply()
    assert reply.status == 403 and "https://" in reply.reason


def test_a_client_that_distrusts_the_ca_is_logged_as_such(rig, origin):
    gateway = rig(f"GET {origin.url()} -> allow")
    subprocess.run(["curl", "-s", origin.url()], env={"https_proxy": gateway.proxy})
    assert "trust" in gateway.event(kind="tls")["reason"]
    until(lambda: not gateway.session.table.connections)
