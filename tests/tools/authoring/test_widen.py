import json
import re
from pathlib import Path

import pytest

from sandbox_tools.authoring.resume import resumed
from support.origin import Origin
from support.sandbox import SANDBOX_GATEWAY, account
from support.window import CODE, Window


@pytest.fixture
def user():
    with account() as user:
        yield user


@pytest.fixture
def origin(user):
    with Origin(user.base / "origin") as origin:
        user.env |= origin.env
        yield origin


def refused_run(user, origin, **options):
    agent = options.get("cwd", user.work) / "claude"
    agent.write_text(
        f'#!/bin/sh\necho turn >> ~/talk; echo "args [$*] turns $(wc -l < ~/talk)"\n'
        f"curl -so /dev/null -w 'got %{{http_code}}' {origin.url('/pkg', 'localhost')} --noproxy ''"
    )
    agent.chmod(0o755)
    done = user.run("./claude", "-v", log=False, **options)
    assert "got 200" not in done.stdout
    return re.search(r"sandbox-gateway widen (\w+)", done.stderr)[1]


def test_a_yes_reseals_and_resumes_and_nothing_else_does(user, origin):
    policy = user.write_policy({"filesystem": {"home": "dev"}})
    before, run = policy.read_text(), refused_run(user, origin, policy=policy)
    assert "only from a terminal" in user.host(SANDBOX_GATEWAY, "widen", input="y\n").stderr
    with Window(user, SANDBOX_GATEWAY, "widen", cwd=user.home) as window:
        window.expect("no refused run")
    with Window(user, SANDBOX_GATEWAY, "widen") as window:
        window.expect(r"\+ network.rules: GET https://localhost:\d+/pkg")
        window.expect("REACHES THIS MACHINE")
        window.expect(CODE)
        window.type("y\r")
        assert window.process.wait(60) == 1
    assert policy.read_text() == before and not origin.seen
    with Window(user, SANDBOX_GATEWAY, "widen", run) as window:
        window.say_yes()
        window.expect(r"args \[--continue -v\] turns 2")
        window.expect("got 200")
        assert window.process.wait(60) == 0
    assert "/pkg" in policy.read_text()


@pytest.mark.parametrize("folder", ["linked/sub", pytest.param("work/sub", marks=pytest.mark.long)])
def test_a_saved_policy_is_widened_where_it_lies(user, origin, folder):
    commit = "git -c user.name=t -c user.email=t@example.invalid commit -qm a"
    script = f"git init -q; mkdir sub; touch sub/a; git add .; {commit}; git worktree add ../linked"
    user.host("sh", "-ec", script)
    made = user.host(SANDBOX_GATEWAY, "init", "--save")
    file, here = Path(re.search(r"Wrote (.+) \(", made.stderr)[1]), user.base / folder
    refused_run(user, origin, cwd=here)
    with Window(user, SANDBOX_GATEWAY, "widen", cwd=here) as window:
        window.expect("Then: sandbox-run -- ./claude -v")
        window.say_yes()
        window.expect("got 200")
        assert window.process.wait(60) == 0
    assert "/pkg" in file.read_text() and "# system programs" in file.read_text()


@pytest.mark.long
@pytest.mark.parametrize("path", ["/pkg", "/other"])
def test_only_what_a_ceiling_allows_is_offered(user, origin, path):
    rules = [f"GET {origin.url(path, 'localhost')} -> allow"]
    ceiling = user.write_policy({"network": {"rules": rules}, "filesystem": {"absent": [".env"]}})
    refused_run(user, origin, policy=user.write_policy({}), flags=["--ceiling", ceiling])
    with Window(user, SANDBOX_GATEWAY, "widen") as window:
        if path == "/pkg":
            window.say_yes()
        window.expect("got 200" if path == "/pkg" else "no rule for .*the ceiling: ")
        assert window.process.wait(60) == int(path != "/pkg")


def test_the_built_in_policy_is_widened_outside_the_project(user, origin):
    refused_run(user, origin)
    with Window(user, SANDBOX_GATEWAY, "widen") as window:
        window.say_yes()
        window.expect(r"args \[-v\] turns 1")
        window.expect("got 200")
        assert window.process.wait(60) == 0
    assert window.shown.count("    was: ") == 1
    assert [path.name for path in user.work.iterdir()] == ["claude"]


def test_a_rule_that_came_since_is_shown_and_this_runs_is_still_added(user, origin):
    policy = user.write_policy({})
    refused_run(user, origin, policy=policy)
    other = {"network": {"rules": ["GET other.example.com/a -> allow"]}}
    policy.write_text(json.dumps(json.loads(policy.read_text()) | other))
    with Window(user, SANDBOX_GATEWAY, "widen") as window:
        window.expect(r'(?s)has changed since that run:.*\+ +"GET other.example.com/a')
        window.say_yes()
        window.expect("got 200")
        assert window.process.wait(60) == 0
    assert "other.example.com" in policy.read_text()


def test_a_changed_file_is_shown_and_never_written(user, origin):
    policy = user.write_policy({})
    refused_run(user, origin, policy=policy)
    data = json.loads(policy.read_text())
    with Window(user, SANDBOX_GATEWAY, "widen") as window:
        code = window.expect(CODE)[1]
        policy.write_text(edited := json.dumps(data | {"process": {"env": ["SHOWN"]}}))
        window.type(code + "\r")
        window.expect("changed while you were reading")
    with Window(user, SANDBOX_GATEWAY, "widen") as window:
        window.expect(r'(?s)has changed since that run.*\+ +"SHOWN"')
        code = window.expect(CODE)[1]
        assert policy.read_text() == edited
        policy.write_text(json.dumps(data | {"process": {"env": ["UNSEEN"]}}))
        window.type(code + "\r")
        window.expect("not the one that `widen` showed")
        assert window.process.wait(60) == 125
    assert "/pkg" not in policy.read_text()


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("codex -m x", "codex resume --last -m x"),
        ("codex resume --last", "codex resume --last"),
        ("claude --resume=abc", "claude --resume=abc"),
        ("make claude", "make claude"),
    ],
)
def test_a_conversation_is_resumed_once(command, expected):
    assert resumed(command.split()) == expected.split()
