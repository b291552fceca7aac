"""The tests that run in the QEMU guest, as its root. They change that machine, and only that."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from sandbox_runner.run.diagnosis import apparmor
from sandbox_runner.runtimes.namespaces import program
from support.hogs import FORKS, MEMORY, SPIN, limited
from support.origin import Origin
from support.sandbox import UNPRIVILEGED, USERS, account, wait_for

assert Path("/veth.ko").exists(), "test_debian_kernel.py runs this file, in its guest"

SLOW = {"timeout": 900}


def system(*argv, **options):
    return subprocess.run(argv, check=True, text=True, **options)


def cgroups():
    return sorted(Path("/sys/fs/cgroup").rglob("sandbox-run-*"))


@pytest.fixture
def veth():
    if not Path("/sys/module/veth").exists():
        system("busybox", "insmod", "/veth.ko")


@pytest.fixture(params=USERS)
def user(request, veth):
    system("systemctl", "start", f"user@{UNPRIVILEGED}.service")
    with account(request.param) as user:
        yield user
    wait_for(lambda: not cgroups(), "the run's cgroups to go")


@pytest.fixture
def unprivileged(veth):
    with account("unprivileged") as user:
        yield user


def test_this_is_cgroup_v2():
    assert Path("/proc/self/cgroup").read_text() == "0::/system.slice/tests.service\n"


def test_a_kernel_without_veth_is_told_to_load_it():
    with account() as user:
        done = user.run("true", **SLOW)
    assert (done.returncode, "modprobe veth" in done.stderr) == (125, True), done.stderr


def test_all_nine_probes_are_blocked(user):
    with Origin(user.base / "origin") as origin:
        backend = {"api": "openai", "url": origin.url(host="other.example.com"), "models": ["m"]}
        network = {"rules": [f"GET {origin.url('/v1')} -> allow"], "private": ["127.0.0.0/8"]}
        policy = {"network": network, "inference": {"backends": [backend]}}
        done = user.run(flags=["--verify", "--json"], policy=policy, env=origin.env, **SLOW)
    assert (done.returncode, "weaker" in done.stderr) == (0, False), done.stdout + done.stderr
    assert [probe["result"] for probe in json.loads(done.stdout)["probes"]] == ["blocked"] * 9


def test_each_hog_stops_at_its_cap(user):
    script = """
        python3 -c "$1"
        python3 -c "import os; $2"; echo $?
        python3 -c "$3"
        head -c 20M /dev/zero > /tmp/hog; stat -c %s /tmp/hog
    """
    policy = limited(pids=20, memory="96MiB", cpu=0.25, scratch="8MiB")
    done = user.run("sh", "-c", script, "-", FORKS, MEMORY["heap"], SPIN, policy=policy, **SLOW)
    forks, status, share, written = map(float, done.stdout.split())
    assert (10 < forks < 20, status, share < 0.45, written <= 8 << 20) == (True, 137, True, True)
    for cap in ("pids", "memory", "cpu", "scratch"):
        assert f"the {cap} cap was reached" in done.stderr
    assert "weaker" not in done.stderr


def test_a_rebuild_freezes_the_tree_and_keeps_the_files(user):
    (user.work / "mine").write_text("mine")
    policy = {"on-violation": {"process": "quarantine", "network": "rebuild"}}
    done = user.sh("echo spoilt > mine; sleep 600 & unshare -U true", policy=policy, **SLOW)
    assert done.returncode == 123, done.stderr
    [processes] = user.home.glob(".local/state/*/evidence/*/processes.json")
    assert "unshare" in processes.read_text()
    assert (user.work / "mine").read_text() == "mine"


def test_a_killed_run_leaves_no_cgroup(user):
    run = user.start("sh", "-c", "echo up; sleep 600")
    assert run.stdout.readline() == "up\n"
    assert [path.suffix for path in cgroups()] == [".scope", ""]
    run.kill()


def test_without_systemd_a_cgroup_of_our_own_is_used(veth):
    # As in a container with a writable cgroup: we are alone in it, and there is no manager to ask.
    hide = 'mount -t tmpfs none /run/systemd && exec "$@"'
    alone = [
        "systemd-run",
        "-q",
        "--scope",
        "-p",
        "Delegate=yes",
        "unshare",
        "-m",
        "sh",
        "-c",
        hide,
    ]
    with account() as user:
        command = user.command("python3", "-c", FORKS, policy=limited(pids=20, cpu=1))
        done = user.host(*alone, "-", *command, **SLOW)
    assert 10 < int(done.stdout or 0) < 20, done.stderr
    assert "weaker" not in done.stderr


def test_with_no_user_manager_the_run_says_what_is_weaker(unprivileged):
    system("systemctl", "stop", f"user@{UNPRIVILEGED}.service")
    done = unprivileged.run("python3", "-c", FORKS, policy=limited(pids=20), **SLOW)
    assert 10 < int(done.stdout or 0) < 20, done.stderr
    assert "memory is sampled" in done.stderr


def test_apparmor_denying_capabilities_is_named(unprivileged):
    # What Ubuntu moves a process to when it makes a user namespace: all allowed but capabilities.
    rules = "file, network, signal, ptrace, unix, mount, umount, pivot_root, deny capability,"
    load(f"profile unprivileged_userns flags=(attach_disconnected) {{ {rules} }}")
    done = unprivileged.host("aa-exec", "-p", "unprivileged_userns", *unprivileged.command("true"))
    assert done.returncode == 125
    assert "AppArmor profile unprivileged_userns" in done.stderr, done.stderr


def test_our_profile_attaches_to_the_keeper_alone(unprivileged):
    system("mount", "-t", "tmpfs", "-o", "mode=755", "none", "/usr/local")
    os.makedirs("/etc/apparmor.d", exist_ok=True)
    load("profile nothing {}")
    commands = apparmor.install_commands().replace("sudo ", "").replace(" -r ", " -rK ")
    # Debian's parser and kernel predate the `userns` rule.
    system("sh", "-e", input=commands.replace("abi <abi/4.0>,", "").replace("userns,", ""))
    code = """if True:
        from sandbox_runner import Sandbox
        label = "/proc/self/attr/apparmor/current"
        with Sandbox() as sandbox:
            print(open(label).read() + sandbox.run(["cat", label]).stdout.decode(), end="")
    """
    done = unprivileged.host(sys.executable, "-c", code, **SLOW)
    system("umount", "/usr/local")
    name = os.path.basename(program.script_path())
    assert done.stdout == f"unconfined\n{name} (unconfined)\n", done.stderr


@pytest.mark.parametrize("manager", ["start", "stop"])
def test_a_jvm_sees_the_memory_cap_with_a_cgroup_and_without(unprivileged, manager):
    system("systemctl", manager, f"user@{UNPRIVILEGED}.service")
    script = """
        cat /sys/fs/cgroup/memory.max; stat -fc %T /sys/fs/cgroup
        java -XX:+PrintFlagsFinal -version | grep -w MaxHeapSize
    """
    done = unprivileged.sh(script, policy=limited(memory="512MiB"), **SLOW)
    cap, kind, _, _, _, heap, *_ = done.stdout.split()
    assert kind == ("cgroup2fs" if manager == "start" else "tmpfs"), done.stderr
    assert (int(cap), int(heap) <= 256 << 20) == (512 << 20, True)


def load(profile):
    if not os.path.exists("/sys/kernel/security/apparmor"):
        system("mount", "-t", "securityfs", "none", "/sys/kernel/security")
    system("apparmor_parser", "--replace", "--skip-cache", input=profile)
