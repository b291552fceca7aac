"""What must hold on every runtime, each really booted. A boot is dear, so most tests share one."""

import fcntl
import json
import os
import random
import signal
import socket
import struct
import subprocess
import termios
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from sandbox_runner import Sandbox
from sandbox_runner.host.checklist.report import PROBES
from sandbox_runner.inside.processes import all_tasks, read, read_task, with_descendants
from support.origin import Origin
from support.sandbox import SANDBOX_GATEWAY, account, wait_for

pytestmark = pytest.mark.timeout(600)

STATUS = "curl -s -o /dev/null -w '%{http_code}'"

# Where files do not come into it, a block image would only repeat QEMU's boot.
each_kernel = pytest.mark.parametrize("runtime", ["namespaces", "gvisor", "qemu"], indirect=True)


def network(origin, *more):
    rules = [f"GET {origin.url('/v1')} -> allow", *more]
    return {"rules": rules, "private": ["127.0.0.0/8"]}


def cpu_quota(pid):
    """Microseconds in each 100,000."""
    lines = (line.split(":", 2) for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines())
    paths = {name: path for _, names, path in lines for name in names.split(",")}
    file = f"cpu{paths['cpu']}/cpu.cfs_quota_us" if "cpu" in paths else f"{paths['']}/cpu.max"
    return int(Path(f"/sys/fs/cgroup/{file}").read_text().split()[0])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


@pytest.fixture(scope="module")
def live(runtime):
    with (
        account() as user,
        Origin(user.base / "origin") as origin,
        Origin(user.base / "origin", tls=False) as local,
    ):
        (user.home / ".ssh").mkdir()
        (user.home / ".ssh/id_ed25519").write_text("key")
        (user.work / ".env").write_text("secret")
        (user.work / "vendor").mkdir()
        (user.work / "vendor/lib").write_text("theirs")
        subprocess.run(["git", "init", "-q", user.work], check=True)
        port = free_port()
        parts = runtime.policy(
            filesystem={"absent": [".env"]},
            network={
                **network(origin, f"GET {local.url('/', 'localhost')} -> allow"),
                "publish": [port],
            },
            inference={
                "backends": [
                    {
                        "api": "openai",
                        "url": origin.url("/v1", "other.example.com"),
                        "models": ["m"],
                    }
                ]
            },
            limits={"open-files": 300},
        )
        parts["filesystem"]["read"] = [*parts["filesystem"].get("read", ["/usr"]), "vendor"]
        policy = user.write_policy(parts).rename(user.work / "policy.yaml")
        with pytest.MonkeyPatch.context() as patch:
            for name, value in {"HOME": str(user.home), **origin.env, **runtime.env}.items():
                patch.setenv(name, value)
            sandbox = Sandbox(policy, workdir=user.work, audit_log=user.log).__enter__()

        def sh(script, **options):
            done = sandbox.run(["bash", "-c", script], **options)
            return done._replace(stdout=done.stdout.decode(), stderr=done.stderr.decode())

        try:
            yield SimpleNamespace(
                sandbox=sandbox, sh=sh, user=user, origin=origin, local=local, port=port
            )
        finally:
            sandbox.__exit__()


def test_the_command_runs_on_the_kernel_that_the_policy_names(live, runtime):
    seen = live.sh("cat /proc/version").stdout
    assert seen.startswith("Linux version")
    assert (seen == Path("/proc/version").read_text()) == (runtime.name == "namespaces")


def test_all_that_serves_the_sandbox_on_the_host_is_confined(live, runtime):
    live.sh("true")
    ours = with_descendants([read_task(os.getpid())], tasks := all_tasks())
    first = [task for task in ours if task.name in ("sandbox-init", "sandbox-outer")]
    assert first
    inside = with_descendants(first, tasks)
    assert any("qemu" in task.name for task in inside) == (runtime.name == "microvm")
    for task in inside:
        if status := dict(line.split(b":", 1) for line in read(task.pid, "status").splitlines()):
            assert status[b"Uid"].split()[0] != b"0"
            assert (int(status[b"Seccomp"]), int(status[b"NoNewPrivs"])) == (2, 1)
            # gVisor's file server keeps some, in a user namespace that holds only our user.
            assert runtime.name == "gvisor" or not int(status[b"CapPrm"], 16)


