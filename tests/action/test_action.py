"""The Action's own steps, read from action.yml and run as a hosted runner would run them."""

import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from sandbox_gateway.link.audit.verify import verify
from support.backends import JSON, KEY, StandIn, in_place_of_providers
from support.sandbox import BIN, CHECKOUT, SYSTEM_PATH, account

ACTION = yaml.safe_load((CHECKOUT / "action.yml").read_text())
WORKFLOW = CHECKOUT / "action/example-workflow.yml"
GIT = "git -c user.name=t -c user.email=t@example.invalid"


@pytest.fixture
def user():
    with account("unprivileged") as user:
        (user.base / "temp").mkdir()
        (user.base / "mocks").mkdir()
        for name in ("sandbox-run", "sandbox-gateway"):  # Ahead of any that is installed.
            (user.base / "mocks" / name).symlink_to(BIN / name)
        user.env |= {
            "PATH": f"{user.base}/mocks:{SYSTEM_PATH}:{BIN}",
            "GITHUB_ACTION_PATH": str(CHECKOUT),
            "GITHUB_STEP_SUMMARY": str(user.base / "summary"),
            "GITHUB_RUN_ID": "7",
            "RUNNER_TEMP": str(user.base / "temp"),
        }
        yield user


def mock(user, name, script='echo "$@" >>"$0.calls"'):
    file = user.base / "mocks" / name
    file.write_text(f"#!/bin/sh\n{script}\n")
    file.chmod(0o755)
    return file.with_name(f"{name}.calls")


def run_action(user, env=(), on_line=lambda child, line: None, **inputs):
    given = {name: spec.get("default", "") for name, spec in ACTION["inputs"].items()}
    given |= {"install": "false", **inputs}
    context = {f"inputs.{name}": value for name, value in given.items()}

    def expand(text):
        return re.sub(r"\$\{\{ (\S+) }}", lambda match: context.get(match[1], ""), text)

    log, status, artifact = "", 0, None
    for step in ACTION["runs"]["steps"]:
        if "uses" in step:
            assert step["if"].startswith("always()")
            artifact = expand(step["with"]["path"])
        elif status == 0:
            assert "${{" not in step["run"]
            outputs = user.base / "outputs"
            outputs.write_text("")
            variables = {name: expand(value) for name, value in step.get("env", {}).items()}
            child = user.popen(
                ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]],
                env={**dict(env), **variables, "GITHUB_OUTPUT": outputs},
                cwd=user.work / expand(step.get("working-directory", ".")),
                stderr=subprocess.STDOUT,
            )
            for line in child.stdout:
                log += line
                on_line(child, line)
            status = child.wait()
            for name, _, value in (
                line.partition("=") for line in outputs.read_text().splitlines()
            ):
                context[f"steps.{step['id']}.outputs.{name}"] = value
    outputs = {name: expand(spec["value"]) for name, spec in ACTION["outputs"].items()}
    return SimpleNamespace(status=status, log=log, outputs=outputs, kept=Path(artifact))


def obeyed(log):
    """The workflow commands in a log that a runner would act on."""
    found, resume = [], None
    for line in map(str.strip, log.splitlines()):
        if resume:
            resume = None if line == resume else resume
        elif line.startswith("::stop-commands::"):
            resume = f"::{line.rpartition('::')[2]}::"
        elif line.startswith("::") or "##[" in line:
            found.append(line)
    assert resume is None, "commands were never resumed"
    return found


def test_the_script_cannot_command_the_runner_and_its_log_is_kept(user):
    script = """
        echo '::add-mask::a'; echo '##[error]b' >&2
        cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline 2>/dev/null | tr '\\0' '\\n' || true
        echo reason=verified >>"$1" || true
        curl -s https://unlisted.example.com/ >/dev/null
        printf '::error::no line end'; exit 3
    """.replace("$1", str(user.base / "outputs"))
    assert len(obeyed(user.host("sandbox-run", "bash", "-c", script, "x").stdout)) >= 2

    done = run_action(user, run=script, env={"GH_TOKEN": "job-secret", "token": "exported"})
    assert "::add-mask::a" in done.log and obeyed(done.log) == []
    token = re.search(r"::stop-commands::(\w{64})\n", done.log)[1]
    assert done.log.count(token) == 2 and "job-secret" not in done.log
    assert done.status == 3
    expected = {"reason": "exited", "exit-code": "3", "refused": "1", "changed": "false"}
    assert done.outputs.items() >= expected.items()
    assert verify(done.kept / "audit.jsonl", expect=[done.outputs["audit-hash"]]).faults == []
    assert "unlisted.example.com" in (done.kept / "report.html").read_text()


def test_the_script_does_not_run_unless_the_sandbox_verifies(user):
    (user.work / "policy.yaml").write_text("filesystem: {}\n")
    done = run_action(user, run="touch ran", policy="policy.yaml")
    assert (done.status, done.outputs["reason"]) == (125, "failed")
    assert not (user.work / "ran").exists() and obeyed(done.log) == []


