"""The real git, against the real `git http-backend`."""

import base64
import http.client
import os
import random
import socket
import ssl
import subprocess

import pytest

from sandbox_gateway.inspect.environment import placeholder
from support.gateway import policy, until
from support.origin import Origin
from support.sandbox import account

SECRET = "made-up-token-3Fg8Jk2Mn5Pq"
REPORT = "(sandbox-gateway: a push to 'refs/heads/main' is outside refs=agent/*)"
OLD, NEW = b"0" * 40, b"1" * 40


class Forge(Origin):
    """Serves /o/r.git to the user `me`, whose password is SECRET."""

    def __init__(self, folder):
        super().__init__(folder, ["git.example.com"], handler=self.answer)
        self.folder, self.bare = folder, folder / "o/r.git"
        self.git_env = {"PATH": os.defpath, "HOME": str(folder), "GIT_TERMINAL_PROMPT": "0"}
        (folder / ".gitconfig").write_text("[user]\nname = Test\nemail = test@example.com\n")
        self.git("init", "-b", "main", "seed")
        self.git("-C", "seed", "commit", "--allow-empty", "-m", "First")
        self.git("clone", "--bare", "seed", self.bare)
        self.git("-C", self.bare, "config", "receive.advertisePushOptions", "true")

    def git(self, *words, check=True):
        options = {"cwd": self.folder, "env": self.git_env, "capture_output": True, "text": True}
        # timeout(1) ends git's helpers too.
        done = subprocess.run(["timeout", "90", "git", *words], **options)
        assert not (check and done.returncode), done.stderr
        return done

    def refs(self):
        lines = self.git("-C", self.bare, "show-ref").stdout.splitlines()
        return dict(line.split()[::-1] for line in lines)

    def answer(self, seen):
        if (
            seen.headers["authorization"]
            != "Basic " + base64.b64encode(f"me:{SECRET}".encode()).decode()
        ):
            return 401, {"www-authenticate": 'Basic realm="git"'}, b""
        path, _, query = seen.path.partition("?")
        env = {"GIT_PROJECT_ROOT": str(self.folder), "GIT_HTTP_EXPORT_ALL": "1"}
        env |= {"PATH_INFO": path, "QUERY_STRING": query, "REQUEST_METHOD": seen.method}
        env |= {"REMOTE_USER": "me", "CONTENT_TYPE": seen.headers.get("content-type", "")}
        env |= {"GIT_PROTOCOL": seen.headers.get("git-protocol", ""), **self.git_env}
        done = subprocess.run(
            ["git", "http-backend"], input=seen.body, env=env, capture_output=True
        )
        head, _, body = done.stdout.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().split("\r\n"))
        return int(headers.pop("Status", "200").split()[0]), headers, body


@pytest.fixture
def forge(tmp_path):
    with Forge(tmp_path) as server:
        yield server


@pytest.fixture
def start(forge, keyed):
    def start(option="refs=agent/*", scope="/o/r.git"):
        network = {"credentials": [{"env": "TOKEN", "for": forge.url(scope)}]}
        network["limits"] = {"body": "2MiB"}
        text = policy([f"GET,POST {forge.url('/o/r.git')} {option} -> allow"], network=network)
        gateway = keyed(text, {**forge.env, "TOKEN": SECRET})
        forge.git_env |= {"https_proxy": gateway.proxy, "GIT_SSL_CAINFO": str(gateway.ca_file)}
        return gateway

    return start


def clone(forge, *flags, check=True):
    url = forge.url("/o/r.git").replace("//", f"//me:{placeholder('TOKEN')}@")
    return forge.git("clone", *flags, url, "work", check=check)


def commit(forge, size=10):
    (forge.folder / "work/data").write_bytes(random.Random(size).randbytes(size))
    forge.git("-C", "work", "add", "data")
    forge.git("-C", "work", "commit", "-m", "Change")
    return forge.git("-C", "work", "rev-parse", "HEAD").stdout.strip()


def push(forge, *words):
    return forge.git("-C", "work", "push", "origin", *words, check=False)


def test_a_clone_with_the_placeholder_as_password_works_in_scope_only(forge, start):
    start(scope="/o/another.git")
    assert "Authentication failed" in clone(forge, check=False).stderr
    start()
    clone(forge)
    assert SECRET not in (forge.folder / "work/.git/config").read_text()


