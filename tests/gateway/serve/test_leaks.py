"""`network.leaks` through real gateways: the origin never gets a secret, and no log holds one."""

import base64
import gzip
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect
from websockets.sync.server import serve

from sandbox_gateway.link.approvals import query
from sandbox_gateway.link.client import LinkError
from support.datapath import Wire
from support.gateway import Gateway, cli, policy, until
from support.origin import Origin
from support.run import Run
from support.sandbox import account

SECRET = "Zk3vQ9mT1xLp7RwB5nYc"
TOKEN = "ghp_" + "R4nd0mLy7Ch0senKq2Wz8Xv5Bn1Mj6Tg3Hs9"
ENV = {"BIRD": SECRET, "REAL": TOKEN}
CANARY = {"find": [], "canaries": [{"env": "BIRD"}]}


@pytest.fixture
def plain(tmp_path):
    with Origin(tmp_path, tls=False) as origin:
        yield origin


def gateway_for(folder, origin, leaks, *rules, network=None, **more):
    network = {"leaks": leaks, **(network or {})}
    text = policy([f"ANY {origin.url('/ok')} -> allow", *rules], network=network, **more)
    return Gateway(folder, text, env=origin.env | ENV | {"XDG_STATE_HOME": str(folder)})


def wire_to(gateway):
    return Wire(socket.create_connection(("127.0.0.1", gateway.port)))


def places(origin, word):
    url, raw = origin.url("/ok"), word.encode()
    yield "GET", f"{url}/{word}", None, {}
    yield "GET", f"{url}?q={word}&x=1", None, {}
    yield "GET", url, None, {"X-Note": word}
    yield "GET", url, None, {"Authorization": f"Basic {base64.b64encode(b'me:' + raw).decode()}"}
    yield "POST", url, json.dumps({"text": f"one\n{word}"}).encode(), {}
    yield "POST", url, iter([b"first ", raw[:9], raw[9:]]), {}
    yield "POST", url, gzip.compress(raw * 9 + b" " + raw), {"Content-Encoding": "gzip"}
    yield "POST", url, bytes(3 << 20) + raw, {}


def test_each_place_is_refused_and_passes_without_the_secret(tmp_path, origin):
    leaks = CANARY | {"find": ["patterns"]}
    keyed = {"credentials": [{"env": "REAL", "for": origin.url("/ok/keyed")}]}
    with gateway_for(tmp_path, origin, leaks, network=keyed) as gateway:
        for word in (SECRET, TOKEN):
            for request in places(origin, word):
                reply = gateway.request(*request)
                assert reply.status == 403 and b"network.leaks found" in reply.body
                assert word.encode() not in reply.body and b"BIRD" not in reply.body
        assert not any(word in str(seen) for seen in origin.seen for word in (SECRET, TOKEN))
        for request in places(origin, "ghp_" + "x" * 36):
            assert gateway.request(*request).status == 200
        assert origin.seen[-1].body == bytes(3 << 20) + b"ghp_" + b"x" * 36

        own = policy([f"GET {origin.url()} -> allow"], network=keyed)
        with Run(tmp_path, own, gateway.address) as run:
            run.link.hand_over()
            stand_in = {"Authorization": f"Bearer {run.setup.env['REAL']}"}
            assert run.request("GET", origin.url("/ok/keyed"), headers=stand_in).status == 200
            assert origin.seen[-1].headers["authorization"] == f"Bearer {TOKEN}"
            assert run.request("GET", origin.url(f"/ok?{SECRET}")).status == 403  # The ceiling's.
            run.look_up(f"{SECRET}.example.com")
            assert SECRET.lower() not in str(run.refusals()).lower()

        assert gateway.request("GET", origin.url(f"/no/rule/{SECRET}")).status == 403
        assert gateway.request("GET", f"http://{SECRET}.example.com/").status == 403
    logs = (gateway.log.read_text() + run.log.read_text()).lower()
    assert SECRET.lower() not in logs and TOKEN.lower() not in logs
    assert gateway.events(url=origin.url("/[withheld]"), reason="no rule allows it")
    assert len(gateway.events(leaks=["the canary $BIRD"], violation=True)) == 9
    assert len(gateway.events(leaks=["the shape github-pat"], violation=True)) == 8


def test_another_refusal_does_not_tell_a_right_guess_from_a_wrong_one(tmp_path, plain):
    """Or a command could try guesses, and look for canaries, with no finding and no violation."""
    wrong = SECRET[::-1]
    rules = f"GET {plain.url('/dropped')} -> drop", f"GET {plain.url('/spent')} send=1 -> allow"
    with gateway_for(tmp_path, plain, CANARY | {"action": "log"}, *rules) as gateway:
        for path in ("/dropped", "/spent", "/no-rule"):
            right, other = (
                gateway.request("GET", plain.url(f"{path}/{w}")) for w in (SECRET, wrong)
            )
            assert right.status == 403
            assert right.body.replace(SECRET.encode(), wrong.encode()) == other.body
    assert SECRET not in gateway.log.read_text() and wrong in gateway.log.read_text()


