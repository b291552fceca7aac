import functools
import os
import subprocess

import pytest

from sandbox_policy.sealed import Limits
from sandbox_runner.errors import SandboxError
from sandbox_runner.host.limits import Caps
from support.hogs import FORKS, MEMORY, SPIN, limited
from support.sandbox import account, wait_for


@functools.cache
def has_cgroups(name):
    with account(name) as user:
        return "no cgroup" not in user.run("true", policy=limited(pids=99)).stderr


def test_a_fork_hog_stops_at_the_pids_cap(user):
    assert user.run("python3", "-c", FORKS).stdout == "60\n"
    done = user.run("python3", "-c", FORKS, policy=limited(pids=20))
    assert 15 <= int(done.stdout) < 20
    assert "pids cap was reached (process.limits.pids: 20)" in done.stderr
    assert any(event.get("kind") == "limit" for event in user.events())


@pytest.mark.parametrize("hog", MEMORY)
def test_a_memory_hog_is_killed_at_the_memory_cap(user, hog):
    script = f"import os, sys, time\n{MEMORY[hog]}\ntime.sleep(int(sys.argv[1]))\nprint('fed')"
    roomy = user.run("python3", "-c", script, "0")
    assert (roomy.stdout, "cap was reached" in roomy.stderr) == ("fed\n", False)
    done = user.run("python3", "-c", script, "30", policy=limited(memory="96MiB", scratch="8MiB"))
    assert (done.returncode, done.stdout) == (137, ""), done.stderr
    assert "memory cap was reached (process.limits.memory: 96MiB)" in done.stderr


def test_pages_shared_by_forks_count_once(user):
    script = """
import os, time
shared = b'x' * (50 << 20)
children = [os.fork() or (time.sleep(1), os._exit(0)) for _ in range(8)]
print({os.waitpid(child, 0)[1] for child in children})
"""
    done = user.run("python3", "-c", script, policy=limited(memory="160MiB", scratch="8MiB"))
    assert (done.stdout, "cap was reached" in done.stderr) == ("{0}\n", False)


def test_a_scratch_hog_stops_at_the_scratch_cap(user):
    script = "for d in /tmp /dev/shm ~; do head -c 6M /dev/zero > $d/hog || exit; done"
    assert user.sh(script).returncode == 0
    done = user.sh(script, policy=limited(scratch="8MiB"))
    assert done.returncode == 1
    assert "No space left" in done.stderr
    assert "scratch cap was reached (process.limits.scratch: 8MiB)" in done.stderr


def test_a_cpu_hog_is_slowed_or_the_run_is_refused(user):
    done = user.run("python3", "-c", SPIN, policy=limited(cpu=0.1))
    if has_cgroups(user.name):
        assert float(done.stdout) < 0.15  # Load can only lower this.
        assert "cpu cap was reached (process.limits.cpu: 0.1)" in done.stderr
    else:
        assert (done.returncode, done.stdout) == (125, "")
        assert "no cpu cgroup" in done.stderr


def test_open_files_are_capped_and_cannot_be_raised(anyone):
    done = anyone.sh("ulimit -n; ulimit -n 65", policy=limited(open_files=64))
    assert (done.stdout, done.returncode) == ("64\n", 2)


@pytest.mark.parametrize(("cap", "least"), [("pids", 8), ("open_files", 16)])
def test_a_cap_too_low_for_init_names_the_least_that_works(anyone, cap, least):
    done = anyone.run("true", policy=limited(**{cap: least - 1}))
    assert (done.returncode, f"at least {least}" in done.stderr) == (125, True)
    assert anyone.run("true", policy=limited(**{cap: least})).returncode == 0


def test_the_time_cap_ends_the_run(anyone):
    done = anyone.run("sleep", "60", policy=limited(time="1s"))
    assert done.returncode == 124
    assert "time cap was reached (process.limits.time: 1s)" in done.stderr


def test_what_is_weaker_is_said_at_the_start_and_by_the_doctor(user):
    inside = user.run("cat", "/proc/self/limits")
    rlimit = next(line for line in inside.stdout.splitlines() if "processes" in line)
    by_rlimit = rlimit.split()[2] == str(Limits().pids)
    assert ("memory is sampled" in inside.stderr) == by_rlimit
    assert ("memory is sampled" in user.run(flags=["--doctor"], log=False).stdout) == by_rlimit


@pytest.mark.parametrize("cgroups", [True, False], ids=["as the host allows", "by signals"])
def test_a_frozen_tree_does_nothing_until_it_is_thawed(tmp_path, monkeypatch, cgroups):
    if not cgroups:
        monkeypatch.setattr("sandbox_runner.host.cgroups.create", lambda *_: None)
    ticks = tmp_path / "ticks"
    script = f"read go; (for i in $(seq 3000); do echo >> {ticks}; sleep 0.01; done) & wait"
    options = {"stdin": subprocess.PIPE, "start_new_session": True}
    caps = Caps(Limits(), os.urandom(6).hex(), str(tmp_path))
    with subprocess.Popen(["sh", "-c", script], **options) as shell:
        try:
            caps.add(shell.pid)
            shell.stdin.close()
            wait_for(ticks.exists)
            caps.freeze()
            frozen_at = ticks.stat().st_size
            subprocess.run(["sh", "-c", "for i in $(seq 20); do sleep 0.01; done"])
            assert ticks.stat().st_size == frozen_at
            assert shell.pid in [process["parent"] for process in caps.processes()]
            caps.thaw()
            wait_for(lambda: ticks.stat().st_size > frozen_at)
        finally:
            os.killpg(shell.pid, 9)
            caps.remove()


def test_a_tree_whose_sampling_fails_is_ended(tmp_path, monkeypatch):
    monkeypatch.setattr("sandbox_runner.host.cgroups.create", lambda *_: None)
    monkeypatch.setattr("sandbox_runner.host.sampling.Sampler.sample", lambda _: 1 / 0)
    caps = Caps(Limits(), os.urandom(6).hex(), str(tmp_path))
    with subprocess.Popen(["sh", "-c", "cat; true"], stdin=subprocess.PIPE) as shell:
        caps.add(shell.pid)
        assert shell.wait(60) == -9
    with pytest.raises(SandboxError, match="could not be sampled"):
        caps.hit()
    caps.remove()
