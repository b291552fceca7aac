"""Real runs under `--ceiling`, the machine's ceiling, and a base."""

import json
import os
import socket
import sys
from pathlib import Path

import pytest

from sandbox_gateway.link import shared, wire
from sandbox_policy import PolicyError, policy_from_dict
from sandbox_policy.load.loader import load_policy
from sandbox_runner import Sandbox
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import required
from sandbox_runner.host.ceilings import held
from sandbox_runner.host.files import Files
from support.backends import KEY, StandIn
from support.gateway import Gateway
from support.origin import Origin
from support.sandbox import SANDBOX_GATEWAY, policy_of

MACHINE = Path(__file__).with_name("machine.py")
STATUS = "curl -s -o /dev/null -w '%{http_code} '"
POLICY = """\
filesystem:
  read:
    - /usr
    - ~/notes
  write: [.]
network: {}
process:
  env:
    - TERM
    - AWS_KEY
inference: {}
"""


def under(user, parts=None):
    return ["--ceiling", user.write_policy(parts or {})]


@pytest.fixture
def plan(anyone, monkeypatch):
    """The files that a run in this process would get."""
    monkeypatch.setenv("HOME", str(anyone.home))
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    monkeypatch.chdir(anyone.work)

    def plan(own, above=None, **top):
        policy = load_policy(anyone.write_policy({"filesystem": own, **top}))
        ceilings = [] if above is None else [str(anyone.write_policy({"filesystem": above}))]
        files = Files(held(policy, ceilings), "")
        files.guard([], [])
        files.close()
        return files

    return plan


def test_what_it_hides_stays_hidden_and_what_it_only_reads_is_read_only(user):
    (user.work / "deploy").mkdir()
    (user.work / ".env").write_text("secret\n")
    script = "cat .env; touch deploy/x && echo wrote; touch y && echo ok; echo $TERM"
    ceiling = under(user, {"filesystem": {"read": ["/usr", "deploy"], "absent": ["**/.env"]}})
    assert user.sh(script, flags=ceiling).stdout.split() == ["ok"]
    assert user.sh(script).stdout.split() == ["secret", "wrote", "ok", "xterm"]


@pytest.mark.parametrize(
    ("above", "line", "said"),
    [
        ({}, 10, "process.env: the host's AWS_KEY is beyond the ceiling"),
        ({"process": {"env": ["TERM", "AWS_KEY"]}}, 4, "/home/notes is beyond the ceiling"),
    ],
)
def test_a_grant_beyond_it_stops_the_run_with_its_line(anyone, above, line, said):
    (anyone.home / "notes").mkdir()
    policy = anyone.write_policy(POLICY)
    flags = under(anyone, {"process": {"env": ["TERM"]}} | above)
    done = anyone.run("touch", "ran", policy=policy, flags=flags)
    assert (done.returncode, (anyone.work / "ran").exists()) == (125, False)
    assert f"{policy}:{line}: " in done.stderr and said in done.stderr, done.stderr


@pytest.mark.parametrize(
    ("own", "above", "said"),
    [
        ({"write": [".", ".github"]}, {}, "may run or trust"),
        ({"read": ["/usr", "~/in"]}, {"read": ["/usr", "~/in"]}, "that is, .*/out"),
        ({"read": ["/usr", "../out"]}, {"read": ["/usr", "link"]}, "reading .*/out"),
        ({"read": ["/usr", "a/.env"]}, {"absent": ["**/.env"]}, "hidden"),
        ({"mounts": [{"from": "../out", "at": "/x"}]}, {}, "mounts: reading"),
        ({"mounts": [{"from": "a/.env", "at": "/x"}]}, {"absent": ["**/.env"]}, "mounts"),
        ({"rootfs": "a"}, {"absent": ["**/.env"]}, "rootfs: .* holds .*/a/.env"),
        ({"image": "../out"}, {}, "image: reading"),
        ({"image": "docker://r.test/a"}, {"image": ["docker://r.test/b*"]}, "image: docker"),
        ({"read": [], "programs": ["cat"]}, {"read": []}, "programs: cat"),
    ],
)
def test_no_other_way_leads_to_a_file(anyone, plan, own, above, said):
    for folder in (anyone.work / ".github", anyone.work / "a", anyone.base / "out"):
        folder.mkdir()
    (anyone.work / "a/.env").touch()
    (anyone.work / "link").symlink_to("../out")
    (anyone.home / "in").symlink_to("../out")
    if os.geteuid() == 0:
        os.lchown(anyone.home / "in", 54321, 54321)
    plan(own)
    with pytest.raises(PolicyError, match=said):
        plan(own, above)
    if "~/in" not in own.get("read", ()):
        plan(own, own)


