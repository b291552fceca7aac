"""`ps`, `exec` and `stop`, and mapped ports. Each account sees only its own runs."""

import json
import re
import signal
import socket
import sys
import urllib.request

import pytest

from sandbox_runner import SandboxEnded
from sandbox_runner.host import store
from support.sandbox import SANDBOX_GATEWAY, USERS, account, wait_for
from support.window import Window

WAITING = "echo up; exec sleep 120"
DIAL = """
import socket, sys
sock = socket.socket(socket.AF_UNIX)
print("unreachable" if sock.connect_ex("\\0" + sys.argv[1]) else "served" if sock.recv(1) else "no")
"""
STATUS = "grep -E '^(Uid|Gid|Cap|NoNewPrivs|Seccomp)' /proc/self/status"
CONFINEMENT = f"{STATUS}; readlink /proc/self/ns/*; cat /proc/self/cgroup; ulimit -a; env | sort"


def tool(user, *words, **options):
    return user.host(SANDBOX_GATEWAY, *words, **options)


def listed(user):
    return [json.loads(line) for line in tool(user, "ps", "--json").stdout.splitlines()]


def start(user, script=WAITING, **options):
    run = user.start("sh", "-c", script, **options)
    assert run.stdout.readline() == "up\n", run.stderr.read()
    return run, user.events()[-1]["sandbox"]


def address_of(user, sandbox, monkeypatch):
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(user.home))
    with monkeypatch.context() as patch:
        patch.setattr("os.geteuid", lambda: user.uid)
        return store.control_address(sandbox)[1:]


@pytest.fixture(scope="module")
def live():
    with account("unprivileged") as user:
        yield user, start(user, f"({CONFINEMENT}) > first; {WAITING}")[1]


def test_exec_is_confined_like_the_command_and_is_logged(live):
    user, sandbox = live
    (secret := user.home / "secret").write_text("hidden")
    script = f"{CONFINEMENT}; cat >&2; cat {secret} >&2; exit 7"
    done = tool(user, "exec", sandbox[:5], "--", "sh", "-c", script, input="typed", env={"A": 1})
    assert (done.returncode, done.stdout) == (7, (user.work / "first").read_text())
    assert "Seccomp:\t2" in done.stdout
    assert done.stderr.startswith("typed") and "hidden" not in done.stderr
    began, ended = [event for event in user.events() if event["kind"] == "exec"][-2:]
    assert (began["program"], began["uid"], ended["status"]) == ("sh", user.uid, 7)
    assert str(secret) not in user.log.read_text()


def test_exec_has_a_terminal_of_its_own(live):
    user, sandbox = live
    with Window(user, SANDBOX_GATEWAY, "exec", sandbox, "--", "bash", "--norc") as window:
        window.expect(r"\$ ")
        window.type("stty size; sh -c 'echo as$0; exec sleep 100' leep\r")
        window.expect("(?s)24 100.*asleep")
        window.resize(30, 60)
        window.type("\x03")
        window.expect(r"\$ ")
        window.type("until stty size | grep 60; do sleep 0.1; done; exit 3\r")
        window.expect("30 60")
        assert window.process.wait(60) == 3


def test_no_sandbox_and_no_other_user_is_served(live, monkeypatch):
    user, sandbox = live
    dial = ("python3", "-c", DIAL, address_of(user, sandbox, monkeypatch))
    assert user.host(*dial).stdout == "served\n"
    assert tool(user, "exec", sandbox, "--", *dial).stdout == "unreachable\n"
    assert user.host("unshare", "--map-current-user", *dial).stdout == "no\n"
    with account(USERS[0]) as other:
        assert other.host(*dial).stdout == ("served\n" if other.uid == user.uid else "no\n")


def test_ports_are_mapped_told_listed_and_freed_by_stop(user):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        fixed = probe.getsockname()[1]
    (user.work / "page").write_text("served")
    server = "python3 -uc 'import http.server as h; h.test(h.SimpleHTTPRequestHandler, port=3000)'"
    policy = {"network": {"publish": [f"{fixed}:3000", "0:3000"]}}
    run, sandbox = start(user, f"echo up; exec {server}", policy=policy)
    assert "Serving" in run.stdout.readline()
    row = wait_for(lambda: re.search(rf"{sandbox} .*running.*", tool(user, "ps").stdout))[0]
    ports = {int(port) for port in re.findall(r"(\d+):3000", row)}
    assert len(ports) == 2 and fixed in ports and str(user.work) in row
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for port in ports:
        with direct.open(f"http://127.0.0.1:{port}/page") as reply:
            assert reply.read() == b"served"

    assert tool(user, "stop", sandbox).stdout == f"stopped {sandbox}\n"
    socket.create_server(("127.0.0.1", fixed)).close()
    told = run.communicate(timeout=60)[1]
    assert run.returncode == 143 and "stopped by" in told
    assert f"port 3000 is published on 127.0.0.1:{(ports - {fixed}).pop()}" in told
    assert [e["reason"] for e in user.events() if e["kind"] == "end"] == ["stopped"]


