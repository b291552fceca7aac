"""What users stored with the first release, and its own `sandbox-run`, still work.

Commit 7616e60 wrote everything in v1/ but the two policies, which it read. The CA there signs
nothing outside these tests.
"""

import json
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import entry_points
from pathlib import Path

import pytest

import sandbox_policy
import sandbox_runner
from sandbox_policy.errors import PolicyError
from sandbox_policy.sealed import from_json, to_json
from support.gateway import Gateway, cli, policy
from support.origin import Origin
from support.sandbox import CHECKOUT, SANDBOX_RUN, account

COMMIT = "7616e60"
V1 = Path(__file__).with_name("v1")
RESULT = json.loads((V1 / "result.json").read_text())
WORKDIR = "/usr/share"  # A seal and a home's name hold the working directory, so it must exist.


@pytest.fixture
def user():
    with account() as user:
        yield user


@pytest.fixture
def origin(user):
    with Origin(user.base / "origin") as origin:
        yield origin


def test_a_policy_seals_to_the_same_bytes():
    loaded = sandbox_policy.load_policy(V1 / "policy.yaml", workdir=WORKDIR)
    stored = (V1 / "sealed.json").read_text()
    assert to_json(loaded) == stored
    assert from_json(stored) == loaded._replace(source=None)


def test_a_log_verifies_and_every_reader_opens_it(tmp_path):
    log = V1 / "audit.jsonl"
    verified = cli("audit", "verify", log, "--hash", RESULT["audit_hash"])
    assert verified.returncode == 0, verified.stderr
    shown = [line for line in log.read_text().splitlines() if '"probe":true' not in line]
    assert len(cli("audit", "show", log).stdout.splitlines()) == len(shown) > 0
    assert "api.example.com" in cli("audit", "report", log).stdout
    assert "GET api.example.com/v1" in cli("policy", "suggest", log).stdout


def test_a_log_can_be_continued(user):
    shutil.copy(V1 / "audit.jsonl", user.log)
    assert user.run("true").returncode == 0
    assert cli("audit", "verify", user.log, "--hash", RESULT["audit_hash"]).returncode == 0


def test_evidence_is_intact_until_it_is_edited(user):
    evidence = shutil.copytree(V1 / "evidence", user.base / "evidence")
    checked = user.host(SANDBOX_RUN, "--check-evidence", evidence)
    assert checked.returncode == 0, checked.stderr
    assert re.search(r"manifest (\w{64})", RESULT["message"])[1] in checked.stdout
    (evidence / "files/0").write_text("edited")
    assert user.host(SANDBOX_RUN, "--check-evidence", evidence).returncode == 1


def test_a_result_file_keeps_every_field_and_its_meaning(user):
    path = user.base / "result.json"
    user.sh(
        "curl -s https://api.example.com/v1; sleep 60",
        policy={"on-violation": "quarantine"},
        flags=["--result-json", path],
    )
    now = json.loads(path.read_text())
    assert {name: type(now[name]) for name in RESULT} == {n: type(v) for n, v in RESULT.items()}
    same = ("v", "reason", "exit_code", "refused", "limits", "rebuilds", "gateway_lost")
    assert [now[name] for name in same] == [RESULT[name] for name in same]


def test_a_ca_still_signs(user, origin):
    folder = shutil.copytree(V1 / "ca", user.base / "ca")
    (folder / "ca.key").chmod(0o600)  # git keeps no modes.
    rules = policy([f"GET {origin.url()} -> allow"])
    with Gateway(user.base / "gateway", rules, env=origin.env, ca_dir=folder) as gateway:
        gateway.ca_file = V1 / "ca/ca.pem"
        assert gateway.request("GET", origin.url("/a")).status == 200


def test_a_home_is_found_again(user):
    state = user.home / ".local/state/sandbox-gateway"
    assert user.sh("cat ~/note", policy=V1 / "home.yaml", cwd=WORKDIR).returncode == 1
    shutil.copytree(V1 / "state", state, dirs_exist_ok=True)
    done = user.sh("cat ~/note", policy=V1 / "home.yaml", cwd=WORKDIR)
    assert done.stdout == "kept by the first release\n", done.stderr


def test_its_sandbox_run_links_to_this_gateway(user, origin):
    prefix = user.base / "first"
    venv.create(prefix, symlinks=True)
    archive = subprocess.run(["git", "archive", COMMIT], cwd=CHECKOUT, capture_output=True)
    assert archive.returncode == 0, "this test needs the history: run `git fetch --unshallow`"
    subprocess.run(["tar", "x", "-C", prefix], input=archive.stdout, check=True)
    paths = [prefix / part for part in ("runner", "gateway", "certs", "config")]
    (site,) = prefix.glob("lib/python*/site-packages")
    (site / "first.pth").write_text("\n".join(map(str, [*paths, sysconfig.get_path("purelib")])))

    rules = [f"GET {origin.url('/a')} -> allow"]
    fetch = "curl -s -o /dev/null -w '%{http_code} '"
    script = f"{fetch} {origin.url('/a')}; {fetch} {origin.url('/b')}"
    first = "import sandbox_runner.invocation; from sandbox_runner.cli import main; main()"
    with Gateway(user.base / "gateway", policy(rules), env=origin.env) as gateway:
        own = {"network": {"rules": rules, "private": ["127.0.0.0/8"]}}
        argv = user.command("sh", "-c", script, policy=own, flags=["--gateway", gateway.address])
        done = user.host(prefix / "bin/python", "-I", "-c", first, *argv[1:])
    assert (done.returncode, done.stdout) == (0, "200 403 "), done.stderr
    assert f"refused: GET {origin.url('/b')}" in done.stderr
    assert cli("audit", "verify", user.log).returncode == 0


def test_its_public_names_remain():
    exported = {
        sandbox_runner: "AsyncSandbox Result Sandbox SandboxEnded SandboxError Snapshot",
        sandbox_policy: "Decider Policy PolicyError load_policy parse_policy policy_from_dict",
    }
    for package, names in exported.items():
        assert [getattr(package, name).__name__ for name in names.split()] == names.split()
    assert sandbox_policy.PolicyError is PolicyError
    (entry,) = entry_points(group="inspect_ai", name="sandbox_runner")
    assert entry.value == "sandbox_runner.inspect_provider"
    shown = subprocess.check_output([sys.executable, "-m", "sandbox_gateway", "--version"])
    assert shown.startswith(b"sandbox-gateway ")
