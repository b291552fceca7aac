"""Set-up runs under one policy, and the agent starts from its files under a tighter one."""

import json
import sys

from support.files import filesystem, lay, listing
from support.images import make_image
from support.sandbox import policy_of

# Each step is a policy and a script, and starts from a snapshot of the step before.
CHAIN = """
import json, sys
from sandbox_runner import Sandbox
snapshot = None
for policy, script in json.loads(sys.argv[1]):
    with Sandbox(policy, copy_on_write=True, base=snapshot) as box:
        if snapshot:
            snapshot.close()
        print(json.dumps(box.run(["sh", "-c", script]).stdout.decode().split()))
        snapshot = box.snapshot()
snapshot.close()
"""


def chain(user, *steps):
    steps = [(policy_of(policy), script) for policy, script in steps]
    done = user.host(sys.executable, "-I", "-c", CHAIN, json.dumps(steps))
    assert done.returncode == 0, done.stderr
    assert not any(user.home.glob(".local/state/sandbox-gateway/layers-v1/*"))
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_a_snapshot_carries_the_workspace_the_home_and_tmp(user):
    lay(user.work, {"old": "", "dir/old": ""})
    before = listing(user.work)
    setup = """rm -r old dir; mkdir dir; echo w > dir/new; echo h > ~/f; echo t > /tmp/f
        echo 42 | tee answer /tmp/answer"""
    tight = filesystem(read=["/usr", "."], write=[], absent=["ans*", "/tmp/answer"])
    look = "ls old dir/*; cat dir/new ~/f /tmp/f answer /tmp/answer; touch x && echo wrote"
    assert chain(user, ({}, setup), (tight, look))[1] == ["dir/new", "w", "h", "t"]
    assert listing(user.work) == before


def test_snapshots_of_an_image_stack(user):
    image = {"read": [], "write": [], "image": f"{make_image(user.base)}:v1"}
    look = "ls data; cat /etc/edition /answer /second"
    assert chain(
        user,
        (filesystem(**image), "rm -r data; mkdir data; echo two > /etc/edition; echo 42 > /answer"),
        (filesystem(**image), f"echo 2 > /second; {look}"),
        (filesystem(**image, absent=["/answer"]), look),
    ) == [[], ["two", "42", "2"], ["two", "2"]]
