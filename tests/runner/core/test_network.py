import json
import os
import signal
import socket
import subprocess
import urllib.request
from pathlib import Path

import pytest

from support.origin import Origin
from support.sandbox import SANDBOX_GATEWAY, wait_for

STATUS = "curl -s -o /dev/null -w '%{http_code} '"


def allowing(*rules, **network):
    return {"network": {"rules": list(rules), "private": ["127.0.0.0/8"], **network}}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


@pytest.mark.parametrize("shared", [False, True], ids=["embedded", "shared"])
def test_curl_gets_what_is_allowed_and_a_403_for_the_rest(anyone, shared):
    with Origin(anyone.base / "origin") as origin:
        policy = anyone.write_policy(allowing(f"GET {origin.url('/v1/models')} -> allow"))
        flags, env = [], origin.env
        if shared:
            gateway = anyone.popen([SANDBOX_GATEWAY, "serve", "--policy", policy], env=env)
            flags, env = ["--gateway", gateway.stdout.readline().strip()], {}
        script = f"""
            curl {origin.url("/v1/models")}; echo
            {STATUS} -d secret {origin.url("/exfil")}
            {STATUS} {origin.url("/v1/models", "other.example.com")}
        """
        done = anyone.sh(script, policy=policy, flags=flags, env=env)
        if shared:
            gateway.terminate()
            gateway.wait(60)
    body, statuses = done.stdout.splitlines()
    assert json.loads(body)["path"] == "/v1/models"
    assert statuses.split() == ["403", "403"]
    assert [(seen.method, seen.path) for seen in origin.seen] == [("GET", "/v1/models")]
    assert f"sandbox-run: refused: POST {origin.url('/exfil')}" in done.stderr
    assert "refused 2 actions" in done.stderr
    assert len(anyone.violations()) == 2


def test_a_host_service_on_loopback_is_unreachable(anyone):
    with Origin(anyone.base / "origin", tls=False) as origin:
        script = f"""
            for host in 127.0.0.1 localhost 198.18.0.1; do
                curl -sf --noproxy '*' http://$host:{origin.port}/ && echo reached
                curl -sf --noproxy '' -x "$HTTP_PROXY" http://$host:{origin.port}/ && echo reached
            done; echo tried
        """
        assert anyone.sh(script).stdout == "tried\n"
        assert origin.connections == 0
        assert anyone.host("curl", "-sf", f"http://127.0.0.1:{origin.port}/").returncode == 0


def test_a_localhost_rule_reaches_the_host_and_other_ports_stay_inside(user):
    with (
        Origin(user.base / "origin", tls=False) as mock,
        Origin(user.base / "origin", tls=False) as shadowed,
    ):
        (user.work / "page").write_text("inside")
        script = f"""
            python3 -m http.server {shadowed.port} >/dev/null 2>&1 &
            curl -s http://localhost:{mock.port}/v1; echo
            {STATUS} -X DELETE http://localhost:{mock.port}/v1; echo
            until curl -s http://localhost:{shadowed.port}/page; do sleep 0.05; done
        """
        done = user.sh(script, policy=allowing(f"GET http://localhost:{mock.port}/ -> allow"))
    host, refused, inside = done.stdout.splitlines()
    assert (json.loads(host)["path"], refused, inside) == ("/v1", "403 ", "inside")
    assert len(mock.seen) == 1
    assert shadowed.connections == 0


@pytest.mark.parametrize("bind", ["0.0.0.0", "::1"])
def test_a_published_port_is_shown_on_the_hosts_loopback_only(anyone, bind):
    port, data = free_port(), os.urandom(1 << 20)
    (anyone.work / "blob").write_bytes(data)
    server = ("python3", "-u", "-m", "http.server", "--bind", bind, port)
    run = anyone.start(*server, policy=allowing(publish=[port]))
    assert "Serving" in run.stdout.readline()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    assert direct.open(f"http://127.0.0.1:{port}/blob", timeout=60).read() == data
    with pytest.raises(ConnectionRefusedError):  # Bound to every address, it would answer here.
        socket.create_connection(("127.0.0.2", port))


def test_a_port_that_is_not_published_stays_inside(user):
    port = free_port()
    run = user.start("python3", "-u", "-m", "http.server", port)
    assert "Serving" in run.stdout.readline()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))


def test_a_published_port_with_no_server_hangs_up(user):
    port = free_port()
    run = user.start("sh", "-c", "echo up; sleep 600", policy=allowing(publish=[port]))
    run.stdout.readline()
    with socket.create_connection(("127.0.0.1", port), timeout=60) as client:
        assert client.recv(1) == b""


def test_a_published_port_that_is_taken_stops_the_run(user):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = user.run("echo", "ran", policy=allowing(publish=[port]))
    assert (done.returncode, done.stdout) == (125, "")
    assert f"cannot publish port {port}" in done.stderr


def test_a_tunnel_is_announced_at_every_start(user):
    done = user.run("true", policy=allowing(tunnels=["db.example.com:5432"]))
    assert "tunnel to db.example.com:5432" in done.stderr


def test_a_gateway_that_is_not_there_stops_the_run(user):
    done = user.run("echo", "ran", flags=["--gateway", user.base / "missing.sock"])
    assert (done.returncode, done.stdout) == (125, "")
    assert "cannot reach the gateway" in done.stderr


def test_when_the_gateway_dies_the_sandbox_loses_its_network_and_says_so(user, origin):
    url, result = origin.url("/"), user.base / "result.json"
    run = user.start(
        *("sh", "-c", f"{STATUS} {url}; echo; read _; {STATUS} {url}; exit 7"),
        policy=allowing(f"GET {url} -> allow"),
        flags=["--result-json", result],
        env=origin.env,
        stdin=subprocess.PIPE,
    )
    assert run.stdout.readline() == "200 \n"
    children = Path(f"/proc/{run.pid}/task/{run.pid}/children").read_text().split()
    (gateway,) = (c for c in children if "gateway" in Path(f"/proc/{c}/comm").read_text())
    os.kill(int(gateway), signal.SIGKILL)
    wait_for(lambda: '"kind":"gateway"' in user.log.read_text())
    stdout, stderr = run.communicate("\n", 60)
    assert (stdout, run.returncode) == ("000 ", 7)
    assert "lost its network" in stderr
    assert json.loads(result.read_text())["gateway_lost"] is True
