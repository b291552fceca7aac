"""A log's way to a SIEM: what a start says, rotation, signatures, OCSF and OTLP."""

import gzip
import hashlib
import http.server
import json
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import get_args

import jsonschema
import pytest
from ocsf_json_schema import OcsfJsonSchemaEmbedded, get_ocsf_schema
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from sandbox_gateway.link.audit.reader import read_events
from sandbox_gateway.link.events import Kind
from sandbox_policy.builtin import builtin_policy
from sandbox_policy.release import __version__
from sandbox_policy.sealed import Process, to_json
from sandbox_runner import Sandbox
from sandbox_runner.run.opening import opening
from sandbox_tools.reports import ocsf
from support.authoring import allowed, refused, write_log
from support.gateway import COMMAND, Gateway, cli, policy, until
from support.origin import Origin
from support.sandbox import account, policy_of


def key_pair(folder, name="audit"):
    private, public = folder / f"{name}.key", folder / f"{name}.pub"
    subprocess.run(["openssl", "genpkey", "-algorithm", "ed25519", "-out", private], check=True)
    subprocess.run(["openssl", "pkey", "-in", private, "-pubout", "-out", public], check=True)
    return private, public


@pytest.fixture(scope="module")
def run():
    with account() as user:
        key, _ = key_pair(user.work)
        script = "cat audit.key; curl -s https://no.test/; getent hosts no.test; unshare -U; exit 7"
        env = {"MY_TOKEN": "made-up-token-4711"}
        command = "sh", "-c", script, "--header=made-up-token-4711"
        user.done = user.run(*command, flags=["--audit-key", key], env=env)
        yield user


def test_a_runs_start_says_who_ran_what_and_its_end_how_that_went(run):
    start, end = (next(e for e in run.events() if e["kind"] == kind) for kind in ("start", "end"))
    assert (start["uid"], start["workdir"], start["version"]) == (
        run.uid,
        str(run.work),
        __version__,
    )
    assert start["user"] and start["hostname"]
    assert start["command"][::3] == ["sh", "--header=[withheld]"]
    assert hashlib.sha256(start["sealed"].encode()).hexdigest() == start["policy"]
    assert (end["reason"], end["status"]) == ("finished", 7)


def test_a_policy_longer_than_a_line_is_logged_whole():
    large = builtin_policy()._replace(process=Process(values=(("A", "x" * 2_500_000),)))
    events = list(opening(large, ["x" * 100_000]))
    assert [event["kind"] for event in events] == ["start", "seal", "seal"]
    assert "".join(event["sealed"] for event in events) == to_json(large)
    assert events[0]["truncated"]


def test_only_the_key_that_the_command_cannot_read_vouches_for_a_log(run, tmp_path):
    def verify(log, key):
        return cli("audit", "verify", log, *(["--key", key] if key else [])).returncode

    assert (
        "PRIVATE" not in run.done.stdout
        and "PRIVATE" in run.run("cat", "audit.key", log=False).stdout
    )
    assert verify(run.log, ours := run.work / "audit.pub") == 0
    assert verify(run.log, key_pair(tmp_path)[1]) == 1
    forged = tmp_path / "forged"
    forged.write_bytes(run.log.read_bytes())
    assert run.run("true", log=False, flags=["--audit-log", forged]).returncode == 0
    assert (verify(forged, None), verify(forged, ours)) == (0, 1)
    assert verify(run.log, run.work / "audit.key") == 2


def test_the_api_signs_too_and_a_bad_key_stops_the_start(tmp_path):
    key, public = key_pair(tmp_path)
    files = {"filesystem": {"write": []}}
    with Sandbox(policy_of(files), audit_log=tmp_path / "log", audit_key=key):
        pass
    assert cli("audit", "verify", tmp_path / "log", "--key", public).returncode == 0
    with account() as user:
        done = user.run("echo", "ran", flags=["--audit-key", user.work / "none"])
    assert (done.returncode, done.stdout) == (125, "") and "openssl genpkey" in done.stderr


def test_events_of_every_kind_validate_against_ocsf(run, tmp_path):
    sized = {"sent": 5, "received": 6, "ms": 7, "address": "192.0.2.1", "status": 200}
    events = [allowed(f"{verb} https://a.test:8443/x", **sized) for verb in ("GET", "PATCH", "WS")]
    base = {"domain": "network", "decision": "deny", "reason": "why"}
    for more in ({}, {"host": "a.test", "port": 22}, {"path": "/a/b"}, {"domain": "process"}):
        events += [base | more | {"kind": kind} for kind in get_args(Kind)]
    write_log(tmp_path / "log", [*events, refused("POST https://b.test/")])
    done = cli("audit", "export", run.log, tmp_path / "log", "--format", "ocsf", "--probes")
    records = list(map(json.loads, done.stdout.splitlines()))
    assert len(records) == len(run.events()) + len(list(read_events(tmp_path / "log")))

    schema = get_ocsf_schema(version=ocsf.VERSION)
    names = {each["uid"]: name for name, each in schema["classes"].items()}
    checks = {
        uid: jsonschema.Draft202012Validator(
            OcsfJsonSchemaEmbedded(schema).get_class_schema(names[uid], ocsf.PROFILES)
        )
        for uid in {record["class_uid"] for record in records}
    }
    assert len(checks) == 6
    for record in records:
        checks[record["class_uid"]].validate(record)
    (call,) = [
        r
        for r in records
        if r["metadata"]["event_code"] == "syscall" and "user" in r["actor"] and r["is_alert"]
    ]
    assert (call["action_id"], call["unmapped"]["syscall"]) == (2, "unshare")
    assert not checks[call["class_uid"]].is_valid(call | {"activity_id": 77})


