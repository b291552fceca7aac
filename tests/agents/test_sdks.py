import json
import shutil
import sys
from pathlib import Path

import pytest

from support.backends import TEXT, TOKENS, WORDS, StandIn


@pytest.mark.parametrize(
    "api, calls",
    [("anthropic", "anthropic"), ("openai", "chat"), ("openai", "responses"), ("gemini", "gemini")],
)
def test_an_official_sdk_streams_answers_uses_a_tool_and_shows_a_refusal(api, calls, user):
    shutil.copy(Path(__file__).with_name("sdk_calls.py"), user.work)
    with StandIn(user.base / "backend") as backend:
        policy = {
            "filesystem": {"read": ["/usr", sys.prefix, sys.base_prefix]},
            "network": {"private": ["127.0.0.0/8"]},
            "inference": {"backends": [backend.entry(api)], "budget": {"requests": 4}},
        }
        backend.may_finish.clear()
        run = user.start(sys.executable, "sdk_calls.py", calls, policy=policy, env=backend.env)
        assert run.stdout.readline() == WORDS[0] + "\n", run.stderr.read()
        backend.may_finish.set()
        output, errors = run.communicate(timeout=120)
    assert run.returncode == 0, errors
    *lines, refusal = output.splitlines()
    assert lines == [*WORDS[1:], TEXT, f"get_weather {TEXT}"]
    assert refusal.startswith("refused:") and "budget of 4 requests is spent" in refusal
    events = [event for event in user.events() if not event.get("probe")]
    assert [event["tokens"] for event in events if "tokens" in event] == [TOKENS] * 4
    assert sum(event["decision"] == "deny" for event in events) == 1  # So it did not retry.


def test_a_runs_own_gateway_can_check_a_large_call(user):
    with StandIn(user.base / "backend") as backend:
        url, call = backend.call("anthropic", {"system": "word " * 400_000})
        (user.work / "call.json").write_text(json.dumps(call))
        policy = {
            "network": {"private": ["127.0.0.0/8"]},
            "inference": {"backends": [backend.entry("anthropic")]},
        }
        done = user.run("curl", "-sS", "-d", "@call.json", url, policy=policy, env=backend.env)
    assert TEXT in done.stdout, done.stderr