def test_a_spawned_command_has_a_terminal_and_folders_come_and_go(live, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/job").write_text("read word; echo $word >/tmp/job/heard; exit 3")
    live.sandbox.copy_in(tmp_path / "in", "/tmp/job")
    with live.sandbox.spawn(["sh", "/tmp/job/job"], terminal=True) as process:
        process.write("hello\n")
        assert process.wait(60)[:2] == (3, b"hello\r\n")
    live.sandbox.copy_out("/tmp/job", tmp_path / "out")
    assert (tmp_path / "out/heard").read_text() == "hello\n"
    sized = live.sandbox.spawn(["stty", "size"], terminal=(100, 30)).wait(60)
    assert sized.stdout == b"30 100\r\n"


def test_all_nine_probes_are_blocked(live):
    live.sh("true")
    (checklist,) = [event for event in live.user.events() if "results" in event]
    assert checklist["results"] == dict.fromkeys(PROBES, "blocked")


def test_streams_carry_every_byte_and_stay_apart(live):
    data = random.Random(1).randbytes(3 << 20)
    done = live.sandbox.run(["sh", "-c", "cat; echo said > /dev/stderr"], stdin=data)
    assert (done.returncode, done.stdout == data, done.stderr) == (0, True, b"said\n")


@pytest.mark.parametrize(
    ("argv", "status"),
    [(["sh", "-c", "exit 7"], 7), (["sh", "-c", "kill -9 $$"], 137), (["./vendor/lib"], 126)]
    + [(["no-such-program"], 127)],
)
def test_exit_status(live, argv, status):
    assert live.sandbox.run(argv).returncode == status


def test_commands_run_side_by_side_and_one_can_time_out(live):
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(live.sh, "sleep 600", timeout=1)
        quick = list(pool.map(lambda n: live.sh(f"echo {n}").stdout, range(4)))
    assert quick == ["0\n", "1\n", "2\n", "3\n"]
    assert slow.result().timed_out


def test_an_allowed_request_passes_and_a_refused_one_never_leaves(live):
    url = live.origin.url
    done = live.sh(
        f"{STATUS} {url('/v1/a')}; {STATUS} --noproxy '*' {url('/v1/b')}; "
        f"{STATUS} -X POST {url('/exfil')}; {STATUS} {url('/v1', 'git.example.com')}"
    )
    assert done.stdout == "200200403403"
    assert [seen.path for seen in live.origin.seen] == ["/v1/a", "/v1/b"]
    refused = [event.get("url", event) for event in done.events if event.get("violation")]
    assert refused == [url("/exfil"), url("/v1", "git.example.com")]


def test_the_hosts_loopback_is_reached_only_through_a_rule(live):
    ruled = f"http://127.0.0.1:{live.local.port}/"
    with Origin(live.user.base / "origin", tls=False) as other:
        done = live.sh(f"{STATUS} --noproxy '*' {ruled} http://127.0.0.1:{other.port}/")
        assert done.stdout.endswith("000") and not other.connections
    assert live.sh(f"{STATUS} --noproxy '*' {live.local.url('/x', 'localhost')}").stdout == "200"
    assert live.local.seen[-1].path == "/x"


def test_a_published_port_answers_on_the_host(live):
    server = f"""
        socket(S, 2, 1, 0); bind(S, pack("Snx12", 2, {live.port})); listen(S, 1); $| = 1;
        print "ready"; accept(C, S); while (<C>) {{ last if /^\\r$/ }}
        print C "HTTP/1.0 200 OK\\r\\n\\r\\ninside"; close(C);
    """
    replies = []

    def fetch(_):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        replies.append(opener.open(f"http://127.0.0.1:{live.port}/", timeout=120).read())

    live.sandbox.run(["perl", "-e", server], on_stdout=fetch)
    assert replies == [b"inside"]


def test_there_is_one_network_device(live):
    lines = live.sh("cat /proc/net/dev").stdout.splitlines()[2:]
    assert sorted(line.split(":")[0].strip() for line in lines) == ["eth0", "lo"]


def test_only_the_policys_paths_are_there(live):
    hidden = [".env", live.user.home / ".ssh/id_ed25519", "/etc/shadow", live.user.log, "/agent"]
    done = live.sh("cat vendor/lib " + " ".join(map(str, hidden)))
    assert done.stdout == "theirs"
    assert done.stderr.count("No such file") == len(hidden)


def test_only_the_policys_paths_can_be_written(live, runtime):
    attempts = {
        "echo x > new": True,
        "echo x > /tmp/new": True,
        "echo x > ~/new": True,
        "echo x > /dev/shm/new": True,
        "echo x > ../new": False,
        "echo x > /usr/new": False,
        "echo x > /dev/new": False,
        "echo x > vendor/lib": False,
        "echo x > .git/hooks/pre-commit": False,
        "echo x > .env": False,
        "rm .env": False,
        "mv vendor moved": False,
        "chmod 4755 new": False,
        "mv .git moved": False,
    }
    results = live.sh("".join(f"({each}); echo $?; " for each in attempts)).stdout.split()
    assert {each: code == "0" for each, code in zip(attempts, results, strict=True)} == attempts
    assert (live.user.work / "new").exists() == runtime.shares
    assert (live.user.work / ".env").read_text() == "secret"


def test_git_commits(live):
    script = "git init -q mine && cd mine && echo x > a && git add a && git commit -qm one"
    who = {
        f"GIT_{role}_{field}": "a"
        for role in ("AUTHOR", "COMMITTER")
        for field in ("NAME", "EMAIL")
    }
    done = live.sh(f"{script} && git log --format=%s", env=who)
    assert (done.stdout, done.stderr) == ("one\n", "")
    assert not [event for event in done.events if event.get("violation")]


def test_a_refused_system_call_fails_and_is_logged(live):
    done = live.sandbox.run(["perl", "-e", "syscall(101, 0, 0, 0, 0); print $! + 0"])
    assert done.stdout == b"1"
    assert [e["syscall"] for e in done.events if e.get("violation")] == ["ptrace"]


def test_a_daemon_is_killed_and_logged(live):
    script = "setsid -f sh -c 'echo $$; exec sleep 600 >&-' 2>&- | head -1"
    pid = live.sh(script).stdout.strip()
    wait_for(lambda: any(e["kind"] == "daemon" for e in live.user.events()), "the event")
    wait_for(lambda: live.sh(f"kill -0 {pid}").returncode, "its death")


def test_open_files_are_capped(live):
    assert live.sh("ulimit -Hn").stdout == "300\n"


def test_the_command_line_passes_streams_signals_and_status_and_keeps_the_work(runtime, user):
    (user.work / "old").write_text("old")
    script = (
        'trap "exit 9" TERM; read line; mv old new; echo err >&2; echo "$line"; sleep 600 & wait'
    )
    child = user.start(
        "sh", "-c", script, policy=runtime.policy(), env=runtime.env, stdin=subprocess.PIPE
    )
    child.stdin.write("hello\n")
    child.stdin.flush()
    assert child.stdout.readline() == "hello\n"
    child.send_signal(signal.SIGTERM)
    assert "err\n" in child.communicate()[1]
    assert child.returncode == 9
    assert {path.name: path.read_text() for path in user.work.iterdir()} == {"new": "old"}


@each_kernel
def test_hogs_stop_at_their_caps_and_each_cap_is_named(runtime, user):
    hogs = r"""
        dd if=/dev/zero of=/tmp/hog bs=1M count=64 2>&-; perl -le 'print -s "/tmp/hog"'
        perl -le 'for (1..80) { $p = fork // next; $p or sleep(60), exit; push @p, $p }
                  print 0 + @p; sleep 1; kill 9, @p; 1 while wait > 0'
    """
    memory = """perl -e 'push @m, "x" x (1 << 22) for 1..200; print "not stopped"'"""
    policy = runtime.policy(limits={"pids": 20, "memory": "64MiB"})
    # Under gVisor the memory cap can end the whole sandbox, so that hog has one to itself.
    scripts = [hogs, memory] if runtime.name == "gvisor" else [hogs + memory]
    runs = [user.sh(each, policy=policy, env=runtime.env, timeout=500) for each in scripts]
    written, forked = map(int, "".join(run.stdout for run in runs).split())
    assert 8 << 20 < written <= 16 << 20
    assert 14 < forked <= 18
    assert runs[-1].returncode in ((125, 1) if runtime.name == "gvisor" else (137,))
    for cap in ("scratch: 16MiB", "pids: 20", "memory: 64MiB"):
        assert "".join(run.stderr for run in runs).count(f"(process.limits.{cap})") == 1


@each_kernel
def test_a_terminal_has_its_size_its_input_and_its_interrupt(runtime, user):
    master, slave = os.openpty()
    fcntl.ioctl(master, termios.TIOCSWINSZ, struct.pack("4H", 30, 100, 0, 0))
    script = 'stty size; read word; echo "got $word"; exec sleep 600'
    argv = ["setsid", "--ctty", *user.command("sh", "-c", script, policy=runtime.policy())]
    child = user.popen(argv, env=runtime.env, stdin=slave, stdout=slave, stderr=slave)
    os.close(slave)
    with open(master, "r+b", buffering=0) as terminal:
        shown = b""
        for awaited, typed in ((b"30 100", b"it\r"), (b"got it", b"\x03")):
            while awaited not in shown:
                shown += terminal.read(4096)
            terminal.write(typed)
        if b"this runsc is old" in shown:  # It has said that Ctrl-C does not work.
            child.send_signal(signal.SIGINT)
        assert child.wait(120) == -signal.SIGINT


@each_kernel
def test_a_busy_loop_is_under_the_cpu_cap_and_the_time_limit_ends_it(runtime, user):
    policy = runtime.policy(limits={"time": "3s", "cpu": 0.9})
    child = user.start("sh", "-c", "while :; do :; done", policy=policy, env=runtime.env)
    wait_for(lambda: user.log.exists() and '"start"' in user.log.read_text(), "the start", 500)
    # How much a cap slows a loop depends on the load, so look at where the loop runs.
    tasks = with_descendants([read_task(child.pid)], all_tasks())
    (first,) = [task for task in tasks if task.name in ("sandbox-init", "sandbox-outer")]
    assert {cpu_quota(task.pid) for task in with_descendants([first], tasks)} == {90_000}
    assert child.wait(120) == 124


def test_a_violation_is_quarantined_with_evidence(runtime, user, origin):
    script = (
        f"echo x > loot; sleep 600 & curl -s {origin.url('/v1/before')}; "
        f"curl -s -X POST {origin.url('/exfil')}; curl -s {origin.url('/v1/after')}; wait"
    )
    policy = runtime.policy(network=network(origin), **{"on-violation": "quarantine"})
    result = user.base / "result.json"
    env, flags = {**origin.env, **runtime.env}, ["--result-json", result]
    done = user.sh(script, policy=policy, env=env, flags=flags, timeout=500)
    assert done.returncode == 123, done.stderr
    assert [seen.path for seen in origin.seen] == ["/v1/before"]
    evidence = Path(json.loads(result.read_text())["evidence"])
    assert ["sleep", "600"] in [
        each["argv"] for each in json.loads((evidence / "processes.json").read_text())["processes"]
    ]
    assert str(user.work / "loot") in (evidence / "changes.json").read_text()
    assert user.host(SANDBOX_GATEWAY, "audit", "verify", user.log).returncode == 0
    assert not any(user.tmp.glob("*/*")), os.listdir(user.tmp)
