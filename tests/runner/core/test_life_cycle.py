"""What `sandbox-run` and `Sandbox` share, from the first notice to the kept log."""

import json

import pytest

from sandbox_runner import AsyncSandbox, SandboxEnded
from support.backends import StandIn
from support.sandbox import SANDBOX_GATEWAY, policy_of


def refused_once(user, script, policy, env, why):
    """The run goes on under `quarantine`, and everything that tells of it has the one refusal."""
    path, policy = user.base / "result.json", {**policy, "on-violation": "quarantine"}
    done = user.sh(script, policy=policy, env=env, flags=["--result-json", path], log=False)
    result = json.loads(path.read_text())
    assert (result["reason"], result["refused"]) == ("exited", 1), done.stderr
    [line] = [x for x in done.stderr.splitlines() if x.startswith("sandbox-run: refused: ")]
    assert why in line
    assert "refused 1 action" in done.stderr and "failed" not in done.stderr
    log = result["audit_log"]
    [line] = user.host(SANDBOX_GATEWAY, "audit", "show", log, "--refused").stdout.splitlines()
    assert "refused: " in line and why in line
    assert '<dd class="refused">1<' in user.host(SANDBOX_GATEWAY, "audit", "report", log).stdout
    suggested = user.host(SANDBOX_GATEWAY, "policy", "suggest", log, "--refused")
    assert "Suggested 0 rules" in suggested.stderr and why in suggested.stderr


def test_a_spent_budget_is_a_refusal_like_any_other(user):
    with StandIn(user.base / "backend") as backend:
        url, body = backend.call("openai", {"messages": [{"role": "user", "content": "hi"}]})
        call = f"curl -s -H 'content-type: application/json' -d '{json.dumps(body)}' {url}"
        policy = {
            "network": {"private": ["127.0.0.0/8"]},
            "inference": {"backends": [backend.entry("openai")], "budget": {"requests": 1}},
        }
        refused_once(user, f"{call}; {call}", policy, backend.env, "is spent")
    assert len(backend.seen) == 1


def test_a_request_that_is_not_approved_is_a_refusal_like_any_other(user, origin):
    network = {
        "rules": [f"GET {origin.url()} -> ask"],
        "private": ["127.0.0.0/8"],
        "limits": {"ask": "1s"},
    }
    script = f"curl -s {origin.url('/x')}"
    refused_once(user, script, {"network": network}, origin.env, "nobody approved")
    assert origin.seen == []


def test_after_a_clean_rebuild_the_result_names_the_log_of_the_refusal(user, origin):
    origin.handler = lambda _: (200, {}, str(len(origin.seen)).encode())
    network = {"rules": [f"GET {origin.url()} -> allow"], "private": ["127.0.0.0/8"]}
    path = user.base / "result.json"
    user.sh(
        f"test $(curl -s {origin.url('/')}) = 2 || unshare -U true",
        policy={"network": network, "on-violation": "rebuild"},
        env=origin.env,
        flags=["--result-json", path],
        log=False,
    )
    result = json.loads(path.read_text())
    assert (result["exit_code"], result["rebuilds"], result["refused"]) == (0, 1, 1)
    check = ("audit", "verify", result["audit_log"], "--hash", result["audit_hash"])
    assert user.host(SANDBOX_GATEWAY, *check).returncode == 0


def test_a_rebuilt_sandbox_repeats_no_notice_and_keeps_its_deadline(make, caplog):
    policy = {"filesystem": {"write": [".", "../missing"]}, "on-violation": "rebuild"}
    with make(policy) as sandbox:
        first = sandbox._supervisor.monitor
        with pytest.raises(SandboxEnded):
            sandbox.run(["unshare", "-U", "true"])
        assert sandbox.run(["true"]).returncode == 0
        second = sandbox._supervisor.monitor
    assert first is not second and first._deadline == second._deadline
    assert caplog.text.count("missing does not exist") == 1
    assert "rebuilding (1 of 3)" in caplog.text


async def test_an_async_sandbox_takes_a_sandboxs_arguments_or_a_sandbox(make, user):
    direct = AsyncSandbox(policy_of(), workdir=user.work, copy_on_write=True)
    for unopened, kept in ((direct, False), (AsyncSandbox(make()), True)):
        async with unopened as sandbox:
            assert (await sandbox.run(["touch", "made"])).returncode == 0
        assert (user.work / "made").exists() is kept
        assert len(sandbox.audit_hash) == 64
    assert list(user.tmp.glob("*/*")) == []
    with pytest.raises(TypeError, match="workdir"):
        AsyncSandbox(make(), workdir=user.work)
