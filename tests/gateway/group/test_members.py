"""Unprivileged users share a gateway that a third owns, and get nothing of it or of each other."""

import json
import shlex
import shutil
import socket
import sys
from pathlib import Path
from subprocess import PIPE

import pytest

from sandbox_gateway.link.audit.reader import read_events
from sandbox_policy.load.loader import parse_policy
from sandbox_policy.sealed import to_json
from support.backends import KEY, TEXT, StandIn
from support.gateway import policy
from support.machine import Machine, needs_root
from support.origin import Origin
from support.sandbox import SANDBOX_GATEWAY, wait_for

pytestmark = needs_root

GROUP, OWNER = 54400, 54401
FOLDER = "/run/sandbox-gateway"
SOCKET = f"{FOLDER}/gateway.sock"
CALLS = 2
JSON = {"content-type": "application/json"}


class Site:
    def __init__(self, machine):
        self.machine, self._uids = machine, iter(range(OWNER + 1, OWNER + 99))
        self.owner = owner = machine.user(OWNER, [GROUP])
        self.backend = machine.enter_context(StandIn(owner.home, ("llm.example.com",)))
        self.backend.handler = self._answer
        machine.root.host("install", "-d", "-o", OWNER, FOLDER)
        self.key = owner.home / "key"
        self.key.write_text(KEY)
        self.key.chmod(0o600)
        self.entry = self.backend.entry("openai", key={"file": str(self.key)})
        self.web = machine.enter_context(Origin(owner.tmp, ("web.example.com",), tls=False))
        hosts = owner.home / "both"
        hosts.write_text("127.0.0.1 llm.example.com web.example.com\n")
        self.env = {**self.backend.env, "SANDBOX_GATEWAY_HOSTS": hosts}
        self.rules = [f"GET {self.web.url('/ask')} -> ask", f"GET {self.web.url('/')} -> allow"]
        budgeted = {"backends": [self.entry], "budget": {"requests": CALLS}}
        self.policy = owner.write_policy(policy(self.rules, inference=budgeted))
        self.log = owner.log

    def _answer(self, seen):
        status, headers, body = self.backend.answer(seen)
        return status, {**headers, "x-echo": seen.headers.get("authorization", "")}, body

    def serve(self, *flags, path=SOCKET, store=None):
        flags = [*(store or ["--state-dir", self.owner.home]), *flags]
        flags += ["--policy", self.policy, "--group", GROUP, "--socket", path]
        flags += ["--ca-dir", self.owner.home / "gateway-ca", "--audit-log", self.log]
        return self.owner.popen([SANDBOX_GATEWAY, "serve", *flags], env=self.env)

    def start(self, **options):
        self.process = self.serve("--workers", 2, **options)
        assert self.process.stdout.readline() == f"{SOCKET}\n", self.process.stderr.read()

    def stop(self):
        self.process.terminate()
        assert "Traceback" not in self.process.communicate(timeout=60)[1]

    def member(self):
        return self.machine.user(next(self._uids), [GROUP])

    def task(self, script):
        """For `Account.run` or `start`."""
        network = {"rules": self.rules, "private": ["127.0.0.0/8"], "proxy": SOCKET}
        entry = {name: value for name, value in self.entry.items() if name != "key"}
        parts = {"network": network, "inference": {"backends": [entry]}}
        return ("sh", "-c", script), {"policy": parts}

    def curl(self):
        url, body = self.backend.call("openai")
        return f"curl -si {url} --json {shlex.quote(json.dumps(body))};"

    def call(self):
        url, body = self.backend.call("openai")
        return "POST", url, json.dumps(body), JSON

    def forge(self, user, requests=(), *, text=None, edit=str, sandbox="box", **more):
        text = text or policy(inference={"backends": [self.entry]})
        job = {"id": sandbox, "sealed": edit(to_json(parse_policy(text))), "requests": requests}
        forger = Path(__file__).with_name("forger.py")
        done = user.host(sys.executable, forger, SOCKET, json.dumps(job | more))
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def statuses(self, user, count, **options):
        return [s for s, _ in self.forge(user, [self.call()] * count, **options)["replies"]]


@pytest.fixture(scope="module")
def site():
    with Machine() as machine:
        site = Site(machine)
        site.start()
        yield site
        site.stop()


def run(site, user, script):
    command, options = site.task(script)
    return user.run(*command, **options)


def approvals(user, *words):
    return user.host(SANDBOX_GATEWAY, "approvals", *words)


