"""What a sandbox's network does with traffic that is not sent to the proxy."""

import base64
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from sandbox_gateway.link.client import SANDBOX_ADDRESS
from sandbox_runner.runtimes.namespaces.boundary import HOSTNAME
from support.gateway import PATIENCE, Gateway, cli, policy
from support.origin import Origin
from support.sandbox import account

STRAYS = """
import socket
def attempt(kind, host, port):
    with socket.socket(type=kind) as sock:
        sock.settimeout(30)
        try:
            sock.connect((host, port))
            sock.send(b"x")
            sock.recv(1)
        except OSError as error:
            print(type(error).__name__)
attempt(socket.SOCK_STREAM, "unlisted.example.com", 443)
attempt(socket.SOCK_STREAM, "api.example.com", 5432)
attempt(socket.SOCK_STREAM, "192.0.2.1", 25)
attempt(socket.SOCK_DGRAM, "192.0.2.1", 53)
attempt(socket.SOCK_DGRAM, "api.example.com", 443)
"""


def test_all_else_fails_at_once_and_is_logged(lab):
    lab.allow("GET", lab.origin.url())
    assert (
        lab.output("python3", "-c", STRAYS).split() == ["gaierror"] + ["ConnectionRefusedError"] * 4
    )
    events = [e for e in lab.user.events() if e["kind"] in ("dns", "stray") and not e.get("probe")]
    assert sorted((e["host"], e.get("port"), "violation" in e) for e in events) == [
        ("192.0.2.1", 25, True),
        ("192.0.2.1", 53, True),
        ("api.example.com", 443, False),  # QUIC, which a browser tries by itself.
        ("api.example.com", 5432, True),
        ("unlisted.example.com", None, True),
    ]
    assert not lab.origin.connections


def test_a_localhost_rule_reaches_the_host_and_other_ports_stay_inside(lab):
    with (
        Origin(lab.user.base / "origin", tls=False) as ruled,
        Origin(lab.user.base / "origin", tls=False) as unruled,
    ):
        lab.allow("GET", ruled.url("/mock", "localhost"))
        (lab.work / "inside").write_text("from inside\n")
        script = f"""
            python3 -m http.server {unruled.port} 2> /dev/null >&2 &
            until curl -s {unruled.url("/inside", "localhost")}; do sleep 0.05; done
            for path in mock other; do
                curl -s -o reply -w '%{{http_code}} ' {ruled.url("/$path", "localhost")}
            done
            kill $!
        """
        assert lab.output("sh", "-c", script) == "from inside\n200 403 "
    assert [seen.path for seen in ruled.seen] == ["/mock"] and not unruled.connections
    assert lab.refused() == [ruled.url("/other", "localhost")]


OWN_SERVER = """
import http.server, os, socket, subprocess, sys, threading, urllib.request
import httpx, requests

class Server(http.server.ThreadingHTTPServer):
    address_family = socket.AF_INET6

def curl(url):
    command = ["curl", "-sgI", "-o/dev/null", "-w%{http_code}", url]
    return int(subprocess.run(command, capture_output=True).stdout)

CLIENTS = {
    "curl": curl,
    "requests": lambda url: requests.get(url).status_code,
    "httpx": lambda url: httpx.get(url).status_code,
    "urllib": lambda url: urllib.request.build_opener().open(url).status,
}
server = Server(("::", 0), http.server.SimpleHTTPRequestHandler)
threading.Thread(target=server.serve_forever, daemon=True).start()
assert os.environ["http_proxy"]
for _ in ("with the proxy's variables", "without"):
    for client, host in map(str.split, sys.argv[1:]):
        print(client, host, CLIENTS[client](f"http://{host}:{server.server_address[1]}/"))
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
"""
OWN_NAMES = ["localhost", "127.0.0.1", "0.0.0.0", HOSTNAME, "ip6-localhost", SANDBOX_ADDRESS]
# No spelling in no_proxy serves every client for these: docs/clients.md has the rest.
OWN_FOR_SOME = ["curl [::1]", "requests [::1]", "httpx [::1]"]
OWN_FOR_SOME += ["curl 127.8.9.10", "requests 127.8.9.10"]


def test_calls_to_a_sandboxs_own_servers_go_as_they_do_with_no_proxy(lab):
    calls = [f"{c} {name}" for c in ("curl", "requests", "httpx", "urllib") for name in OWN_NAMES]
    calls += OWN_FOR_SOME
    said = lab.output(lab.python(), "-c", OWN_SERVER, *calls)
    assert said.splitlines() == [f"{call} 200" for call in calls] * 2
    assert lab.refused() == []


