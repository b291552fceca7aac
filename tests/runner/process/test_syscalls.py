import json
import os
import random
from pathlib import Path

import pytest

from sandbox_policy import listable, syscalls
from sandbox_policy.errors import PolicyError
from sandbox_policy.sealed import Process
from sandbox_runner.host import syscall_names as names
from sandbox_runner.host.filter import compile_filter
from sandbox_runner.plan.filter import all_but

CALLS = Path(__file__).with_name("calls.py").read_text()
NUMBERS = {
    name: number
    for name in (*syscalls.NEVER, *syscalls.CHECKED)
    if (number := names.number(name)) is not None
}

# Attempt -> the call that its event names. On a host, the kernel answers each in another way.
REFUSED = {
    **{name: name for name in "ptrace process_vm_readv mount open_tree setns".split()},
    **{name: name for name in "unshare clone keyctl add_key".split()},
    **dict.fromkeys(("TIOCSTI", "TIOCSTI, upper half set", "TIOCLINUX"), "ioctl"),
    "chmod setuid": "fchmodat",
    "fchmod set-id": "fchmod",
    **dict.fromkeys(("create setuid", "tmpfile setuid"), "openat"),
    "mknod setuid": "mknodat",
    "own listener": "seccomp",
    **dict.fromkeys(("vsock", "vsock, upper half set", "packet", "raw IP", "netfilter"), "socket"),
}
PRIVILEGED = ("bpf", "init_module")  # A host may refuse these too.
SILENT = ("clone3", "openat2", "io_uring_setup", "from the future")
ALLOWED = ("TIOCGWINSZ", "chmod", "open, mode unused", "tcp", "udp", "unix", "route netlink")


def attempts(run, *extra):
    done = run("python3", "-c", CALLS, json.dumps(NUMBERS), *extra)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_each_refused_call_fails_and_is_one_event(user):
    outside, inside = attempts(user.host), attempts(user.run)
    for attempt in REFUSED:
        assert inside[attempt] in ("EPERM", "EAFNOSUPPORT", "EPROTONOSUPPORT"), attempt
        assert inside[attempt] != outside[attempt], attempt
    assert {inside[attempt] for attempt in PRIVILEGED} == {"EPERM"}
    assert {inside[attempt] for attempt in SILENT} == {"ENOSYS"}
    assert outside["clone3"] == "EINVAL"
    assert [inside[attempt] for attempt in ALLOWED] == [outside[attempt] for attempt in ALLOWED]
    events = [event for event in user.events() if event.get("kind") == "syscall"]
    assert [event["syscall"] for event in events] == [*REFUSED.values(), *PRIVILEGED]
    assert all(event["violation"] and event["domain"] == "process" for event in events)


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="needs the i386 ABI of x86-64")
def test_foreign_abis_are_refused(anyone):
    assert attempts(anyone.host, "i386")["i386"] == "ok"
    inside = attempts(anyone.run, "i386")
    assert (inside["i386"], inside["x32"]) == ("EPERM", "EPERM")
    assert sum("foreign ABI" in event["reason"] for event in anyone.violations()) == 2


def test_a_nested_sandbox_fails_at_once_and_the_event_names_the_call(user):
    assert user.host("unshare", "-Ur", "true").returncode == 0
    done = user.run("unshare", "-Ur", "true")
    assert done.returncode == 1
    assert "own sandbox" in done.stderr
    assert [(e["syscall"], e["program"]) for e in user.violations()] == [("unshare", "unshare")]


def test_the_hint_of_a_refusal_allows_the_call(anyone):
    command = (
        "python3",
        "-c",
        "import ctypes, os; c = ctypes.CDLL(None, use_errno=True); "
        f"c.syscall({names.number('kcmp')}, -1, -1, 0, 0, 0); print(ctypes.get_errno())",
    )
    assert anyone.run(*command).stdout == "1\n"
    assert [e["hint"] for e in anyone.violations()] == ["process.syscalls: {allow: [kcmp]}"]
    policy = {"process": {"syscalls": {"allow": ["kcmp"]}}}
    assert anyone.run(*command, policy=policy).stdout != "1\n"
    assert len(anyone.violations()) == 1