def test_a_dot_is_never_the_home_nor_what_a_policy_says(anyone, plan, monkeypatch):
    (inner := anyone.work / "inner").mkdir()
    monkeypatch.chdir(inner)
    with pytest.raises(PolicyError, match="beyond the ceiling"):
        plan({}, {}, project=str(anyone.work))
    (anyone.work / ".git").mkdir()
    assert plan({}, {}, project=str(anyone.work)).grants.writable(str(anyone.work))
    monkeypatch.chdir(anyone.home)
    assert plan({}).grants.writable(str(anyone.home))
    with pytest.raises(PolicyError, match="beyond the ceiling"):
        plan({}, {})


@pytest.mark.long
def test_a_worktree_and_a_workspace_have_their_repository(anyone):
    git = "git -c user.name=a -c user.email=a@example.com"
    made = f"git init -q . && mkdir sub && touch sub/a && git add . && {git} commit -qm a"
    assert anyone.host("sh", "-c", f"{made} && git worktree add -q ../tree").returncode == 0
    commit, policy = f"{git} commit -qm b --allow-empty", {"project": str(anyone.work)}
    done = anyone.sh(commit, policy=policy, flags=under(anyone), cwd=anyone.base / "tree")
    assert done.returncode == 0, done.stderr
    done = anyone.sh(commit, flags=[*under(anyone), "--workspace", "w"], cwd=anyone.work / "sub")
    assert done.returncode == 0 and "sandbox/w" in done.stderr, done.stderr


@pytest.mark.parametrize("gateway", ["embedded", pytest.param("shared", marks=pytest.mark.long)])
def test_a_request_must_pass_both_and_gets_the_key_only_in_both_scopes(anyone, gateway):
    with Origin(anyone.base) as origin:

        def network(rule, scope):
            token = {"env": "TOKEN", "for": origin.url(scope)}
            rules = [f"GET {origin.url(rule)} -> allow"]
            return {"network": {"rules": rules, "private": ["127.0.0.0/8"], "credentials": [token]}}

        own, env = network("/", "/"), origin.env | {"TOKEN": "made-up-secret"}
        urls = [origin.url(path) for path in ("/a/key", "/a/plain", "/b")]
        script = "; ".join(f"{STATUS} {url}" for url in urls)
        above = network("/a", "/a/key")
        # Neither this key nor that `ttl` is the policy's, and the policy's keys are the ones read.
        above["network"]["credentials"][0]["key"] = {"env": "TOKEN", "ttl": "1m"}
        above["network"]["credentials"].append({"env": "UNSET", "for": "other.example.com/"})
        flags = under(anyone, above)
        if gateway == "shared":
            with Gateway(anyone.base / "g", json.dumps(policy_of(own)), env=env) as served:
                done = anyone.sh(script, policy=own, flags=[*flags, "--gateway", served.address])
        else:
            done = anyone.sh(script, policy=own, flags=flags, env=env)
        assert done.stdout.split() == ["200", "403", "403"], done.stderr
        assert [it.headers["authorization"] for it in origin.seen] == ["Bearer made-up-secret"]
        assert anyone.violations()[-1]["reason"].startswith("the ceiling: ")
        assert anyone.sh(script, policy=own, env=env).stdout.split() == ["200"] * 3


@pytest.mark.long
def test_a_model_must_be_in_both_and_the_lower_budget_holds(anyone):
    with StandIn(anyone.base) as backend:

        def parts(model, requests):
            entry = backend.entry("anthropic", models=[model])
            inference = {"backends": [entry], "budget": {"requests": requests}}
            return {"inference": inference, "network": {"private": ["127.0.0.0/8"]}}

        calls = [backend.call("anthropic", model=it) for it in ("other", "claude-a", "claude-b")]
        script = "; ".join(f"{STATUS} {url} -d '{json.dumps(body)}'" for url, body in calls)
        own = {"policy": parts("*", 9), "env": backend.env}
        done = anyone.sh(script, flags=under(anyone, parts("claude-*", 1)), **own)
        statuses = done.stdout.split()
        assert statuses[:2] == ["403", "200"] and statuses[2] != "200", done.stderr
        assert KEY not in anyone.log.read_text()
        assert anyone.sh(script, **own).stdout.split() == ["200"] * 3


