import asyncio
import errno
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandbox_policy.errors import PolicyError
from sandbox_runner import Sandbox, SandboxEnded, SandboxError
from support.gateway import Gateway
from support.gateway import policy as gateway_policy
from support.sandbox import CHECKOUT, wait_for

REFUSED = ["curl", "-s", "https://unlisted.example.com/"]


def sh(script):
    return ["sh", "-c", script]


def running(marker):
    return sh(f"grep -qs '[{marker[0]}]{marker[1:]}' /proc/[0-9]*/cmdline")


def test_commands_share_one_sandbox(box):
    assert box.run(sh("echo kept > /tmp/state; echo out; echo err >&2; exit 3"))[:5] == (
        3,
        b"out\n",
        b"err\n",
        False,
        False,
    )
    assert box.run(["cat", "/tmp/state"]).stdout == b"kept\n"
    assert box.run(sh("kill -9 $$")).returncode == 137


def test_stdin_cwd_and_env(box):
    data = os.urandom(2 << 20)
    assert box.run(["cat"], stdin=data).stdout == data
    assert box.run(["cat"], stdin="").stdout == b""
    assert box.run(["true"], stdin=data).returncode == 0
    box.run(["mkdir", "sub"])
    result = box.run(sh("pwd; echo $X"), cwd="sub", env={"X": "y"})
    assert result.stdout.decode().split() == [f"{box.workdir}/sub", "y"]
    assert box.run(sh("pwd; echo $X")).stdout.decode().split() == [box.workdir]


def test_bad_arguments_raise_and_leave_the_sandbox_alive(box):
    for argv, options in (("ls -l", {}), ([], {}), (["a\0b"], {}), (["true"], {"env": {"=": ""}})):
        with pytest.raises(ValueError):
            box.run(argv, **options)
    with pytest.raises(FileNotFoundError, match="nowhere"):
        box.run(["true"], cwd="nowhere")
    missing = box.run(["no-such-program"])
    assert (missing.returncode, missing.stderr) == (127, b"no-such-program: not found\n")
    assert box.run(["true", "x" * (1 << 20)]).returncode == 126


def test_output_is_streamed_while_the_command_runs(box):
    script = "echo ready; until test -e /tmp/heard; do sleep 0.01; done"
    result = box.run(sh(script), on_stdout=lambda _: box.write_file("/tmp/heard", ""), timeout=60)
    assert (result.returncode, result.stdout) == (0, b"ready\n")


def test_output_past_the_cap_is_dropped_but_still_streamed(box):
    chunks = []
    result = box.run(sh("yes | head -c 1000000"), max_output=4, on_stdout=chunks.append)
    assert (result.returncode, result.stdout, result.truncated) == (0, b"y\ny\n", True)
    assert sum(map(len, chunks)) == 1000000
    assert not box.run(["printf", "abcd"], max_output=4).truncated


def test_a_timeout_kills_the_commands_whole_tree_and_nothing_else(box):
    box.run(sh("sleep 6001 &"))
    script = "sleep 6002 & (sleep 6002 &); setsid sleep 6002 & trap '' TERM; wait"
    result = box.run(sh(script), timeout=0.5)
    assert (result.returncode, result.timed_out) == (124, True)
    wait_for(lambda: box.run(running("6002")).returncode)
    assert box.run(running("6001")).returncode == 0


def test_a_listener_that_raises_kills_the_command(box):
    with pytest.raises(ZeroDivisionError):
        box.run(sh("echo up; sleep 6003"), on_stdout=lambda _: 1 / 0)
    wait_for(lambda: box.run(running("6003")).returncode)


def test_a_background_job_outlives_its_command_and_may_keep_writing(box):
    job = "until test -e /tmp/go; do sleep 0.01; done; seq 100000 && touch /tmp/wrote"
    assert box.run(sh(f"({job}) & echo started")).stdout == b"started\n"
    box.write_file("/tmp/go", "")
    wait_for(lambda: box.run(["test", "-e", "/tmp/wrote"]).returncode == 0)


def test_commands_run_at_the_same_time(box):
    meet = "touch /tmp/m-$0; until test $(ls /tmp/m-* | wc -l) = 8; do sleep 0.05; done; echo $0"
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda n: box.run([*sh(meet), str(n)], timeout=60), range(8))
    assert [int(result.stdout) for result in results] == list(range(8))


def test_a_result_has_the_events_of_its_own_time(box):
    (event,) = (e for e in box.run(REFUSED).events if e.get("violation"))
    assert (event["sandbox"], event["policy"]) == (box.id, box.policy.digest)
    assert "unlisted.example.com" in event["url"]
    assert box.run(["true"]).events == []