@pytest.mark.parametrize(
    "size",
    [10, 1_500_000, 3_000_000],
    ids=["small", "chunked", "past-the-body-limit"],
)
def test_a_push_reaches_agent_branches_and_not_main(size, forge, start):
    gateway = start()
    clone(forge, "--depth=1")
    before, head = forge.refs(), commit(forge, size)

    refused = push(forge, "HEAD:main")
    assert REPORT in refused.stderr
    assert refused.returncode and forge.refs() == before
    until(lambda: any(event.get("violation") for event in gateway.events))

    assert push(forge, "HEAD:refs/heads/agent/x").returncode == 0
    assert forge.refs() == {**before, "refs/heads/agent/x": head}

    forge.git_env["https_proxy"] = start(option="").proxy
    assert push(forge, "HEAD:main").returncode == 0
    assert forge.refs()["refs/heads/main"] == head


@pytest.mark.parametrize(("agent", "version"), [({}, "1.1"), ({"GIT_USER_AGENT": "other"}, "2")])
def test_git_is_kept_off_http2_where_its_large_pushes_can_hang(agent, version, forge, start):
    start()
    forge.git_env |= {"GIT_TRACE_CURL": "1", "GIT_TRACE_CURL_NO_DATA": "1", **agent}
    assert f"/git-upload-pack HTTP/{version}\n" in clone(forge).stderr


def test_the_same_holds_from_inside_a_sandbox(forge):
    url, before = forge.url("/o/r.git"), forge.refs()
    network = {
        "rules": [f"GET,POST {url} refs=agent/* -> allow"],
        "private": ["127.0.0.0/8"],
        "credentials": [{"env": "TOKEN", "for": url, "user": "me"}],
    }
    script = f"""git clone {url} r && cd r &&
        git -c user.name=Test -c user.email=test@example.com commit --allow-empty -m Change &&
        git push origin HEAD:refs/heads/agent/x && git push origin HEAD:main"""
    with account() as user:
        done = user.sh(script, policy={"network": network}, env={**forge.env, "TOKEN": SECRET})
        assert done.returncode == 1 and REPORT in done.stderr, done.stderr
        assert len(user.violations()) == 1
    after = forge.refs()
    assert after.pop("refs/heads/agent/x") not in before.values() and after == before


def test_one_ref_outside_the_rule_stops_the_whole_push(forge, start):
    start()
    clone(forge)
    before = forge.refs()
    commit(forge)
    for more in (["HEAD:main"], [":main"], ["HEAD:refs/tags/agent/x"], ["-o", "merge"]):
        assert "sandbox-gateway: " in push(forge, "HEAD:refs/heads/agent/x", *more).stderr
    assert forge.refs() == before


def packets(*lines):
    return b"".join(b"%04x%s" % (len(line) + 4, line) for line in lines) + b"0000"


def test_a_push_that_cannot_be_read_is_refused(forge, start):
    gateway, url = start(), forge.url("/o/r.git/git-receive-pack")
    good, main = (b"%s %s refs/heads/%s" % (OLD, NEW, ref) for ref in (b"agent/x", b"main"))
    for body in (
        packets(good + b"/../../main"),
        packets(good + b"%submit"),
        packets(good + b"\n" + main),
        packets(b"push-cert\0", main),
        packets(good)[:-4],
        b"0001" + packets(main),
        b"",
    ):
        assert gateway.post(url, body).status == 403
    assert gateway.post(url, packets(good), {"content-encoding": "gzip"}).status == 403
    for suffix in ("/", ";x", ";/git-upload-pack", "/../info/lfs/locks"):
        assert gateway.post(url + suffix, packets(main)).status == 403
    assert not forge.seen
    gateway.post(url, packets(good))
    assert len(forge.seen) == 1


def test_a_refused_push_is_a_violation_before_its_pack_has_come(forge, start):
    gateway = start()
    trust = ssl.create_default_context(cafile=gateway.ca_file)
    client = http.client.HTTPSConnection("127.0.0.1", gateway.port, context=trust)
    client.set_tunnel(forge.hosts[0], forge.port)
    commands = packets(b"%s %s refs/heads/main\0report-status" % (OLD, NEW))
    client.request("POST", "/o/r.git/git-receive-pack", commands, {"content-length": "100000"})
    client.sock.shutdown(socket.SHUT_WR)
    (event,) = until(lambda: gateway.events)
    client.close()
    assert event.get("violation") and "outside refs=" in event["reason"]