class Receiver(http.server.ThreadingHTTPServer):
    """An OTLP collector that takes nothing until `open` is set, and then fails once."""

    def __init__(self):
        self.bodies, self.open, self.called = [], threading.Event(), threading.Event()
        answers = [400]

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(handler):
                data = handler.rfile.read(int(handler.headers["content-length"]))
                self.called.set()
                self.open.wait(60)
                status = answers.pop() if answers else 200 if handler.path == "/v1/logs" else 404
                for logs in (
                    ExportLogsServiceRequest.FromString(data).resource_logs if status == 200 else ()
                ):
                    records = [record for scope in logs.scope_logs for record in scope.log_records]
                    self.bodies += [json.loads(record.body.string_value) for record in records]
                handler.send_response(status)
                handler.send_header("content-length", "0")
                handler.end_headers()

        super().__init__(("127.0.0.1", 0), Handler)
        threading.Thread(target=self.serve_forever, daemon=True).start()


def test_a_log_rotates_under_load_and_a_stalled_collector_still_gets_every_event(tmp_path):
    key, public = key_pair(tmp_path)
    stop, log = threading.Event(), tmp_path / "gateway.jsonl"

    def load():
        count = 0
        while not stop.is_set():
            assert gateway.request("GET", origin.url("/x")).status == 200
            count += 1
        return count

    def rotate(number):
        until(lambda: len(gateway.events(kind="request")) > 10)
        old = log.rename(f"{log}.{number}")
        gateway.process.send_signal(signal.SIGHUP)
        until(lambda: log.exists() and log.read_text().count('"previous"') == 3)
        if number % 2:
            old.with_name(f"{old.name}.gz").write_bytes(gzip.compress(old.read_bytes()))
            old.unlink()

    with Origin(tmp_path / "origin") as origin, Receiver() as receiver:
        rules = policy([f"GET {origin.url()} -> allow"])
        export = [COMMAND, "audit", "export", log, "--cursor", f"{log}.cursor", "--format", "json"]
        export += ["--otlp", f"http://127.0.0.1:{receiver.server_port}"]
        with Gateway(tmp_path, rules, env=origin.env, workers=2, audit_key=key) as gateway:
            follower = subprocess.Popen(
                [*export, "--follow"], env={"OTEL_EXPORTER_OTLP_TIMEOUT": "60"}
            )
            try:
                assert receiver.called.wait(60)
                with ThreadPoolExecutor() as pool:
                    loads = [pool.submit(load) for _ in range(3)]
                    try:
                        for number in (3, 2, 1):
                            rotate(number)
                    finally:
                        stop.set()
                assert not receiver.bodies
                receiver.open.set()
                gateway.stop()
                files = sorted(
                    set(tmp_path.glob("gateway.jsonl*")) - set(tmp_path.glob("*.cursor*"))
                )
                logged = [event for file in files for event in read_events(file)]
                until(lambda: len(receiver.bodies) >= len(logged))
                cursor = tmp_path / "gateway.jsonl.cursor"
                until(
                    lambda: (
                        sum(n for _, n in json.loads(cursor.read_text())["files"].values())
                        == len(logged)
                    )
                )
            finally:
                follower.kill()
                follower.wait()
        assert subprocess.run(export, env={}).returncode == 0  # It has nothing more to send.
        receiver.shutdown()
    assert sorted(body["hash"] for body in receiver.bodies) == sorted(e["hash"] for e in logged)
    assert sum(e["kind"] == "request" for e in logged) == sum(each.result() for each in loads)

    newest, first_gz, middle, oldest_gz = files
    assert cli("audit", "verify", *files, "--key", public).returncode == 0
    assert cli("audit", "verify", middle, "--rotated").returncode == 0
    assert "--rotated" in cli("audit", "verify", middle).stdout
    gap = cli("audit", "verify", newest, first_gz, oldest_gz, "--rotated")
    assert gap.returncode == 1 and gap.stdout.startswith(f"{first_gz}:1: ")
    first_gz.write_bytes(first_gz.read_bytes()[:-20])
    assert "no whole gzip" in cli("audit", "verify", *files).stderr
