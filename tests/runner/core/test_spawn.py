import asyncio
import json
import os
import pickle
import signal

import pytest

from sandbox_runner import AsyncSandbox, SandboxEnded, SandboxError
from support.sandbox import wait_for


def sh(script):
    return ["sh", "-c", script]


def read_until(process, wanted):
    seen = b""
    while wanted not in seen:
        assert (data := process.read(30)), seen
        seen += data
    return seen


def test_a_conversation_over_pipes(box):
    with box.spawn(sh("read a; echo got $a; echo odd >&2; cat; test -t 0; exit 3$?")) as process:
        with pytest.raises(TimeoutError):
            process.read(0.01)
        process.write("one\n")
        assert process.read(30) == b"got one\n"
        assert process.read(30, stderr=True) == b"odd\n"
        with pytest.raises(TimeoutError):
            process.wait(0.01)
        with pytest.raises(ValueError, match="no terminal"):
            process.resize(1, 1)
        process.write(data := os.urandom(3 << 20))  # Far more than the pipes hold, and unread.
        process.close_stdin()
        assert process.wait(30)[:5] == (31, data, b"", False, False)
        assert not process.running
        with pytest.raises(BrokenPipeError):
            process.write("late")


def test_each_terminal_is_its_commands_own(box):
    script = "trap 'stty size' WINCH; echo $TERM $(stty size) >/dev/tty; while :; do read a; done"
    with box.spawn(sh(script), terminal=(100, 30)) as one, box.spawn(["cat"], terminal=True) as two:
        assert read_until(one, b"\n") == b"xterm-256color 30 100\r\n"
        one.resize(50, 10)
        read_until(one, b"10 50")
        one.write("\x03")
        assert one.wait(30).returncode == 128 + signal.SIGINT
        two.write("é\n")
        two.close_stdin()
        assert two.wait(30)[:2] == (0, "é\r\né\r\n".encode())


def test_a_terminals_last_output_is_not_lost(box):
    lines = box.spawn(["seq", "20000"], terminal=True).wait(30).stdout.split()
    assert lines == [b"%d" % number for number in range(1, 20001)]


def test_signals_kills_and_timeouts(box):
    process = box.spawn(sh("trap 'exit 7' TERM; echo up; while :; do sleep 0.01; done"))
    process.read(30)
    with pytest.raises(ValueError):
        process.signal(999)
    process.signal(signal.SIGTERM)
    assert process.wait(30).returncode == 7
    process.signal(signal.SIGTERM)

    search = sh("grep -qs '[7]7123' /proc/[0-9]*/cmdline")
    with box.spawn(sh("sleep 77123 & echo up; wait")) as process:
        process.read(30)
        assert box.run(search).returncode == 0
    assert (process.wait().returncode, process.wait().timed_out) == (137, False)
    assert box.run(search).returncode == 1
    assert box.spawn(["sleep", "60"], timeout=0.05).wait(30)[::3] == (124, True)


@pytest.mark.parametrize("terminal", [False, True])
def test_a_command_that_cannot_start_says_why_and_keeps_no_descriptor(box, terminal):
    before = len(os.listdir("/proc/self/fd"))
    missing = box.spawn(["no-such-program"], terminal=terminal).wait(30)
    assert missing.returncode == 127
    assert missing[1 if terminal else 2] == b"no-such-program: not found\n"
    with pytest.raises(FileNotFoundError, match="nowhere"):
        box.spawn(["true"], cwd="nowhere", terminal=terminal).wait(30)
    wait_for(lambda: len(os.listdir("/proc/self/fd")) <= before)


def test_the_end_of_long_output_can_be_kept(box):
    count = ["seq", "100000"]
    assert box.run(count, max_output=13, keep="end")[1::3] == (b"99999\n100000\n", True)
    assert box.run(count, max_output=4)[1::3] == (b"1\n2\n", True)
    assert box.run(["echo", "abc"], max_output=4, keep="end")[1::3] == (b"abc\n", False)
    assert box.spawn(count, max_output=7).wait(30)[1::3] == (b"100000\n", True)
    with pytest.raises(ValueError, match="keep"):
        box.run(count, keep="tail")


def test_a_result_has_its_costs_and_a_json_form(box):
    work = "import time\nheld = b'x' * (80 << 20)\nwhile time.process_time() < 0.2: pass"
    busy = box.run(sh('python3 -c "$0"; printf "a\\377"') + [work])
    idle = box.run(["sleep", "0.2"])
    assert busy.cpu_seconds >= 0.19 > idle.cpu_seconds and idle.seconds >= 0.2
    assert busy.peak_memory > 80 << 20 > idle.peak_memory
    assert json.loads(pickle.loads(pickle.dumps(busy)).to_json()) == {
        "version": 1,
        "returncode": 0,
        "stdout": "a\ufffd",
        "stderr": "",
        "timed_out": False,
        "truncated": False,
        "events": [],
        "seconds": busy.seconds,
        "cpu_seconds": busy.cpu_seconds,
        "peak_memory": busy.peak_memory,
    }
    assert len(busy) == 6  # As released.


def test_closing_the_sandbox_ends_its_processes(make):
    with make() as box:
        process = box.spawn(["cat"], terminal=True)
    with pytest.raises(SandboxEnded) as ended:
        process.wait(30)
    assert ended.value.reason == "closed"
    with pytest.raises(SandboxError, match="not open"):
        box.spawn(["true"])


def test_a_quarantine_is_raised_though_nobody_waited(make):
    with pytest.raises(SandboxEnded) as ended, make({"on-violation": "quarantine"}) as box:
        process = box.spawn(sh("curl -so /dev/null https://unlisted.example.com/; sleep 60"))
        wait_for(lambda: not process.running)
    assert ended.value.reason == "quarantined"


async def test_cancelled_calls_lose_nothing_and_the_command_goes_on(box):
    async with await AsyncSandbox(box).spawn(sh("read a; echo $a; exec sleep 60")) as process:
        for call in (process.read(), process.wait()):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(call, 0.02)
        await process.write("one\n")
        assert await process.read(30) == b"one\n"
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(process.write(bytes(1 << 20)), 0.1)
        assert process.running
        await process.signal(signal.SIGTERM)
        assert (await process.wait(30)).returncode == 143
        assert await process.read() == b""
