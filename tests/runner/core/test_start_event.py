"""A run's start names its command and holds its policy, but no secret that is known to be one."""

import json

import pytest

from sandbox_policy.builtin import builtin_policy
from sandbox_policy.ceiling_keys import Ceiling, under
from sandbox_policy.sealed import Credential, KeySource, Network, Process, to_json
from sandbox_runner.run.opening import opening
from support.sandbox import account

SECRET = 'Made"Up4711Value'


def start(policy, *command):
    [event] = opening(policy, command)
    return event


def keyed(source):
    return builtin_policy()._replace(network=Network(credentials=(Credential("T", source, ()),)))


@pytest.mark.parametrize(
    "pair", [("DB_PASSWORD", SECRET), ("DB", "postgres://ana:MadeUp4711@db/"), ("COPY", SECRET)]
)
def test_a_secret_that_a_policy_or_its_ceiling_sets_is_withheld(pair, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", SECRET if pair[0] == "COPY" else "")
    plain = builtin_policy()._replace(process=Process(values=(("MODE", "plain-4712"),)))
    own = plain._replace(process=Process(values=(*plain.process.values, pair)))
    for policy in (own, under(plain, Ceiling("/ceiling.yaml", own))):
        event = start(policy, "echo", pair[1])
        assert "4711" in to_json(policy) and "4711" not in json.dumps(event)
        assert ["MODE", "plain-4712"] in json.loads(event["sealed"])["process"]["values"]
        assert event["altered"]
    assert start(plain)["sealed"] == to_json(plain) and "altered" not in start(plain)


def test_so_is_one_in_a_key_command_or_from_a_key_file(tmp_path):
    command = KeySource(command=("curl", "https://ana:MadeUp4711@vault.test/"))
    assert "ana:[withheld]@vault.test" in start(keyed(command))["sealed"]
    (tmp_path / "key").write_text(f"{SECRET}\n")
    policy = keyed(KeySource(file=str(tmp_path / "key")))
    assert start(policy, "echo", SECRET)["command"] == ["echo", "[withheld]"]
    assert start(builtin_policy(), "echo", SECRET)["command"] == ["echo", SECRET]


def test_a_secret_that_holds_another_is_withheld_whole(monkeypatch):
    monkeypatch.setenv("A_KEY", SECRET[:8])
    monkeypatch.setenv("B_KEY", SECRET)
    assert start(builtin_policy(), "echo", SECRET)["command"] == ["echo", "[withheld]"]


def test_what_network_leaks_looks_for_is_withheld():
    with account() as user:
        (user.work / ".env").write_text("DB_PASSWORD=MadeUp4711Value\n")
        leaks = {"canaries": [{"env": "BIRD"}]}
        policy = {"filesystem": {"absent": [".env"]}, "network": {"leaks": leaks}}
        words = "true", "MadeUp4711Value", "Canary4711Value", "plain-4712"
        done = user.run(*words, policy=policy, env={"BIRD": words[2]})
        assert done.returncode == 0, done.stderr
        [event] = [event for event in user.events() if event["kind"] == "start"]
    assert event["command"] == ["true", "[withheld]", "[withheld]", "plain-4712"]