def test_a_sandbox_loses_the_network_with_its_gateway_and_says_so(lab, tmp_path):
    lab.allow("GET", lab.origin.url())
    get = f"curl -s -o reply -w '%{{http_code}}\\n' {lab.origin.url()}"
    with (
        Gateway(tmp_path, policy(lab.network["rules"]), env=lab.origin.env) as gateway,
        account() as user,
    ):
        flags = ["--gateway", gateway.address]
        script = f"{get}; read go; {get}"
        run = user.start("sh", "-c", script, flags=flags, stdin=subprocess.PIPE, **lab.options())
        assert run.stdout.readline() == "200\n"
        gateway.stop()  # For good. A sandbox links again to one that comes back.
        stdout, stderr = run.communicate("\n", PATIENCE)
    assert "200" not in stdout and "gateway was stopped" in stderr
    assert len(lab.origin.seen) == 1


def test_the_hosts_resolver_hears_of_a_name_only_after_an_allow():
    script = """
        getent hosts allowed.test unlisted.test denied.test
        for url in https://unlisted.test https://denied.test/no https://allowed.test; do
            curl -s -o reply -w '%{http_code} ' $url
            curl -s -o reply -w '%{http_code} ' $url --noproxy '*'
        done
    """
    rules = ["GET allowed.test/ -> allow", "GET denied.test/yes -> allow"]
    rights = [] if os.geteuid() == 0 else ["--map-current-user", "--keep-caps"]
    counted = [sys.executable, Path(__file__).with_name("counted_lookups.py")]
    with account() as user:
        run = user.command("sh", "-c", script, policy={"network": {"rules": rules}})
        done = user.host("unshare", *rights, "--mount", "--net", *counted, *run)
    assert set(done.stdout.split()) == {"allowed.test."}, done.stderr
    assert re.findall(r"\b(?:000|403|502)(?= )", done.stderr) == "403 000 403 403 502 502".split()


def test_a_parent_proxy_carries_what_was_allowed_and_its_password_stays_outside(lab):
    with Origin(lab.user.base / "origin", ["parent.example.com"], tls=False) as parent:
        url = "http://api.example.com/ok"
        lab.allow("GET", url)
        lab.process["env"] = ["HTTP_PROXY", "http_proxy"]
        address = f"http://me:hunter22@127.0.0.1:{parent.port}"
        env = {"HTTP_PROXY": address, "http_proxy": address, "NO_PROXY": "", "no_proxy": ""}
        script = f"curl -si {url}; curl -si http://api.example.com/no; env; cat /proc/*/environ; :"
        done = lab.run("sh", "-c", script, env=env)
    (seen,) = parent.seen
    secret = base64.b64encode(b"me:hunter22").decode()
    assert (seen.path, seen.headers["proxy-authorization"]) == (url, f"Basic {secret}")
    everything = done.stdout + done.stderr + lab.user.log.read_text()
    assert "200 OK" in everything and "hunter22" not in everything and secret not in everything


def test_a_socks_parent_stops_a_run_that_would_need_it(lab):
    env = {"ALL_PROXY": "socks5://127.0.0.1:1", "NO_PROXY": "", "no_proxy": ""}
    env |= dict.fromkeys(["all_proxy", "https_proxy", "HTTPS_PROXY"], "")
    lab.allow("GET", "http://localhost:1234")
    assert lab.output("echo", "ran", env=env) == "ran\n"
    lab.allow("GET", lab.origin.url())
    done = lab.run("echo", "ran", env=env)
    assert (done.returncode, done.stdout) == (125, "")
    assert "ALL_PROXY of the gateway" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize("order", [1, -1])
def test_explain_agrees_with_live_requests(lab, order):
    rules = [f"GET {lab.origin.url('/org/x')} -> deny", f"GET {lab.origin.url('/org/*')} -> allow"]
    lab.network["rules"] = rules[::order]
    urls = [lab.origin.url(path) for path in ("/org/x", "/org/y", "/org")]
    live = lab.output("sh", "-c", 'for u; do curl -so r -w "%{http_code} " $u; done', "-", *urls)
    file = lab.user.write_policy(lab.options()["policy"])
    explained = [("200", "403")[cli("policy", "explain", file, "GET", u).returncode] for u in urls]
    assert live.split() == explained == ["403" if order == 1 else "200", "200", "403"]