def test_the_start_of_a_secret_waits_for_its_end_and_trailers_are_read(tmp_path, plain):
    with gateway_for(tmp_path, plain, CANARY) as gateway:
        head = f"POST {plain.url('/ok')} HTTP/1.1\r\nHost: api.example.com:{plain.port}\r\n"
        for cut in range(1, len(SECRET), 3):
            wire = wire_to(gateway)
            wire.send(f"{head}Content-Length: {2000 + len(SECRET)}\r\n\r\n")
            wire.send("." * 2000 + SECRET[:cut])
            until(lambda: plain.connections > len(plain.seen))
            wire.send(SECRET[cut:])
            assert wire.reply().status == 403
            wire.close()
            until(lambda: len(plain.seen) == plain.connections)
            assert not plain.seen[-1].body.strip(b".")
        wire = wire_to(gateway)
        wire.send(f"{head}Transfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\nX-T: {SECRET}\r\n\r\n")
        assert b"in its trailers" in wire.reply().body
        wire.close()
        for coding in ("br", "gzip"):
            reply = gateway.request(
                "POST", plain.url("/ok"), b"?????", {"Content-Encoding": coding}
            )
            assert reply.status == 403 and b"cannot be read" in reply.body


def test_websocket_messages_and_prompts(tmp_path, plain):
    got = []

    def echo(peer):
        with pytest.raises(ConnectionClosed):
            while True:
                got.append(peer.recv())
                peer.send(got[-1])

    with serve(echo, "127.0.0.1", 0) as server, ThreadPoolExecutor() as pool:
        pool.submit(server.serve_forever)
        place = f"other.example.com:{server.socket.getsockname()[1]}"
        base = plain.url(host="git.example.com")
        models = {"backends": [{"api": "openai", "url": f"{base}/v1", "models": ["m"]}]}
        rule = f"WS http://{place}/ -> allow"
        try:
            with gateway_for(tmp_path, plain, CANARY, rule, inference=models) as gateway:
                for send in (
                    lambda peer: peer.send(["a " + SECRET[:7], SECRET[7:]]),
                    lambda peer: peer.send(bytes(300_000) + SECRET.encode().hex().encode()),
                    lambda peer: peer.ping(SECRET),
                ):
                    with connect(f"ws://{place}/", proxy=gateway.proxy) as peer:
                        peer.send("é" * 200_000)
                        assert peer.recv() == "é" * 200_000
                        with pytest.raises(ConnectionClosed):
                            send(peer)
                            peer.recv(30)
                for word, status in ((SECRET, 403), ("harmless", 200)):
                    call = {"model": "m", "messages": [{"role": "user", "content": word}]}
                    url = f"{base}/v1/chat/completions"
                    assert gateway.request("POST", url, json.dumps(call)).status == status
        finally:
            server.shutdown()
    assert len(got) == 3 and len(plain.seen) == 1
    assert len(gateway.events(leaks=["the canary $BIRD"], decision="deny")) == 4


def test_log_lets_it_out_and_the_report_says_so(tmp_path, origin):
    with gateway_for(tmp_path, origin, CANARY | {"action": "log"}) as gateway:
        assert gateway.request("GET", origin.url(f"/ok/{SECRET}")).status == 200
    assert origin.seen[0].path == f"/ok/{SECRET}" and SECRET not in gateway.log.read_text()
    assert cli("audit", "report", gateway.log, "-o", tmp_path / "page.html").returncode == 0
    assert "LET OUT: the canary $BIRD" in (tmp_path / "page.html").read_text()


def test_a_yes_covers_one_finding_and_one_host(tmp_path, origin):
    other = origin.url("/", "other.example.com")
    with (
        gateway_for(tmp_path, origin, CANARY | {"action": "ask"}, f"POST {other} -> allow") as gw,
        ThreadPoolExecutor() as pool,
    ):
        for url, yes, status in ((origin.url("/ok"), True, 200), (other, False, 403)):
            before, reply = len(origin.seen), pool.submit(gw.request, "POST", url, SECRET)
            (asked,) = until(lambda url=url: [r for r in query("list") if r["url"] == url])
            assert "the canary $BIRD" in asked["body"] and SECRET not in str(asked)
            assert len(origin.seen) == before
            query("answer", approval=asked["approval"], approve=yes)
            assert reply.result().status == status
            assert gw.request("POST", origin.url("/ok"), SECRET).status == 200


def test_a_run_sends_its_hidden_files_secrets_to_its_own_gateway_or_a_ceiling(tmp_path):
    with account() as user, Origin(user.base / "origin") as origin:
        user.env |= origin.env
        (user.work / ".env").write_text(f"MODE=production\nAPI_KEY={SECRET}\n")
        (user.work / "old.log").write_text(f"started with {SECRET}\n")
        send = f"curl -s -o /dev/null -w '%{{http_code}} ' {origin.url('/ok')} --data-binary"
        script = f"{send} production; base64 old.log | {send} @-"

        def run(leaks, **options):
            network = {"rules": [f"POST {origin.url()} -> allow"], "private": ["127.0.0.0/8"]}
            parts = {"filesystem": {"absent": [".env"]}, "network": network | {"leaks": leaks}}
            return user.run("sh", "-c", script, policy=parts, **options).stdout

        assert run(None) == "200 200 "
        assert run({}) == "200 403 "
        assert user.violations()[-1]["leaks"] == [f"{user.work}/.env:2"]
        with gateway_for(tmp_path, origin, {}) as gateway:
            for own in (None, {"action": "log"}):
                assert run(own, flags=["--gateway", gateway.address]) == "200 403 "
            with pytest.raises(LinkError, match="network.leaks needs `hidden`"):
                Run(tmp_path, policy(), gateway.address)  # As an older run would attach.
        assert SECRET not in user.log.read_text() + gateway.log.read_text()


def test_hidden_files_of_remote_sandboxes_are_refused_by_name(tmp_path):
    (path := tmp_path / "policy.yaml").write_text(policy(network={"leaks": {}}))
    flags = "--remote=127.0.0.1:0", f"--client-ca={path}", f"--ca-dir={tmp_path}/ca"
    done = cli("serve", f"--policy={path}", *flags)
    assert done.returncode and "network.leaks cannot read the hidden files" in done.stderr
