import functools
import json
import os
import re
import resource
import signal
import socket
import stat
import subprocess
import sys
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from sandbox_gateway.link.audit.verify import verify
from support.backends import TOKENS, StandIn
from support.cluster import Cluster
from support.gateway import COMMAND, PATIENCE, Gateway, cli, policy, request_through, until


def serve(tmp_path, origin, **flags):
    return Gateway(tmp_path, policy([f"GET {origin.url('/ok')} -> allow"]), env=origin.env, **flags)


def admin(gateway, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(f"http://127.0.0.1:{gateway.admin_port}{path}", timeout=PATIENCE) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def metrics(gateway):
    families = text_string_to_metric_families(admin(gateway, "/metrics")[1])
    return {
        " ".join(
            [sample.name.removeprefix("sandbox_gateway_"), *sorted(sample.labels.values())]
        ): sample.value
        for family in families
        for sample in family.samples
    }


def refuses_connections(port):
    with socket.socket() as sock:
        return sock.connect_ex(("127.0.0.1", port)) != 0


def slow_route(origin):
    release = threading.Event()
    origin.routes["/ok/slow"] = lambda seen: release.wait(PATIENCE) and (200, {}, b"done")
    return release


def test_workers_share_one_ca_and_one_trail_that_the_printed_hash_covers(tmp_path, origin):
    with serve(tmp_path, origin, workers=2, admin="127.0.0.1:0") as gateway:
        assert stat.S_IMODE(os.stat(gateway.address).st_mode) == 0o600
        assert {gateway.request("GET", origin.url("/ok")).status for _ in range(30)} == {200}
        assert gateway.request("POST", origin.url("/ok")).status == 403
        until(lambda: admin(gateway, "/healthz") == (200, "ok\n"))
        found = metrics(gateway)
    assert found["decisions_total allow network"] == 30
    assert found["decisions_total deny network"] == found["violations_total"] == 1
    assert found["workers"] == 2
    assert gateway.process.returncode == 0 and not os.path.exists(gateway.address)
    allowed = gateway.events(kind="request", decision="allow")
    assert len(allowed) == 30 and len({event["writer"] for event in allowed}) == 2
    verdict = verify(gateway.log)
    assert (verdict.faults, verdict.closing) == ([], re.findall(r"hash (\w+)", gateway.stderr))


def test_metrics_count_sandboxes_tokens_and_upstream_failures_and_no_probe(tmp_path):
    with (
        StandIn(tmp_path) as backend,
        Cluster(tmp_path, backend) as cluster,
        socket.socket() as shut,
    ):
        shut.bind(("127.0.0.1", 0))
        down = f"http://127.0.0.1:{shut.getsockname()[1]}/"
        text = policy([f"GET {down} -> allow"], inference={"backends": [backend.entry("openai")]})
        cluster.start(text, admin="127.0.0.1:0")
        relay, (url, body) = cluster.attach("box"), backend.call("openai")
        send = functools.partial(request_through, relay.port, cluster.gateway.ca_file)
        assert send("POST", down).status == 403
        relay.hand_over()
        assert (
            send("POST", url, json.dumps(body), {"content-type": "application/json"}).status == 200
        )
        assert send("GET", down).status == 502
        until(lambda: metrics(cluster.gateway)["sandboxes"] == 1)
        found = metrics(cluster.gateway)
    assert (found["tokens_total"], found["upstream_errors_total"]) == (TOKENS, 1)
    assert found["decisions_total allow inference"] == 1
    assert found["decisions_total deny network"] == 0


def test_without_a_ca_dir_no_key_is_written_and_nothing_is_left(tmp_path, origin):
    with serve(tmp_path, origin, ca_dir=None, audit_log=None) as gateway:
        assert gateway.request("GET", origin.url("/ok")).status == 200
        assert sorted(os.listdir(gateway.ca_file.parent)) == ["ca.pem", "gateway.sock"]
    assert not gateway.ca_file.parent.exists()


def test_sigterm_stops_accepting_and_lets_a_request_finish(tmp_path, origin):
    release = slow_route(origin)
    with serve(tmp_path, origin, workers=2) as gateway, ThreadPoolExecutor() as pool:
        reply = pool.submit(gateway.request, "GET", origin.url("/ok/slow"))
        until(lambda: origin.seen)
        gateway.process.terminate()
        until(lambda: refuses_connections(gateway.port))
        release.set()
        assert reply.result().body == b"done"
        assert gateway.process.wait(PATIENCE) == 0
    assert gateway.events(kind="request", status=200) and not verify(gateway.log).faults


@pytest.mark.parametrize("drain", [0.1, 3600])
def test_its_time_or_a_second_signal_ends_the_drain(tmp_path, origin, drain):
    release = slow_route(origin)
    with serve(tmp_path, origin, drain=drain) as gateway, ThreadPoolExecutor() as pool:
        pool.submit(gateway.request, "GET", origin.url("/ok/slow"))
        until(lambda: origin.seen)
        gateway.process.send_signal(signal.SIGINT)
        if drain > PATIENCE:
            until(lambda: refuses_connections(gateway.port))
            gateway.process.send_signal(signal.SIGINT)
        assert gateway.process.wait(PATIENCE / 2) == 0
    release.set()
    assert gateway.events(url=origin.url("/ok/slow")) and not verify(gateway.log).faults


def test_a_dead_worker_is_replaced_and_its_open_chain_shows(tmp_path, origin):
    with serve(tmp_path, origin, admin="127.0.0.1:0") as gateway:
        assert gateway.request("GET", origin.url("/ok")).status == 200
        until(lambda: gateway.events(kind="request"))
        os.kill(gateway.children()[0], signal.SIGKILL)
        until(lambda: gateway.events(kind="worker", reason="worker 1 killed by signal 9"))
        assert gateway.request("GET", origin.url("/ok")).status == 200
        found = metrics(gateway)
    assert (found["worker_restarts_total"], found["decisions_total allow network"]) == (1, 2)
    (fault,) = verify(gateway.log).faults
    assert "no closing record" in fault.cause


def test_workers_end_with_a_killed_supervisor_and_its_socket_is_taken_over(tmp_path, origin):
    path = Path(f"/tmp/sandbox-gateway-test-{os.urandom(6).hex()}.sock")
    first = serve(tmp_path, origin, socket=path)
    second = cli("serve", "--policy", first.policy, "--socket", path)
    first.process.kill()
    first.process.wait()
    assert second.returncode == 2 and "in use" in second.stderr
    until(lambda: refuses_connections(first.port))
    assert path.exists()
    with serve(tmp_path, origin, socket=path) as gateway:
        assert gateway.address == str(path)


def test_requests_are_refused_while_the_log_cannot_be_written(tmp_path, origin):
    def status():
        return gateway.request("GET", origin.url("/ok")).status

    with serve(tmp_path, origin, admin="127.0.0.1:0") as gateway:
        assert status() == 200
        worker, unlimited = gateway.children()[0], resource.RLIM_INFINITY
        resource.prlimit(worker, resource.RLIMIT_FSIZE, (gateway.log.stat().st_size + 9, unlimited))
        until(lambda: status() == 503)
        passed = len(origin.seen)
        refused = gateway.request("GET", origin.url("/ok"))
        assert refused.status == 503 and b"audit log" in refused.body
        assert len(origin.seen) == passed
        until(lambda: admin(gateway, "/healthz") == (503, "the audit log cannot be written\n"))
        resource.prlimit(worker, resource.RLIMIT_FSIZE, (unlimited, unlimited))
        until(lambda: status() == 200)
    assert len(gateway.events(kind="request", decision="allow")) == len(origin.seen)
    assert not verify(gateway.log).faults


def test_a_deleted_log_counts_as_one_that_cannot_be_written(tmp_path, origin):
    with serve(tmp_path, origin) as gateway:
        assert gateway.request("GET", origin.url("/ok")).status == 200
        gateway.log.unlink()
        until(lambda: b"it was deleted" in gateway.request("GET", origin.url("/ok")).body)
    assert gateway.process.returncode == 1 and "incomplete" in gateway.stderr


def test_the_gateway_never_dials_its_own_listeners(tmp_path):
    # Ports must be known before the policy is written, so this takes a network of its own.
    script = """if True:
        import sys
        from pyroute2 import IPRoute
        from support.gateway import Gateway, policy
        from support.origin import Origin
        with IPRoute() as links:
            links.link("set", index=1, state="up")
        with Origin(sys.argv[1], ["self.test"], tls=False) as origin:
            urls = [f"http://{host}:{port}/healthz" for host in ("self.test", "127.0.0.1")
                    for port in (origin.port, 3128, 9090)]
            text = policy([f"GET {url} -> allow" for url in urls])
            with Gateway(sys.argv[1], text, env=origin.env,
                         listen="127.0.0.1:3128", admin="127.0.0.1:9090") as gateway:
                print([gateway.request("GET", url).status for url in urls])
    """
    command = ["unshare", "-rn", sys.executable, "-c", script, tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert json.loads(done.stdout or "0") == [200, 403, 403] * 2, done.stderr


def test_a_listen_client_gets_no_key_and_cannot_cut_off_the_others(tmp_path, origin):
    credential = {"env": "TEST_TOKEN", "for": origin.url("/ok")}
    text = policy(
        [f"GET {origin.url('/ok')} -> allow"],
        network={"credentials": [credential]},
        on_violation="quarantine",
    )
    with Gateway(tmp_path, text, env=origin.env | {"TEST_TOKEN": "the-real-secret"}) as gateway:
        assert gateway.request("GET", origin.url("/no")).status == 403
        assert gateway.request("GET", origin.url("/ok")).status == 200
    assert "the-real-secret" not in str(origin.seen[0].headers)
    assert "on-violation does not apply" in gateway.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--listen 3128", "not HOST:PORT"),
        ("--listen 127.0.0.1:{port} --workers 2", "already in use"),
        ("--workers 0", "from 1 to"),
        ("--audit-log /dev/full", "audit log cannot be written"),
        ("--remote 127.0.0.1:0", "go together"),
        ("--remote 127.0.0.1:0 --ca-dir ca --client-ca p.yaml", "holds no certificate"),
        ("--socket p.yaml", "cannot listen"),
    ],
)
def test_a_bad_start_says_why_and_leaves_nothing(tmp_path_factory, flags, cause):
    tmp_path = tmp_path_factory.mktemp("s")  # Short enough to hold the socket.
    (tmp_path / "p.yaml").write_text(policy())
    env = os.environ | {"XDG_RUNTIME_DIR": str(tmp_path)}
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        words = flags.format(port=taken.getsockname()[1]).split()
        done = cli("serve", "--policy", "p.yaml", *words, cwd=tmp_path, env=env)
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr and "Traceback" not in done.stderr
    assert set(os.listdir(tmp_path)) - {"ca"} == {"p.yaml"}