def test_files_are_read_and_written_with_a_commands_rights(box):
    data = os.urandom(1 << 20)
    box.write_file("new/dir/blob", data)
    assert box.read_file(f"{box.workdir}/new/dir/blob") == data
    host_file = os.path.join(os.path.dirname(box.workdir), "host-only")
    with open(host_file, "w") as file:
        file.write("private")
    box.run(sh(f"ln -s {host_file} link; mkfifo fifo; echo x > sealed; chmod 0 sealed"))
    for path, code in {
        "link": errno.ENOENT,
        "new": errno.EISDIR,
        "fifo": errno.EINVAL,
        "sealed": errno.EACCES,
        "/proc/1/environ": errno.EACCES,
        "/proc/self/mem": errno.EACCES,
    }.items():
        with pytest.raises(OSError) as caught:
            box.read_file(path)
        assert (caught.value.errno, caught.value.filename) == (code, path)
    for path in ("link", "/usr/planted", "fifo", "sealed"):
        with pytest.raises(OSError):
            box.write_file(path, "x")
    with pytest.raises(OSError, match="larger than 10 bytes"):
        box.read_file("new/dir/blob", max_bytes=10)
    with open(host_file) as file:
        assert file.read() == "private"


def test_a_sandbox_outlives_the_thread_that_made_it(make):
    sandbox = make()

    def start():
        sandbox.__enter__().run(sh("(until test -e go; do sleep 0.01; done; touch finished) &"))

    thread = threading.Thread(target=start)
    thread.start()
    thread.join()
    try:
        wait_for(lambda: not os.path.exists(f"/proc/self/task/{thread.native_id}"))
        sandbox.write_file("go", "")
        wait_for(lambda: os.path.exists(f"{sandbox.workdir}/finished"))
    finally:
        sandbox.__exit__()


def test_a_closed_sandbox_leaves_no_descriptor_thread_or_file(make, user):
    def held():
        return len(os.listdir("/proc/self/fd")), threading.active_count()

    def use():
        with make() as box:
            box.run(sh("sleep 600 &"))
            box.run(["sleep", "600"], timeout=0.05)
            box.write_file("x", "y")
        return box

    use()
    before = held()
    closed = use()
    wait_for(lambda: all(now <= then for now, then in zip(held(), before, strict=True)))
    assert list(user.tmp.glob("*/*")) == []
    with pytest.raises(SandboxError, match="not open"):
        closed.run(["true"])


def test_closing_a_sandbox_wakes_a_command_on_another_thread(make):
    started = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        with make() as box:
            call = pool.submit(box.run, sh("echo; sleep 600"), on_stdout=lambda _: started.set())
            assert started.wait(60)
        assert call.exception(60).reason == "closed"


def test_the_time_limit_covers_the_sandboxs_whole_life(make):
    with make({"process": {"limits": {"time": "1s"}}}) as box:
        for argv in (["sleep", "600"], ["true"]):
            with pytest.raises(SandboxEnded) as caught:
                box.run(argv)
            assert caught.value.reason == "time-limit"


def test_a_quarantine_raises_with_its_evidence(make):
    with make({"on-violation": "quarantine"}) as box:
        with pytest.raises(SandboxEnded) as caught:
            box.run(REFUSED)
        assert caught.value.reason == "quarantined"
        assert os.path.isdir(caught.value.evidence)
        with pytest.raises(SandboxEnded):
            box.run(["true"])


def test_a_quarantine_that_no_call_has_seen_is_raised_on_closing(make, user):
    with pytest.raises(SandboxEnded, match="quarantined"):
        with make({"on-violation": "quarantine"}, audit_log=user.log) as box:
            box.run(sh(f"(until test -e go; do sleep 0.01; done; {' '.join(REFUSED)}) &"))
            (user.work / "go").touch()
            wait_for(lambda: '"kind":"end"' in user.log.read_text())


def test_after_a_rebuild_the_next_call_finds_the_first_files(make, user):
    (user.work / "file").write_text("first")
    with make({"on-violation": "rebuild"}) as box:
        box.write_file("file", "spoilt")
        with pytest.raises(SandboxEnded):
            box.run(REFUSED)
        assert box.read_file("file") == b"first"
        box.write_file("file", "good")
    assert (user.work / "file").read_text() == "good"