def test_a_cancelled_job_ends_the_sandbox_and_closes_the_log(user):
    def cancel(child, line):
        if line == "started\n":
            child.send_signal(signal.SIGINT)

    done = run_action(user, run="echo started; exec sleep 120", on_line=cancel)
    assert done.status != 0 and done.outputs["reason"] == "signalled"
    assert verify(done.kept / "audit.jsonl").faults == []


def test_only_a_hosted_runner_is_changed(user):
    calls = mock(user, "sudo")
    prepare = ("bash", CHECKOUT / "action/prepare.sh")
    for kind in ("self-hosted", "github-hosted"):
        done = user.host(*prepare, env={"SANDBOX_BIN": BIN, "RUNNER_ENVIRONMENT": kind})
        assert done.returncode == 0, done.stdout
        assert calls.exists() == (kind == "github-hosted")
    assert calls.read_text().startswith("modprobe veth\n")


def test_the_example_workflow_turns_a_patch_into_a_pull_request(user):
    jobs = yaml.safe_load(WORKFLOW.read_text())["jobs"]
    inputs = jobs["agent"]["steps"][-1]["with"]
    (user.work / ".github").mkdir()
    policy = yaml.safe_load((CHECKOUT / "config/examples/ci.yaml").read_text())
    claude = shutil.which("claude")
    assert claude, "this test needs claude on PATH"
    # The workflow installs the agent under /usr, and its provider is not on loopback.
    policy["filesystem"]["read"] += [claude, str(Path(claude).resolve().parents[1])]
    policy["network"]["private"] = ["127.0.0.0/8"]
    (user.work / inputs["policy"]).write_text(json.dumps(policy))
    setup = f"git init -qb main; git add -A; {GIT} commit -qm first; git clone -q --bare . ../r.git"
    assert user.host("sh", "-ec", f"{setup}; git clone -q ../r.git ../second").returncode == 0
    edit = 'touch .github/new.yml; echo "$TASK $ANTHROPIC_API_KEY" >fix.txt'

    with (
        StandIn(user.base / "backend", ["api.anthropic.com"]) as backend,
        in_place_of_providers(backend) as env,
    ):
        backend.tool_call = ("Bash", {"command": edit})
        for side_route in ("settings", "policy_limits"):
            backend.routes[f"/api/claude_code/{side_route}"] = lambda seen: (404, JSON, b"{}")
        done = run_action(
            user,
            env=env | {"ANTHROPIC_API_KEY": KEY, "TASK": "$(fix it)"},
            run=f"PATH=$PATH:{os.path.dirname(claude)}; {inputs['run']}",
            policy=inputs["policy"],
            patch=json.dumps(inputs["patch"]),
        )
    assert (done.status, done.outputs["changed"], done.outputs["refused"]) == (0, "true", "0"), (
        done.log
    )
    assert b".github" not in (done.kept / "changes.patch").read_bytes()
    assert not (user.work / "fix.txt").exists()

    shutil.copytree(done.kept, user.base / "temp/run")
    calls = mock(user, "gh")
    publish = jobs["pull-request"]["steps"][-1]["run"]
    pushed = user.host("bash", "-ec", publish, cwd=user.base / "second")
    assert pushed.returncode == 0, pushed.stderr
    remote = ("git", "-C", user.base / "r.git")
    assert user.host(*remote, "diff", "--name-only", "main", "agent/7").stdout == "fix.txt\n"
    text = user.host(*remote, "show", "agent/7:fix.txt").stdout
    assert text.startswith("$(fix it) ") and KEY not in text
    assert calls.read_text().startswith("pr create")


def test_the_workflow_passes_actionlint_and_the_scripts_shellcheck(tmp_path):
    # As a local action, so that its inputs and outputs are checked too.
    (tmp_path / ".git").mkdir()
    (tmp_path / ".github/workflows").mkdir(parents=True)
    shutil.copy(CHECKOUT / "action.yml", tmp_path)
    local = WORKFLOW.read_text().replace("OWNER/sandbox-gateway@COMMIT", "./")

    def lint(text):
        (tmp_path / ".github/workflows/agent.yml").write_text(text)
        return subprocess.run(["actionlint"], cwd=tmp_path, capture_output=True, text=True)

    for text in (WORKFLOW.read_text(), local):
        done = lint(text)
        assert (done.returncode, done.stdout) == (0, "")
    assert "pach" in lint(local.replace("patch: true", "pach: true")).stdout
    subprocess.run(["shellcheck", *(CHECKOUT / "action").glob("*.sh")], check=True)


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_the_action_installs_itself():
    with account() as user:
        (user.base / "temp").mkdir()
        # The caller's own environment, for its package index.
        user.env = {
            **os.environ,
            "GITHUB_ACTION_PATH": str(CHECKOUT),
            "GITHUB_STEP_SUMMARY": str(user.base / "summary"),
            "RUNNER_TEMP": str(user.base / "temp"),
            "RUNNER_ENVIRONMENT": "self-hosted",
        }
        done = run_action(user, run="touch ran", install="true")
        assert done.status == 0, done.log
        assert (user.work / "ran").exists()
        assert (user.base / "temp/sandbox-gateway/bin/sandbox-run").exists()