def test_a_long_temporary_folder_does_not_stop_the_start(tmp_path):
    (deep := tmp_path / ("x" * 100)).mkdir()
    env = {"XDG_RUNTIME_DIR": str(deep), "TMPDIR": str(deep)}
    with Gateway(tmp_path, policy(), env=env) as gateway:
        assert stat.S_ISSOCK(os.stat(gateway.address).st_mode)


@pytest.mark.parametrize("kind", ["pipe", "socket"])
def test_a_log_on_stdout_verifies_once_other_lines_are_filtered_out(kind, tmp_path):
    (tmp_path / "p.yaml").write_text(policy())
    ends = os.pipe() if kind == "pipe" else [end.detach() for end in socket.socketpair()]
    flags = ["--policy=p.yaml", "--audit-log=/dev/stdout", "--listen=127.0.0.1:0", "--workers=2"]
    options = {"cwd": tmp_path, "stdout": ends[1], "stderr": ends[1]}
    with subprocess.Popen([COMMAND, "serve", *flags], **options) as server, open(ends[0]) as out:
        os.close(ends[1])
        try:
            text = ""
            while "gateway.sock" not in text:
                text += (line := out.readline())
                assert line, text
            port = int(re.search(r"proxy on \S+:(\d+)", text)[1])
            for _ in range(20):
                assert request_through(port, None, "GET", "http://a.example.com/").status == 403
        finally:
            server.terminate()
        text += out.read()
    closing, log = re.search(r"closed with hash (\w+)", text)[1], tmp_path / "log"
    lines = [line for line in text.splitlines(keepends=True) if line.startswith('{"v":')]
    done = cli("audit", "verify", "/dev/stdin", "--hash", closing, input="".join(lines))
    assert done.returncode == 0 and "verified: 24 events" in done.stdout, done.stdout
    log.write_text("".join(lines[:5] + lines[6:]))
    assert cli("audit", "verify", log).returncode == 1


def test_a_key_is_scrubbed_for_clients_that_get_none(tmp_path, origin):
    origin.handler = lambda seen: (200, {}, b"last seen: the-real-secret")
    network = {"credentials": [{"env": "TEST_TOKEN", "for": origin.url("/")}]}
    text = policy([f"GET {origin.url('/')} -> allow"], network=network)
    with Gateway(tmp_path, text, env=origin.env | {"TEST_TOKEN": "the-real-secret"}) as gateway:
        assert gateway.request("GET", origin.url("/")).body == b"last seen: " + b"*" * 15
    assert "authorization" not in origin.seen[0].headers
