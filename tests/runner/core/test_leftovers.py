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
killed, reaped = run.wait() == -signal.SIGKILL, 1
try:
    while os.wait():
        reaped += 1
except ChildProcessError:
    print(reaped if killed else 0)
"""
BUSY = "echo x > /tmp/f; echo x > f; setsid sleep 100 & (sleep 100 &); echo up; sleep 100"
BRIEF = "echo x > /tmp/f; echo x > f; sleep 100 & curl -s http://unlisted.example.com"


def kill_at(user, moment, argv):
    """How many processes that ended, or 0 if the run was over already."""
    done = user.host(sys.executable, "-c", KILLER, moment, *argv)
    assert done.returncode == 0, f"a process outlived a kill at {moment}: {done.stderr}"
    return int(done.stdout)


def run_directories(user):
    return list(user.tmp.glob("sandbox-gateway-runs-*/*"))


def cgroups_of(directories):
    runs, walk = {directory.name for directory in directories}, os.walk("/sys/fs/cgroup")
    return [top for top, _, _ in walk if top.rpartition("/sandbox-run-")[2][:12] in runs]


def host_state(user):
    mounts = Path("/proc/self/mountinfo").read_text().splitlines()
    return [mount for mount in mounts if str(user.base) in mount], socket.if_nameindex()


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


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("count", [10, pytest.param(200, marks=pytest.mark.long)])
def test_runs_killed_at_random_moments_leave_nothing_after_the_next(anyone, count):
    patch = ["--patch-out", anyone.base / "patch"]
    kinds = [
        anyone.command("sh", "-c", BRIEF),
        anyone.command("sh", "-c", BRIEF, flags=patch),
        anyone.command("sh", "-c", BRIEF, policy={"process": {"limits": {"pids": 99}}}),
        anyone.command("sh", "-c", BRIEF, policy={"on-violation": "rebuild"}),
        anyone.command("sh", "-c", BRIEF, policy={"on-violation": "quarantine"}),
    ]
    began = time.monotonic()
    anyone.host(*kinds[-1])
    whole_run = time.monotonic() - began
    before, chance, swept, landed = host_state(anyone), random.Random(count), set(), 0
    while landed < count:
        landed += bool(kill_at(anyone, chance.uniform(0, whole_run), kinds[landed % len(kinds)]))
        swept.update(run_directories(anyone))
    # On a busy machine, every timed kill can come before there is anything to leave.
    assert kill_at(anyone, "running", anyone.command("sh", "-c", BUSY, flags=patch))
    (last,) = run_directories(anyone)
    swept.add(last)
    record = last / "cgroups.json"
    recorded = json.loads(record.read_text())["paths"] if record.exists() else []
    assert set(recorded) <= set(cgroups_of([last]))

    assert anyone.run("true").returncode == 0
    assert host_state(anyone) == before
    assert cgroups_of(swept) == []
    assert [path.name for path in anyone.tmp.rglob("*") if path.parent != anyone.tmp] == []
    assert [path.name for path in anyone.tmp.iterdir()] == [f"sandbox-gateway-runs-v1-{anyone.uid}"]
    state = anyone.home / ".local/state/sandbox-gateway"
    assert list(state.glob("layers-*/*")) == []
    assert [path.name for path in anyone.work.iterdir()] == ["f"]