def test_two_users_reach_neither_the_key_nor_the_others_approvals_or_budget(site):
    ana, ben = site.member(), site.member()
    command, options = site.task(f"{site.curl() * 3} env; curl -s {site.web.url('/ask')}")
    anas = ana.start(*command, **options)
    waiting = json.loads(wait_for(lambda: approvals(ana, "list", "--json").stdout))

    assert approvals(ben, "list", "--json").stdout == ""
    assert approvals(ben, "approve", waiting["approval"]).returncode == 1
    table = Path("/proc/net/unix").read_text().split()
    name = next(word for word in table if f"/approvals/{ana.uid}/" in word)
    dial = "import socket,sys; s=socket.socket(1); s.connect('\\0'+sys.argv[1]); print(s.recv(999))"
    assert "belongs to another user" in ben.host("python3", "-c", dial, name[1:]).stdout
    assert not site.web.seen
    assert approvals(ana, "approve", waiting["approval"]).returncode == 0
    out, err = anas.communicate(timeout=60)
    assert [seen.path for seen in site.web.seen] == ["/ask"], err

    assert out.count(TEXT) == CALLS and "your budget of 2 requests a day is spent" in out
    bens = run(site, ben, site.curl())
    assert TEXT in bens.stdout, bens.stderr
    assert "x-echo" in out and KEY not in out + bens.stdout + ana.log.read_text()
    for path in (site.key, site.log, f"/proc/{site.process.pid}/environ"):
        assert "Permission denied" in ben.host("cat", path).stderr

    events = list(read_events(site.log))
    for user in (ana, ben):
        [attach] = [e for e in events if e["kind"] == "attach" and e["uid"] == user.uid]
        assert attach["user"] == str(user.uid)
        assert attach["sandbox"] == f"{user.uid}/{user.events()[0]['sandbox']}"
    assert [e["uid"] for e in events if e["kind"] == "approval"] == [ana.uid]
    assert ana.host(SANDBOX_GATEWAY, "audit", "verify", ana.log).returncode == 0


def test_a_members_own_client_gets_no_second_budget_and_no_key_of_the_cas(site):
    eve = site.member()
    found = site.forge(eve, [site.call()] * 3)
    assert [status for status, _ in found["replies"]] == [200, 200, 403]
    assert "BEGIN CERTIFICATE" in found["standing"] and "PRIVATE KEY" not in found["standing"]
    assert "shrunk" not in found
    assert site.statuses(eve, 1, sandbox="another") == [403]
    assert site.statuses(site.member(), 1) == [200]  # With the same id.


def test_a_members_policy_names_no_file_command_or_place_for_a_key(site):
    eve, ran = site.member(), site.owner.home / "ran"
    page = site.web.url("/page")
    entry = {**site.entry, "key": {"command": ["touch", str(ran)]}}
    stolen = {"env": "TOKEN", "for": "web.example.com/", "key": {"file": str(site.key)}}
    network = {"credentials": [stolen], "leaks": {"canaries": [{"file": str(site.key)}]}}
    rules = [*site.rules, f"GET http://localhost:{site.web.port}/ -> allow"]
    text = policy(rules, network=network, inference={"backends": [entry]})
    requests = [site.call(), ("GET", page), ("GET", f"http://localhost:{site.web.port}/own")]
    # Its finder would stop the call if it were shown the key.
    sought = {"canaries": [["guess", KEY.encode().hex()]], "hidden": []}

    def scoped(sealed):
        fields = json.loads(sealed)
        fields["network"]["credentials"][0]["scopes"] = [f"ANY {page} -> allow"]
        return json.dumps(fields)

    site.web.seen.clear()
    found = site.forge(eve, requests, text=text, edit=scoped, sought=sought)
    assert [status for status, _ in found["replies"]] == [200, 403, 403]
    assert "keys come from that policy alone" in found["replies"][1][1]
    assert not site.web.seen and not ran.exists() and KEY not in json.dumps(found)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"edit": lambda sealed: sealed.replace('"path":"/v1"', '"path":"/v2"')}, "has no openai"),
        ({"edit": lambda sealed: sealed.replace('"body":33554432', '"body":NaN')}, "no amount"),
        ({"sandbox": f"{OWNER}/box"}, "not a plain name"),
    ],
)
def test_a_forged_attach_is_refused(site, options, cause):
    assert cause in site.forge(site.member(), **options)["refused"]


def test_a_members_canaries_do_not_hide_from_the_gateways_log_where_a_request_went(site):
    eve, page = site.member(), site.web.url("/made-up-4711")
    text = policy(site.rules, network={"leaks": {"canaries": [{"env": "X"}], "action": "log"}})
    canaries = [["bird", word.encode().hex()] for word in ("web.example.com", "made-up-4711")]
    found = site.forge(eve, [("GET", page)], text=text, sought={"canaries": canaries, "hidden": []})
    assert found["replies"][0][0] == 200

    def urls():
        events = read_events(site.log)
        return {e["url"] for e in events if e["sandbox"] == f"{eve.uid}/box" and "url" in e}

    assert wait_for(urls) == {site.web.url("/[withheld]")}


