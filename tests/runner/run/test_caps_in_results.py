"""The result of the command that reached a cap holds the event, and no other does."""

import json
import sys

import pytest

from support import hogs
from support.sandbox import policy_of

SCRIPT = """
import json, sys
from sandbox_runner import Sandbox
with Sandbox(sys.argv[1], audit_log=sys.argv[2]) as box:
    results = [box.run(argv) for argv in (["true"], ["python3", "-c", sys.argv[3]], ["true"])]
print(json.dumps([[e["reason"] for e in r.events if e["kind"] == "limit"] for r in results]))
"""


@pytest.mark.parametrize(
    ("cap", "value", "hog"),
    [
        ("memory", "96MiB", hogs.MEMORY["heap"] + "\nimport time; time.sleep(20)"),
        ("pids", 30, hogs.FORKS),
        ("scratch", "8MiB", "open('/tmp/hog', 'wb').write(bytes(16 << 20))"),
    ],
    ids=["memory", "pids", "scratch"],
)
def test_a_cap_is_in_its_result_and_once_in_the_log(anyone, cap, value, hog):
    policy = anyone.write_policy(json.dumps(policy_of(hogs.limited(**{cap: value}))))
    done = anyone.host(sys.executable, "-c", SCRIPT, policy, anyone.log, hog)
    assert done.returncode == 0, done.stderr
    before, (reason,), after = json.loads(done.stdout)
    assert f"the {cap} cap" in reason and before == after == []
    assert [e["reason"] for e in anyone.events() if e["kind"] == "limit"] == [reason]


def test_each_command_killed_at_the_memory_cap_has_the_event(anyone):
    policy = anyone.write_policy(json.dumps(policy_of(hogs.limited(memory="64MiB"))))
    script = """if True:
        import sys, sandbox_runner
        with sandbox_runner.Sandbox(sys.argv[1]) as box:
            for code in (sys.argv[2], "pass", sys.argv[2]):
                print(sum(e["kind"] == "limit" for e in box.run(["python3", "-c", code]).events))
    """
    hog = "import time; kept = b'x' * (200 << 20); time.sleep(30)"
    done = anyone.host(sys.executable, "-c", script, policy, hog)
    assert done.stdout.split() == ["1", "0", "1"], done.stderr
