import json

import pytest

from support.backends import TOKENS, StandIn
from support.origin import Origin


def test_a_rebuild_brings_no_new_bound_and_clears_no_mark(user):
    with Origin(user.base / "origin") as origin:
        rules = [
            f"POST {origin.url('/page')} marks=web send=1KiB -> allow",
            f"POST {origin.url('/out')} ask-after=web -> allow",
        ]
        network = {"rules": rules, "private": ["127.0.0.0/8"], "limits": {"ask": "1s"}}
        post = f"curl -s -o /dev/null -w '%{{http_code}} ' -d {'x' * 600}"
        script = f"""
            {post} {origin.url("/out")}; {post} --fail {origin.url("/page")} || exit 0
            curl -s http://unlisted.example.com/ >/dev/null; sleep 30
        """
        policy = {"network": network, "on-violation": "rebuild"}
        done = user.sh(script, policy=policy, env=origin.env)
    assert (done.returncode, done.stdout) == (0, "200 200 403 403 "), done.stderr
    assert [seen.path for seen in origin.seen] == ["/out", "/page"]


@pytest.mark.parametrize("budget", [{"requests": 3}, {"tokens": 3 * TOKENS + 20}], ids=str)
def test_a_rebuild_brings_no_new_budget(budget, user):
    with StandIn(user.base / "origin") as backend:
        url, body = backend.call("openai")
        post = f"curl -s -o /dev/null -w '%{{http_code}} ' --fail --json '{json.dumps(body)}' {url}"
        script = f"""
            {post} && {post} || exit 0
            curl -s http://unlisted.example.com/ >/dev/null; sleep 30
        """
        inference = {"backends": [backend.entry("openai")], "budget": budget}
        network = {"private": ["127.0.0.0/8"]}
        policy = {"network": network, "inference": inference, "on-violation": "rebuild"}
        done = user.sh(script, policy=policy, env=backend.env)
    assert (done.returncode, done.stdout) == (0, "200 200 200 403 "), done.stderr
    assert len(backend.seen) == 3