def test_a_member_has_no_expression_of_their_own_compiled(site):
    text = policy(network={"leaks": {"find": ["patterns"]}})
    found = site.forge(site.member(), text=text, sought={"patterns": [["mine", "a+b"]]})
    assert "only if its own policy does" in found["refused"]


@pytest.mark.long
def test_serve_refuses_a_base_or_a_folder_in_which_members_could_change_its_policy(site):
    folder = site.machine.user(OWNER + 102).home.parent / "bases"
    folder.mkdir()
    base, before = folder / "base.yaml", site.policy.read_text()
    base.write_text("network: {}")
    parts = json.loads(policy(site.rules)) | {"extends": [str(base)]}
    try:
        site.policy.write_text(json.dumps(parts))
        for path, closed in ((base, 0o644), (folder, 0o755)):
            path.chmod(closed | 0o002)
            assert f"chmod go-w {path}\n" in site.serve().communicate()[1]
            path.chmod(closed)
        assert "cannot listen" in site.serve().communicate()[1]  # The first one still does.
    finally:
        site.policy.write_text(before)


def test_neither_an_outsider_nor_a_members_sandbox_is_served(site):
    outsider = site.machine.user(OWNER + 100)
    assert "Permission denied" in site.forge(outsider)["refused"]
    site.machine.path(SOCKET).chmod(0o666)
    try:
        assert "serves only the group" in site.forge(outsider)["refused"]
    finally:
        site.machine.path(SOCKET).chmod(0o660)
    dial = f"import socket; s=socket.socket(1); s.connect({SOCKET!r}); print(s.recv(999))"
    member = site.machine.user(OWNER + 101, [*range(60000, 60300), GROUP])
    assert "hello" in member.host("python3", "-c", dial).stdout
    inside = member.host("unshare", "--map-current-user", "python3", "-c", dial)
    assert "serves only the group" in inside.stdout


@pytest.mark.parametrize("folder", ["/run/elsewhere", "/run/sandbox-gateway-open"])
def test_a_run_trusts_no_user_who_merely_bound_the_path(site, folder):
    eve, ana, path = site.member(), site.member(), f"{folder}/g.sock"
    made = ["-o", eve.uid] if folder == "/run/elsewhere" else ["-m", "1777"]
    site.machine.root.host("install", "-d", *made, folder)
    squat = f"import socket; s=socket.create_server({path!r}, family=1); print(flush=True); input()"
    squatter = eve.popen(["python3", "-c", squat], stdin=PIPE, umask=0)
    squatter.stdout.readline()
    done = ana.run("true", flags=["--gateway", path])
    assert done.returncode == 125 and "belongs to another user" in done.stderr


@pytest.mark.long
def test_serve_refuses_a_key_that_members_can_read_and_a_place_they_cannot_trust(site):
    assert "would not trust" in site.serve(path=site.owner.home / "s").communicate()[1]
    site.key.chmod(0o644)
    try:
        assert f"chmod 600 {site.key}" in site.serve().communicate()[1]
    finally:
        site.key.chmod(0o600)


@pytest.mark.long
def test_the_day_and_a_live_sandboxs_approvals_outlast_a_restart(site):
    ana = site.member()
    script = (
        f"{site.curl()} echo; echo up; read x; {site.curl() * 2} curl -s {site.web.url('/ask')}"
    )
    command, options = site.task(script)
    anas = ana.start(*command, stdin=PIPE, **options)
    assert "up\n" in iter(anas.stdout.readline, "")
    site.stop()
    site.start()
    wait_for(lambda: sum(event["kind"] == "attach" for event in ana.events()) == 2)
    anas.stdin.write("\n")
    anas.stdin.flush()
    waiting = json.loads(wait_for(lambda: approvals(ana, "list", "--json").stdout))
    assert approvals(ana, "approve", waiting["approval"]).returncode == 0
    assert anas.communicate(timeout=60)[0].count(TEXT) == 1
    assert site.statuses(ana, 1) == [403]


@pytest.mark.long
def test_valkey_keeps_each_users_day_and_ids_apart(site):
    path = site.owner.home / "store"
    flags = ["--port", "0", "--unixsocket", path, "--save", ""]
    site.owner.popen([shutil.which("valkey-server"), *flags])
    with socket.socket(socket.AF_UNIX) as probe:
        wait_for(lambda: probe.connect_ex(str(path)) == 0)
    ana, ben = site.member(), site.member()
    for sandbox, expected in (("box", [200]), ("next", [200, 403])):
        site.stop()
        site.start(store=["--valkey", f"unix://{path}"])
        assert site.statuses(ana, len(expected), sandbox=sandbox) == expected
    assert site.statuses(ben, 3) == [200, 200, 403]
