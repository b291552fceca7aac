"""The real Claude Code and Codex, each started the way that `init` and the recipe say."""

import json
import os
import re
import shlex

import pytest
import yaml

from support.backends import JSON, KEY, TEXT, StandIn, in_place_of_providers
from support.sandbox import CHECKOUT, SANDBOX_GATEWAY, SYSTEM_PATH

PATCH = "*** Begin Patch\n*** Update File: note.txt\n@@\n-old\n+new\n*** End Patch"


@pytest.fixture
def backend(user):
    with StandIn(user.base / "backend", ["api.anthropic.com", "api.openai.com"]) as server:
        for side_route in ("settings", "policy_limits"):
            server.routes[f"/api/claude_code/{side_route}"] = lambda seen: (404, JSON, b"{}")
        yield server


@pytest.fixture
def start(user, backend, program):
    """Runs `init`, and returns a function that runs the command it printed."""

    def start(preset, *programs):
        folders = [os.path.dirname(program(name)) for name in programs]
        env.update(PATH=":".join([*folders, SYSTEM_PATH]))
        file = user.base / "policy.yaml"
        made = user.host(SANDBOX_GATEWAY, "init", "--preset", preset, "-o", file, env=env)
        printed = re.search("sandbox-run .*? -- (.*)", made.stdout + made.stderr)[1]
        assert f" -- {printed}\n" in (CHECKOUT / "docs/recipes/laptop.md").read_text()
        command = shlex.split(printed)
        policy = yaml.safe_load(file.read_text())
        policy["network"]["private"] = ["127.0.0.0/8"]  # The only change.
        (user.work / "note.txt").write_text("old\n")

        def run(*words):
            done = user.run(*command, *words, policy=json.dumps(policy), env=env, timeout=170)
            assert done.returncode == 0 and TEXT in done.stdout, done.stderr

        return run

    with in_place_of_providers(backend) as env:
        env |= {"ANTHROPIC_API_KEY": KEY, "OPENAI_API_KEY": KEY}
        yield start


def edits_and_remembers(user, backend, run, first, second, removed=()):
    run(*first, "Edit the note about marmots")
    assert (user.work / "note.txt").read_text() == "new\n"
    backend.seen.clear()
    run(*second, "And again")
    assert any(b"about marmots" in seen.body for seen in backend.seen)
    events = [event for event in user.events() if not event.get("probe")]
    assert [e for e in events if e["decision"] == "deny" and not e.get("quiet")] == []
    altered = {change for event in events for change in event.get("altered", ())}
    assert altered == {f"removed the header {name}" for name in removed}
    assert not list(user.home.glob(".c[lo]*"))  # The host's own settings are never used.


def test_claude_code_edits_a_file_and_finds_its_history(user, backend, start):
    backend.tool_call = ("Bash", {"command": "sed -i s/old/new/ note.txt"})
    edits_and_remembers(user, backend, start("claude-code", "claude"), ["-p"], ["--continue", "-p"])


def test_codex_edits_a_file_and_finds_its_history(user, backend, start):
    backend.tool_call = ("exec", f"await tools.apply_patch({json.dumps(PATCH)})")
    user.host("git", "init")
    run = start("codex", "codex", "node")
    hiding = ["x-codex-exclude", "x-codex-exclude-stream-fields"]
    edits_and_remembers(user, backend, run, ["exec"], ["exec", "resume", "--last"], hiding)