def test_a_policy_can_deny_calls_that_the_probes_use(anyone):
    script = "import socket; socket.socket()"
    assert anyone.run("python3", "-c", script).returncode == 0
    policy = {"process": {"syscalls": {"deny": ["socket", "connect", "socketpair", "prctl"]}}}
    done = anyone.run("python3", "-c", script, policy=policy)
    assert (done.returncode, "PermissionError" in done.stderr) == (1, True), done.stderr
    assert {event["syscall"] for event in anyone.violations()} == {"socket"}


def test_init_and_the_probes_work_with_all_denied_that_a_policy_can_deny(anyone):
    denied = sorted((syscalls.ALLOWED | syscalls.CHECKED) - listable.NEEDED)
    done = anyone.run("sleep", "1", policy={"process": {"syscalls": {"deny": denied}}})
    assert done.returncode != 125, done.stderr
    assert {event["program"] for event in anyone.violations()} == {"sleep"}


def test_a_loop_of_refused_calls_cannot_flood_the_log(anyone):
    script = "import ctypes\nfor _ in range(3000): ctypes.CDLL(None).setns(-1, 0)"
    assert anyone.run("python3", "-c", script).returncode == 0
    counts = [event.get("count") for event in anyone.violations()]
    assert counts == [None] * 100 + [128, 256, 512, 1024, 2048]


def test_optional_netlink_sockets_are_logged_but_are_no_violation(anyone):
    done = anyone.run("python3", "-c", "import socket; socket.socket(16, 3, 9)")
    assert "Protocol not supported" in done.stderr
    assert [e["syscall"] for e in anyone.events() if e.get("kind") == "syscall"] == ["socket"]
    assert anyone.violations() == []


def test_the_command_has_no_privilege(user):
    done = user.run("grep", "-E", "^(Cap|NoNewPrivs|Seccomp:)", "/proc/self/status")
    status = dict(line.split(":\t") for line in done.stdout.splitlines())
    assert (status.pop("NoNewPrivs"), status.pop("Seccomp")) == ("1", "2")
    assert len(status) == 5
    assert {int(value, 16) for value in status.values()} == {0}


@pytest.mark.parametrize(
    ("process", "complaint"),
    [
        (Process(allow_syscalls=("ptrace",)), "stays refused"),
        (Process(allow_syscalls=("move_mount",)), "stays refused"),
        (Process(allow_syscalls=("finit_module",)), "stays refused"),
        (Process(allow_syscalls=("io_uring_setup",)), "stays refused"),
        (Process(allow_syscalls=("unshare",)), "checks on its arguments stay"),
        (Process(allow_syscalls=("ptrac",)), "not a system call"),
        (Process(deny_syscalls=("sendmsg",)), "no command can be started"),
    ],
)
def test_a_list_that_cannot_be_honoured_is_an_error(process, complaint):
    with pytest.raises(PolicyError, match=complaint):
        compile_filter(process)


def test_the_tables_name_real_calls_and_do_not_contradict_each_other():
    tables = (
        syscalls.ALLOWED,
        syscalls.CHECKED,
        listable.OTHERS,
        {*syscalls.PROBED, *syscalls.NEVER},
    )
    every = [name for table in tables for name in table]
    assert len(every) == len(set(every))
    assert listable.NEEDED <= syscalls.ALLOWED | syscalls.CHECKED
    resolve = names.libseccomp().resolve_syscall
    assert [name for name in every if name not in syscalls.NUMBERS and resolve(0, name) == -1] == []


def test_all_but_matches_exactly_the_other_numbers():
    rng = random.Random(1)
    for _ in range(50):
        base = rng.getrandbits(32)
        values = {base ^ rng.getrandbits(rng.choice((3, 8, 32))) for _ in range(rng.randint(1, 5))}
        pairs = all_but(values)
        near = {value ^ 1 << bit for value in values for bit in range(32)}
        for number in values | near | {rng.getrandbits(32) for _ in range(50)}:
            assert any(number & mask == value for mask, value in pairs) == (number not in values)
