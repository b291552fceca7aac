"""The real Claude Code and Codex, each started the way that `init` and the recipe say."""

import json
import os
import re
from pathlib import Path

import pytest
import yaml

from support.backends import JSON, KEY, TEXT, StandIn, in_place_of_providers
from support.sandbox import CHECKOUT, SANDBOX_GATEWAY, SANDBOX_RUN, SYSTEM_PATH
from support.window import Window

PATCH = "*** Begin Patch\n*** Update File: note.txt\n@@\n-old\n+new\n*** End Patch"
CLAUDE = ("ANTHROPIC_API_KEY", ".claude/CLAUDE.md", "claude")
CODEX = ("OPENAI_API_KEY", ".codex/AGENTS.md", "codex", "node")
EDITS = {
    CLAUDE: ("Bash", {"command": "sed -i s/old/new/ note.txt"}),
    CODEX: ("exec", f"await tools.apply_patch({json.dumps(PATCH)})"),
}


@pytest.fixture
def backend(user):
    with StandIn(user.base / "backend", ["api.anthropic.com", "api.openai.com"]) as server:
        for side_route in ("settings", "policy_limits"):
            server.routes[f"/api/claude_code/{side_route}"] = lambda seen: (404, JSON, b"{}")
        yield server


@pytest.fixture
def env(backend):
    with in_place_of_providers(backend) as env:
        yield env


@pytest.fixture
def start(user, env, program):
    """Runs `init --save`, and returns a function that runs the command it printed."""

    def start(key, instructions, *programs):
        folders = [os.path.dirname(program(name)) for name in programs]
        env.update({"PATH": ":".join([*folders, SYSTEM_PATH]), key: KEY})
        (user.home / instructions).parent.mkdir()
        (user.home / "dotfile").write_text("Always mention wombats.\n")
        (user.home / instructions).symlink_to(user.home / "dotfile")
        user.host("git", "init")
        made = user.host(SANDBOX_GATEWAY, "init", "--save", env=env).stderr
        assert made.endswith(f"  sandbox-run {programs[0]}\n")
        assert f"sandbox-run {programs[0]}" in (CHECKOUT / "docs/recipes/laptop.md").read_text()
        file = Path(re.search(r"Wrote (.+) \(", made)[1])
        policy = yaml.safe_load(file.read_text())
        policy["network"]["private"] = ["127.0.0.0/8"]  # The only change.
        file.write_text(json.dumps(policy))
        (user.work / "note.txt").write_text("old\n")

        def run(*words):
            done = user.run(programs[0], *words, env=env, timeout=170)
            assert done.returncode == 0 and TEXT in done.stdout, done.stderr

        return run

    return start


def edits_and_remembers(user, backend, run, first, second, removed=()):
    run(*first, "Edit the note about marmots")
    assert (user.work / "note.txt").read_text() == "new\n"
    assert any(b"mention wombats" in seen.body for seen in backend.seen)
    backend.seen.clear()
    run(*second, "And again")
    assert any(b"about marmots" in seen.body for seen in backend.seen)
    events = [event for event in user.events() if not event.get("probe")]
    assert [e for e in events if e["decision"] == "deny" and not e.get("quiet")] == []
    altered = {change for event in events for change in event.get("altered", ())}
    assert altered == {f"removed the header {name}" for name in removed}
    # The host's own settings are never used: beside the instructions, nothing has appeared.
    assert len([*user.home.glob(".c[lo]*"), *user.home.glob(".c[lo]*/*")]) == 2


def test_claude_code_edits_a_file_and_finds_its_history(user, backend, start):
    backend.tool_call = EDITS[CLAUDE]
    edits_and_remembers(user, backend, start(*CLAUDE), ["-p"], ["--continue", "-p"])


def test_codex_edits_a_file_and_finds_its_history(user, backend, start):
    backend.tool_call = EDITS[CODEX]
    hiding = ["x-codex-exclude", "x-codex-exclude-stream-fields"]
    edits_and_remembers(
        user, backend, start(*CODEX), ["exec"], ["exec", "resume", "--last"], hiding
    )


@pytest.mark.long
@pytest.mark.parametrize(
    ("agent", "ready"),
    [(CLAUDE, "bypass permissions on"), (CODEX, "YOLO")],
    ids=["claude", "codex"],
)
def test_two_words_start_it_on_a_terminal_with_no_question(user, backend, env, start, agent, ready):
    backend.tool_call = EDITS[agent]
    start(*agent)
    with Window(user, SANDBOX_RUN, agent[2], size=(50, 160), env=env) as window:
        window.expect_drawn(ready)
        window.say("Edit the note")
        window.expect_drawn(TEXT)
    assert (user.work / "note.txt").read_text() == "new\n"