def test_set_up_runs_under_one_policy_and_the_agent_under_another(make, user, origin, monkeypatch):
    for name, value in origin.env.items():
        monkeypatch.setenv(name, value)
    rules = {"rules": [f"GET {origin.url()} -> allow"], "private": ["127.0.0.0/8"]}
    fetch = sh(f"curl -sf -o fetched {origin.url('/x')} && cp fetched ~/copy")
    with make({"network": rules}, copy_on_write=True) as setup:
        result = setup.run(fetch)
        snapshot = setup.snapshot()
    assert [e["decision"] for e in result.events if e["kind"] == "request"] == ["allow"]
    with snapshot:
        for _ in range(2):
            with make(base=snapshot) as agent:
                assert agent.run(sh("cmp fetched ~/copy && rm fetched")).returncode == 0
                assert agent.run(fetch).returncode != 0
    assert list(user.work.iterdir()) == []


def test_sandboxes_share_a_gateway_and_each_keeps_its_own_policy(make, user, origin):
    def only(path):
        rules = [f"GET {origin.url(path)} -> allow"]
        return make({"network": {"rules": rules, "private": ["127.0.0.0/8"]}}, gateway=hub.address)

    ceiling = gateway_policy([f"GET {origin.url()} -> allow"])
    with Gateway(user.base / "gateway", ceiling, env=origin.env) as hub, only("/a") as a:
        with only("/b") as b:
            codes = [
                box.run(["curl", "-sf", origin.url(path)]).returncode
                for box in (a, b)
                for path in ("/a", "/b")
            ]
    assert codes == [0, 22, 22, 0]


def test_a_bad_policy_or_gateway_raises_our_own_errors(make, user):
    with pytest.raises(PolicyError):
        Sandbox({"filesystem": {}})
    with pytest.raises(SandboxError, match="cannot reach the gateway"):
        make(gateway=str(user.base / "missing.sock")).__enter__()


async def test_async_commands_overlap_and_stream_on_the_loop(make):
    threads = set()
    async with make() as box:
        waiting = box.run(
            sh("echo up; until test -e flag; do sleep 0.01; done; cat flag"),
            on_stdout=lambda _: threads.add(threading.current_thread()),
        )
        result, _ = await asyncio.gather(waiting, box.run(sh("echo x > new; mv new flag")))
        await box.write_file("a", "b")
        assert await box.read_file("a") == b"b"
    assert result.stdout == b"up\nx\n"
    assert threads == {threading.current_thread()}


async def test_cancelling_a_call_kills_its_command(make):
    async with make() as box:
        started = asyncio.Event()
        call = asyncio.create_task(
            box.run(sh("echo; exec sleep 6004"), on_stdout=lambda _: started.set())
        )
        await started.wait()
        call.cancel()
        with pytest.raises(asyncio.CancelledError):
            await call
        assert (await box.run(running("6004"))).returncode != 0


async def test_cancelling_the_start_leaves_nothing(make, user):
    start = asyncio.create_task(make().__aenter__())
    await asyncio.sleep(0)
    start.cancel()
    with pytest.raises(asyncio.CancelledError):
        await start
    assert list(user.tmp.glob("*/*")) == []


def test_a_sandbox_dies_with_its_owner_though_a_fork_holds_its_descriptors(user):
    program = """if 1:
        import os, sys
        from sandbox_runner import Sandbox
        with Sandbox() as box:
            box.run(["sh", "-c", "exec 3>alive; sleep 600 &"])
            if os.fork() == 0:
                sys.stdin.read()
            os._exit(0)
    """
    os.mkfifo(user.work / "alive")
    owner = user.popen([sys.executable, "-c", program], stdin=subprocess.PIPE)
    assert (user.work / "alive").read_text() == ""  # Returns once its last writer is gone.
    assert owner.wait(60) == 0


def test_many_sandboxes_fit_under_a_low_soft_limit_on_descriptors(user):
    program = """if 1:
        import contextlib, resource
        from sandbox_runner import Sandbox
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 4096))
        with contextlib.ExitStack() as stack:
            boxes = [stack.enter_context(Sandbox()) for _ in range(3)]
            print([box.run(["true"]).returncode for box in boxes])
    """
    assert user.host(sys.executable, "-c", program).stdout == "[0, 0, 0]\n"


@pytest.mark.parametrize("number", range(4))
def test_the_documented_examples_run(user, number):
    page = "".join((CHECKOUT / f"docs/{name}.md").read_text() for name in ("python-api", "images"))
    examples = re.findall(r"```python\n(.*?)```", page, re.S)
    done = user.host(sys.executable, "-c", examples[number])
    assert (len(examples), done.returncode) == (4, 0), done.stderr