@pytest.mark.long
def test_bad_orders_are_explained(live):
    user, sandbox = live
    for words, status, text in [
        (["exec", sandbox, "--", "no-such-program"], 127, "no-such-program: not found"),
        (["exec", sandbox], 125, "no command"),
        (["exec", "zz", "--", "true"], 125, "no live sandbox"),
        (["stop", ""], 2, "no live sandbox"),
        (["stop", sandbox, "zz"], 2, "no live sandbox"),
        (["stop", sandbox, "--grace", "soon"], 2, "not a length of time"),
    ]:
        done = tool(user, *words)
        assert (done.returncode, text in done.stderr) == (status, True), done.stderr
    assert tool(user, "exec", sandbox, "--", "echo", "--", "-h").stdout == "-- -h\n"


@pytest.mark.long
@pytest.mark.parametrize(("sent", "felt"), [("TERM", "TERM"), ("KILL", "HUP")])
def test_a_signal_reaches_the_command_and_so_does_the_loss_of_its_client(live, sent, felt):
    user, sandbox = live
    script = f"trap 'touch {felt}; exit' {felt}; echo up; while :; do sleep 0.1; done 2>/dev/null"
    client = user.popen([SANDBOX_GATEWAY, "exec", sandbox, "--", "sh", "-c", script])
    assert client.stdout.readline() == "up\n"
    client.send_signal(signal.Signals[f"SIG{sent}"])
    wait_for((user.work / felt).exists)


@pytest.mark.long
def test_stop_gives_time_then_kills_and_keeps_the_work(anyone):
    script = "trap 'echo saved > note' TERM; echo up; while :; do sleep 0.1; done"
    patch, result = anyone.base / "out.patch", anyone.base / "result.json"
    run, sandbox = start(anyone, script, flags=["--patch-out", patch, "--result-json", result])
    assert tool(anyone, "stop", sandbox, "--grace", "2s").returncode == 0
    assert run.wait(60) == 143
    assert "+saved" in patch.read_text()
    assert json.loads(result.read_text())["reason"] == "stopped"
    assert tool(anyone, "audit", "verify", anyone.log).returncode == 0
    assert listed(anyone) == []


@pytest.mark.long
def test_a_violation_in_an_exec_ends_the_sandbox(user):
    run, sandbox = start(user, policy={"on-violation": "quarantine"})
    assert tool(user, "exec", sandbox, "--", "strace", "true").returncode == 123
    assert run.wait(60) == 123


@pytest.mark.long
def test_a_command_cannot_outlive_a_stop_by_having_itself_rebuilt(user):
    script = "trap 'strace true' TERM; echo up; while :; do sleep 0.1; done"
    run, sandbox = start(user, script, policy={"on-violation": "rebuild"})
    assert tool(user, "stop", sandbox).returncode == 0
    assert run.wait(60) == 123


@pytest.mark.long
def test_a_paused_run_is_listed_and_keeps_no_order(user):
    run, sandbox = start(user)
    run.send_signal(signal.SIGSTOP)
    assert listed(user) == [{"id": sandbox, "pid": run.pid, "state": "paused"}]
    assert "is paused" in tool(user, "stop", sandbox).stderr
    run.send_signal(signal.SIGCONT)
    assert tool(user, "exec", sandbox, "--", "sleep", "1").returncode == 0


@pytest.mark.long
def test_a_socket_that_is_not_this_users_is_not_taken_for_a_run(monkeypatch):
    with account("unprivileged") as user:
        listen = "import socket, sys, time; s = socket.socket(1); s.bind('\\0' + sys.argv[1]); "
        listen += "s.listen(); print(flush=True); time.sleep(60)"
        for prefix, sandbox in (([], "a" * 12), (["unshare", "--map-current-user"], "b" * 12)):
            name = address_of(user, sandbox, monkeypatch)
            user.popen([*prefix, sys.executable, "-c", listen, name]).stdout.readline()
        assert [each["id"] for each in listed(user)] == ["a" * 12]


@pytest.mark.long
def test_a_sandbox_of_the_api_is_joined_and_stopped(user, make):
    with make({"network": {"publish": ["0:3000"]}}) as box:
        ((port, inside),) = box.ports
        assert port and listed(user)[0]["ports"] == [{"host": port, "inside": inside}]
        box.write_file("/tmp/note", "inside")
        assert tool(user, "exec", box.id, "--", "cat", "/tmp/note").stdout == "inside"
        assert tool(user, "stop", box.id).returncode == 0
        assert listed(user) == []
        with pytest.raises(SandboxEnded) as ended:
            box.run(["true"])
    assert ended.value.reason == "stopped"
