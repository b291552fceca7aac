import json
import os
import random
import socket
import sys
import time
from pathlib import Path

import pytest

from support.sandbox import SANDBOX_GATEWAY, wait_for

# Every orphan of the run falls to this parent, so "no children" means that no process is left.
KILLER = """
import os, signal, subprocess, sys, time
from sandbox_runner import linux
linux.prctl(36, 1)  # PR_SET_CHILD_SUBREAPER
moment, *argv = sys.argv[1:]
run = subprocess.Popen(argv, stdout=subprocess.PIPE, process_group=0)
if moment in ("running", "suspended"):
    assert run.stdout.readline()
else:
    time.sleep(float(moment))
if moment == "suspended":
    run.send_signal(signal.SIGTSTP)
    assert os.WIFSTOPPED(os.waitpid(run.pid, os.WUNTRACED)[1])
run.kill()
signal.alarm(60)
reaped = 0
try:
    while os.wait():
        reaped += 1
except ChildProcessError:
    print(reaped)
"""
BUSY = "echo x > /tmp/f; echo x > f; setsid sleep 100 & (sleep 100 &); echo up; sleep 100"
BRIEF = "echo x > /tmp/f; echo x > f; sleep 100 & curl -s http://unlisted.example.com"


def kill_at(user, moment, argv):
    done = user.host(sys.executable, "-c", KILLER, moment, *argv)
    assert done.returncode == 0, f"a process outlived a kill at {moment}: {done.stderr}"
    return int(done.stdout)


def run_directories(user):
    return list(user.tmp.glob("sandbox-gateway-runs-*/*"))


def cgroups_of(user):
    records = (directory / "cgroups.json" for directory in run_directories(user))
    return {path for r in records if r.exists() for path in json.loads(r.read_text())["paths"]}


def host_state(user):
    mounts = Path("/proc/self/mountinfo").read_text().splitlines()
    links = {name for _, name in socket.if_nameindex()}
    return [mount for mount in mounts if str(user.base) in mount], links & {"edge", "eth0"}


@pytest.mark.parametrize("moment", ["running", "suspended"])
def test_kill_9_leaves_no_process_mount_or_link(anyone, moment):
    before = host_state(anyone)
    assert kill_at(anyone, moment, anyone.command("sh", "-c", BUSY)) == 3  # With keeper, gateway.
    assert host_state(anyone) == before
    assert len(run_directories(anyone)) == 1


def test_a_shared_gateway_lets_go_of_a_killed_runs_namespaces(user):
    gateway = user.popen([SANDBOX_GATEWAY, "serve", "--policy", user.write_policy({})])
    address = gateway.stdout.readline().strip()
    workers = Path(f"/proc/{gateway.pid}/task/{gateway.pid}/children")

    def sockets():
        pids = (gateway.pid, *workers.read_text().split())
        links = [os.path.realpath(fd) for pid in pids for fd in Path(f"/proc/{pid}/fd").iterdir()]
        return {link for link in links if "socket:" in link}

    def attached():
        run = user.start("sh", "-c", BUSY, flags=["--gateway", address])
        run.stdout.readline()
        return run

    attached()
    before = sockets()
    run = attached()
    held = sockets() - before
    run.kill()
    assert len(held) >= 5  # Its listeners are all that keeps a dead run's veth in being.
    wait_for(lambda: not held & sockets())
    gateway.terminate()
    gateway.wait(60)


def test_the_sweep_spares_a_live_run(user):
    run = user.start("sh", "-c", "echo up; sleep 100")
    run.stdout.readline()
    live = run_directories(user)
    assert user.run("true").returncode == 0
    assert run_directories(user) == live != []
    assert run.poll() is None


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("count", [8, pytest.param(200, marks=pytest.mark.long)])
def test_runs_killed_at_random_moments_leave_nothing_after_the_next(anyone, count):
    kinds = [
        anyone.command("sh", "-c", BRIEF),
        anyone.command("sh", "-c", BRIEF, flags=["--patch-out", anyone.base / "patch"]),
        anyone.command("sh", "-c", BRIEF, policy={"on-violation": "quarantine"}),
    ]
    began = time.monotonic()
    anyone.host(*kinds[-1])
    whole_run = time.monotonic() - began
    before, chance, cgroups, swept = host_state(anyone), random.Random(count), set(), set()
    moments = [*(chance.uniform(0, whole_run) for _ in range(count)), "running"]
    for number, moment in enumerate(moments):
        kill_at(anyone, moment, kinds[number % len(kinds) if moment != "running" else 1])
        cgroups |= cgroups_of(anyone)
        swept.update(run_directories(anyone))

    assert anyone.run("true").returncode == 0
    assert host_state(anyone) == before
    assert [path for path in (*cgroups, *swept) if os.path.exists(path)] == []
    assert [path.name for path in anyone.tmp.rglob("*") if path.parent != anyone.tmp] == []
    assert len(list(anyone.tmp.iterdir())) == 1
    state = anyone.home / ".local/state/sandbox-gateway"
    assert list(state.glob("layers-*/*")) == []
    assert [path.name for path in anyone.work.iterdir()] == ["f"]
