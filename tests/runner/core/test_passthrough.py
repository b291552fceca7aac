import fcntl
import json
import os
import shlex
import signal
import subprocess

import pytest

from support.sandbox import SANDBOX_RUN, wait_for


def test_arguments_arrive_unchanged_and_the_dashes_are_optional(user):
    words = ["--policy", "", "a b", "--", "$HOME", "caf\u00e9", os.fsdecode(b"\xff"), "-h"]
    done = user.host(SANDBOX_RUN, "printf", "%s\\0", *words, text=False)
    assert done.stdout.split(b"\0")[:-1] == [os.fsencode(word) for word in words]
    assert done.stderr == b""


def test_bytes_pass_through_all_three_streams(anyone):
    data = os.urandom(3 << 20)
    done = anyone.sh("tee /dev/stderr < /dev/stdin", input=data, text=False, log=False)
    assert done.stdout == data
    assert done.stderr.endswith(data)  # After any notice about this host.


def test_merged_streams_keep_their_order(user):
    script = "for n in $(seq 200); do echo $n; echo $n >&2; done"
    done = user.sh(script, stderr=subprocess.STDOUT, log=False)
    assert done.stdout.split() == [str(n) for n in range(1, 201) for _ in "12"]


@pytest.mark.parametrize("feed", ["{} < lines", "cat lines | {}"])
def test_input_that_the_command_does_not_read_is_left_for_the_next_reader(user, feed):
    (user.work / "lines").write_text("one\ntwo\nthree\n")
    run = shlex.quote(SANDBOX_RUN)
    script = f"({run} true; {run} sh -c 'read x; echo got $x'; cat)"
    assert user.host("sh", "-c", feed.format(script)).stdout == "got one\ntwo\nthree\n"


def test_no_input_is_not_turned_into_a_pipe(user):
    assert user.sh("test -c /dev/stdin").returncode == 0


def test_closed_streams_are_no_trouble(user):
    script = f"{shlex.quote(SANDBOX_RUN)} sh -c 'echo x; echo y > made; exit 3' <&- >&- 2>&-"
    assert user.host("sh", "-c", script).returncode == 3
    assert (user.work / "made").read_text() == "y\n"


def test_a_reader_that_leaves_gives_the_command_a_broken_pipe(user):
    run = user.start("yes")
    run.stdout.readline()
    run.stdout.close()
    assert run.wait(60) == 128 + signal.SIGPIPE


def test_output_that_cannot_be_written_is_a_failure(user):
    with open("/dev/full", "w") as full:
        done = user.run("echo", "lost", stdout=full)
    assert done.returncode == 125
    assert "No space left on device" in done.stderr


@pytest.mark.parametrize(
    ("command", "code", "reason"),
    [
        (["true"], 0, "exited"),
        (["sh", "-c", "exit 124"], 124, "exited"),
        (["sh", "-c", "kill -SEGV $$"], 139, "signalled"),
        (["./no-shebang"], 9, "exited"),
        (["./data"], 126, "not-executable"),
        (["no-such-program"], 127, "not-found"),
    ],
)
def test_the_exit_status_and_the_typed_reason(user, command, code, reason):
    (user.work / "data").touch()
    (user.work / "no-shebang").write_text("exit 9")
    (user.work / "no-shebang").chmod(0o755)
    path = user.base / "result.json"
    done = user.run(*command, flags=["--result-json", path])
    result = json.loads(path.read_text())
    assert (done.returncode, result["exit_code"], result["reason"]) == (code, code, reason)
    assert result["audit_hash"] == user.events()[-1]["hash"]
    assert (f"sandbox-run: {command[0]}: " in done.stderr) == reason.startswith("not")


def test_the_command_cannot_forge_a_result_in_its_workspace(user):
    script = "rm -f result.json; echo forged > result.json; mv result.json x; exit 3"
    user.sh(script, flags=["--result-json", "result.json"])
    assert json.loads((user.work / "result.json").read_text())["status"] == 3


@pytest.mark.parametrize("name", ["INT", "TERM", "HUP", "USR1"])
def test_signals_reach_the_command(user, name):
    run = user.start("sh", "-c", f"trap 'exit 42' {name}; echo up; sleep 600 & wait")
    run.stdout.readline()
    run.send_signal(signal.Signals[f"SIG{name}"])
    assert run.wait(60) == 42


def test_a_command_starts_with_no_signal_ignored_or_blocked(user):
    masks = user.run("grep", "-E", "^Sig(Ign|Blk)", "/proc/self/status").stdout.split()[1::2]
    assert [int(mask, 16) & 0x7FFFFFFF for mask in masks] == [0, 0]


def test_the_time_limit_ends_the_run_and_is_named(user):
    policy = {"process": {"limits": {"time": "1s"}}}
    done = user.sh("trap '' TERM; sleep 600", policy=policy)
    assert done.returncode == 124
    assert "process.limits.time" in done.stderr


def test_the_run_ends_with_its_command_whatever_is_left_in_the_background(user):
    done = user.sh("sleep 600 & echo done")
    assert (done.returncode, done.stdout) == (0, "done\n")


def test_a_signal_during_set_up_leaves_nothing(user):
    os.mkfifo(policy := user.base / "policy.yaml")
    run = user.start("echo", "ran", policy=policy)
    with open(policy, "w"):
        run.terminate()
        assert run.wait(60) == 128 + signal.SIGTERM
    assert run.communicate() == ("", "")
    wait_for(lambda: not list(user.tmp.glob("*/*")))


def test_a_full_stderr_does_not_stall_the_time_limit(user):
    script = "while :; do unshare -U true 2>/dev/null; sleep 0.1; done"
    reader, writer = os.pipe()
    os.write(writer, bytes(fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ)))
    policy = {"process": {"limits": {"time": "1s"}}}
    run = user.start("sh", "-c", script, policy=policy, stderr=writer)
    os.close(writer)
    with open(reader, "rb") as stderr:
        wait_for(lambda: user.log.exists() and "process.limits.time" in user.log.read_text())
        stderr.read()
    assert run.wait(60) == 124


def test_the_log_and_the_result_can_go_to_standard_streams(user):
    flags = ["--audit-log", "/dev/stderr", "--result-json", "/dev/stdout"]
    done = user.run("true", flags=flags, log=False)
    assert json.loads(done.stdout)["reason"] == "exited"
    assert '"kind":"close"' in done.stderr