@pytest.mark.parametrize("knows", [False, True])
def test_a_gateway_that_knows_no_ceilings_is_refused(anyone, plan, knows):
    policy = held(policy_from_dict(policy_of(), workdir=anyone.work), [str(under(anyone)[1])])
    ours, theirs = socket.socketpair()
    with ours, theirs:
        link = shared.SharedLink(ours, "old.sock")
        link._replies["hello"] = {"private": [], **({"ceilings": True} if knows else {})}
        if knows:
            link.attach("box", policy, {})
            assert b"ceilings" in theirs.recv(1 << 16)
        else:
            with pytest.raises(wire.LinkError, match="too old to enforce"):
                link.attach("box", policy, {})


def test_the_machines_ceiling_binds_every_way_in_and_must_be_roots(anyone):
    (folder := anyone.base / "etc").mkdir(0o755)
    (file := folder / "ceiling.yaml").write_text(json.dumps(policy_of({"require": ["log"]})))
    file.chmod(0o644)
    debug = anyone.write_policy({"process": {"debug": True}})

    def on_machine(*argv):
        return anyone.host(sys.executable, MACHINE, folder, *argv)

    wide = under(anyone, {"process": {"debug": True}})
    api = f"from sandbox_runner import Sandbox; Sandbox({str(debug)!r})"
    for argv in (anyone.command("true", policy=debug, flags=wide), [sys.executable, "-c", api]):
        assert "beyond the ceiling /etc/sandbox-gateway/ceiling.yaml" in on_machine(*argv).stderr
    assert "pod cannot enforce" in on_machine(SANDBOX_GATEWAY, "kube", debug, "true").stderr
    file.chmod(0o664)
    assert "must be root's alone" in on_machine(*anyone.command("true")).stderr
    file.unlink()
    file.symlink_to("gone")
    assert "cannot be found" in on_machine(*anyone.command("true")).stderr
    assert not os.path.exists("/etc/sandbox-gateway")


def test_it_can_require_a_log(anyone):
    logs, flags = (
        anyone.home / ".local/state/sandbox-gateway/logs",
        under(anyone, {"require": "log"}),
    )
    done = anyone.run("true", flags=[*flags, "--audit-log", "/dev/null"], log=False)
    assert done.returncode == 125 and "would not keep one" in done.stderr
    assert anyone.run("true", log=False).returncode == 0 and not logs.exists()
    assert anyone.run("true", flags=flags, log=False).returncode == 0
    (log,) = logs.iterdir()
    assert anyone.host(SANDBOX_GATEWAY, "audit", "verify", log).returncode == 0


def test_it_can_require_a_cgroup_and_landlock(monkeypatch):
    plain, strict = (
        policy_from_dict(policy_of({"require": it})) for it in ([], ["cgroup", "landlock"])
    )
    every = {"cpu", "memory", "pids"}
    required.check_host(strict, every)
    with pytest.raises(SandboxError, match="none for memory"):
        required.check_host(strict, every - {"memory"})
    monkeypatch.setattr(required.landlock, "abi", lambda: 0)
    required.check_host(plain, set())
    with pytest.raises(SandboxError, match="no usable Landlock"):
        required.check_host(strict, every)


def test_a_file_that_a_sandbox_could_have_written_binds_nothing(anyone):
    (shared_ := anyone.base / "shared").mkdir()
    base = shared_ / "team.yaml"
    policy = anyone.write_policy(f"extends: [{base}]")
    for value in ("one", "two"):  # No seal that was kept may outlive a change to its base.
        base.write_text(json.dumps(policy_of({"process": {"env": [f"A={value}"]}})))
        assert anyone.sh("echo $A", policy=policy).stdout == f"{value}\n"
    inside = anyone.work / "ceiling.yaml"
    inside.write_text(json.dumps(policy_of()))
    assert "cannot be a ceiling" in anyone.run("true", flags=["--ceiling", inside]).stderr
    assert anyone.sh("echo >> team.yaml", cwd=shared_).returncode == 0
    done = anyone.run("true", policy=policy)
    assert done.returncode == 125 and "a sandbox could have written" in done.stderr, done.stderr
    done = anyone.host(SANDBOX_GATEWAY, "serve", "--policy", policy, timeout=30)
    assert done.returncode == 2 and "a sandbox could have written" in done.stderr


def test_the_api_takes_a_ceiling(anyone, plan, caplog):
    debug = policy_of({"process": {"debug": True, "limits": {"pids": 500}}})
    with pytest.raises(PolicyError, match="tracing is beyond"):
        Sandbox(debug, ceiling=under(anyone)[1])
    ceiling = under(anyone, {"process": {"debug": True, "limits": {"pids": 99}}})[1]
    assert Sandbox(debug, ceiling=ceiling).policy.process.limits.pids == 99
    assert "lowers process.limits: pids" in caplog.text
