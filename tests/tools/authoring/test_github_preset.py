"""The real gh in a sandbox, under the preset as `init` writes it, against a stand-in for GitHub."""

import contextlib
import json
import select
import shutil
import socket
import socketserver
import threading
from pathlib import Path

import pytest

from support.origin import Origin
from support.sandbox import SANDBOX_GATEWAY, SYSTEM_PATH, account

PULL = "https://github.com/o/r/pull/7"
REPOSITORY = {
    "id": "R_1",
    "name": "r",
    "owner": {"login": "o"},
    "viewerPermission": "WRITE",
    "defaultBranchRef": {"name": "main"},
}


def github(seen):
    headers = {"content-type": "application/json"}
    if seen.path.startswith("/repos/o/r/issues"):
        headers["link"] = '<https://api.github.com/repositories/42/issues?page=2>; rel="next"'
        reply = [{"number": 1}]
    elif seen.path.startswith("/repositories/42/issues"):
        reply = [{"number": 2}]
    elif b"createPullRequest(" in seen.body:
        reply = {"data": {"createPullRequest": {"pullRequest": {"id": "PR_7", "url": PULL}}}}
    elif b"addComment(" in seen.body:
        reply = {"data": {"addComment": {"commentEdge": {"node": {"url": f"{PULL}#c"}}}}}
    elif b"pullRequests(" in seen.body:
        reply = {"data": {"repository": {"pullRequests": {"nodes": []}}}}
    elif b"pullRequest(" in seen.body:
        reply = {"data": {"repository": {"pullRequest": {"id": "PR_7", "number": 7, "url": PULL}}}}
    else:
        reply = {"data": {"repository": REPOSITORY}}
    return 200, headers, json.dumps(reply).encode()


@contextlib.contextmanager
def proxy_to(port):
    """gh takes no port for github.com, so a parent proxy leads every CONNECT to the stand-in."""

    class Tunnel(socketserver.StreamRequestHandler):
        def handle(self):
            while self.rfile.readline().strip():
                pass
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            with socket.create_connection(("127.0.0.1", port)) as far, contextlib.suppress(OSError):
                other = {self.request: far, far: self.request}
                while data := (ready := select.select(other, [], [])[0][0]).recv(65536):
                    other[ready].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_address[1]}"
        server.shutdown()


@pytest.fixture
def forge(tmp_path):
    gh = shutil.which("gh")
    assert gh, "this test needs gh on PATH"
    with (
        account() as user,
        Origin(tmp_path, ["api.github.com", "github.com"], handler=github) as origin,
        proxy_to(origin.port) as proxy,
    ):
        user.env |= origin.env | {"NO_PROXY": "", "no_proxy": "", "HTTPS_PROXY": proxy}
        user.env |= {"GH_TOKEN": "real-token", "PATH": f"{Path(gh).resolve().parent}:{SYSTEM_PATH}"}
        user.host("sh", "-ec", "git init -q; git remote add origin https://github.com/o/r.git")
        made = user.host(SANDBOX_GATEWAY, "init", "-p", "github", "-o", "-").stdout
        yield user, origin, made.replace("network:\n", "network:\n  private: [127.0.0.0/8]\n")


def test_gh_opens_a_pull_request_comments_and_reads_every_page(forge):
    user, origin, policy = forge
    script = """gh pr create --head agent/x --title t --body b && gh pr comment 7 --body c &&
        gh api --paginate repos/o/r/issues --jq '.[].number' && gh auth token"""
    done = user.sh(script, policy=policy)
    assert done.returncode == 0, done.stderr
    *printed, token = done.stdout.split()
    assert printed == [PULL, f"{PULL}#c", "1", "2"] and token != "real-token"
    assert {seen.headers["authorization"].split()[-1] for seen in origin.seen} == {"real-token"}
    assert [event for event in user.violations() if not event.get("probe")] == []


def test_gh_cannot_merge(forge):
    user, origin, policy = forge
    merge = ("gh", "api", "graphql", "-f", "query=mutation { mergePullRequest(input: {}) { a } }")
    assert user.run(*merge, policy=policy).returncode != 0 and origin.seen == []
    wider = policy.replace("addComment", "mergePullRequest")
    assert user.run(*merge, policy=wider).returncode == 0
