import subprocess
from pathlib import Path

import pytest

from sandbox_runner.inside.processes import all_tasks, read_task, with_descendants
from support.sandbox import account, wait_for

GVISOR = {"runtime": "gvisor"}


def test_it_needs_no_root():
    with account("unprivileged") as user:
        done = user.sh("cat /proc/version; id -u > made", policy=GVISOR)
        assert done.returncode == 0, done.stderr
        assert done.stdout not in ("", Path("/proc/version").read_text())
        assert (user.work / "made").read_text() == f"{user.uid}\n"


def test_a_kill_of_sandbox_run_leaves_no_process(user):
    child = user.start("sh", "-c", "echo up; sleep 600", policy=GVISOR)
    assert child.stdout.readline() == "up\n"
    tree = with_descendants([read_task(child.pid)], all_tasks())
    assert len(tree) > 5
    child.kill()

    def alive(task):
        now = read_task(task.pid)
        return now and now.started == task.started and now.state != "Z"

    wait_for(lambda: not any(map(alive, tree)), "every process to end")


def test_a_command_that_stops_init_ends_the_run(user):
    done = user.sh("kill -STOP 1; sleep 1; echo on", policy=GVISOR)
    # A build that shields init as Linux does lets the command go on, and init still answers.
    assert (done.returncode, done.stdout) in ((125, ""), (0, "on\n"))


def test_text_in_the_log_cannot_pass_for_a_refusal(user):
    forged = '\n{"msg":"[   1:   1] Syscall 101: denied by seccomp'
    assert user.run("touch", forged, policy=GVISOR).returncode == 0
    assert not user.violations()


def test_a_refused_call_is_quarantined(user):
    policy = {**GVISOR, "on-violation": "quarantine"}
    assert user.run("perl", "-e", "syscall(101, 0, 0, 0, 0)", policy=policy).returncode == 123


@pytest.mark.parametrize("name", [".env", "kept"])
def test_a_save_on_the_host_shows_inside_or_ends_the_run(user, name):
    (user.work / name).write_text("old")
    policy = {**GVISOR, "filesystem": {"absent": [".env"]}}
    script = f"cat {name} >&2; echo up; read go; cat {name}"
    child = user.start("sh", "-c", script, policy=policy, stdin=subprocess.PIPE)
    assert child.stdout.readline() == "up\n"
    (user.work / "new").write_text("new")
    (user.work / "new").rename(user.work / name)
    if name == ".env":
        assert child.wait(60) == 125
    else:
        assert child.communicate("\n")[0] == "new"
