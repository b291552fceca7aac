"""Runs that are killed at any moment leave nothing behind once another has run."""

import contextlib
import os
import random
import socket
import subprocess
import time
from pathlib import Path

import pytest

from support.sandbox import USERS, account, wait_for

SCRIPT = "sleep 60 & echo x > /tmp/x; echo x > x; curl -s https://other.example.com/; sleep 0.1"
POLICIES = [{}, {"process": {"limits": {"pids": 99}}}]
POLICIES += [{"on-violation": "quarantine"}, {"on-violation": "rebuild"}]


def processes_of(user, seen):
    """Those with the user's TMPDIR or mounts, and those once `seen` below a run."""
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (
                bytes(user.tmp) in (entry / "environ").read_bytes()
                or str(user.base) in (entry / "mountinfo").read_text()
                or (entry.name, started(entry.name)) in seen
            ) and ") Z " not in (entry / "stat").read_text():
                found.append((entry / "cmdline").read_text())
    return found


def started(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[19]


def family(pid):
    with contextlib.suppress(OSError):
        yield str(pid), started(pid)
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in children.read_text().split():
                yield from family(child)


def cgroups_of(runs):
    walk = os.walk("/sys/fs/cgroup")
    return [top for top, _, _ in walk if top.rpartition("/sandbox-run-")[2][:12] in runs]


@pytest.mark.parametrize("name", USERS)
@pytest.mark.parametrize("count", [10, pytest.param(200, marks=pytest.mark.long)])
@pytest.mark.timeout(3600)
def test_killed_runs_leave_nothing_after_the_next(name, count):
    rng, runs, seen, landed = random.Random(count), set(), set(), 0
    links = socket.if_nameindex()
    with account(name) as user:
        lifetimes = []
        for policy in POLICIES[:3]:
            began = time.monotonic()
            user.sh(SCRIPT, policy=policy, log=False)
            lifetimes.append(time.monotonic() - began)
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "log": False}
        while landed < count:
            run = user.start("sh", "-c", SCRIPT, policy=rng.choice(POLICIES), **quiet)
            time.sleep(rng.uniform(0, max(lifetimes)))
            seen.update(family(run.pid))
            run.kill()
            landed += run.wait() == -9
            runs.update(path.name for path in user.tmp.glob("sandbox-gateway-runs-*/*"))
        assert runs, "no kill fell within the life of a sandbox"

        def swept():
            # A child that is dying with its supervisor may hold the run's lock a moment longer.
            assert user.run("true", log=False).returncode == 0
            return not list(user.tmp.glob("*/*"))

        assert swept() or swept()
        wait_for(lambda: not processes_of(user, seen), "the killed runs' processes to end")
        assert cgroups_of(runs) == []
        assert [path.name for path in user.tmp.iterdir()] == [f"sandbox-gateway-runs-v1-{user.uid}"]
        assert list(user.home.glob(".local/state/sandbox-gateway/layers*/*")) == []
        assert {path.name for path in user.work.iterdir()} <= {"x"}
        assert str(user.base) not in Path("/proc/self/mountinfo").read_text()
        assert socket.if_nameindex() == links
