"""Root in an image, on a guest's kernel."""

import json
import os
import stat
import sys

import pytest

from support.files import succeeded
from support.kernel import debian_kernel
from support.sandbox import USERS, account, policy_of

pytestmark = pytest.mark.long

CAN = [
    '[ "$(id -u) $(stat -c %u:%g:%a /srv/app)" = "0 100:101:700" ]',
    "grep app /srv/app/data",
    "touch /new && chown 7:8 /new && chmod 6755 /new && [ $(stat -c %u:%g:%a /new) = 7:8:6755 ]",
    "su app -c 'echo 1 > ~/own' && [ $(stat -c %u /srv/app/own) = 100 ]",
    "echo 127.0.0.9 db >> /etc/hosts",
    "grep 'CapEff:.0*4fb$' /proc/self/status",
]
CANNOT = [
    "mount -t tmpfs none /tmp",
    "chroot / true",
    "mknod /null c 1 3",
    "ip link set lo down",
    "echo 1 > /proc/sys/net/ipv4/ip_forward",
    "echo core > /proc/sys/kernel/core_pattern",
    "exec 5< /proc/1/mem",
    "su app -c 'echo >> /etc/hosts'",
    "cp /bin/busybox /tmp/cat; chmod 4755 /tmp/cat; chmod 600 /new; su app -c '/tmp/cat /new'",
]


@pytest.fixture(params=[*((name, "gvisor") for name in USERS), (USERS[0], "microvm")], ids="-".join)
def setting(request):
    return request.param


@pytest.fixture
def user(setting):
    with account(setting[0]) as user:
        yield user.give_range()


@pytest.fixture
def guest(setting, as_root):
    env = {"PATH": os.environ["PATH"]}
    if setting[1] == "microvm":
        env |= {"SANDBOX_MICROVM_ACCEL": "tcg", "SANDBOX_MICROVM_KERNEL": str(debian_kernel())}

    def options(**filesystem):
        policy = as_root({"limits": {"memory": "256MiB"}}, **filesystem)
        return {"policy": {**policy, "runtime": setting[1]}, "env": env, "timeout": 600}

    return options


def test_what_root_can_and_cannot_do(user, guest):
    assert succeeded(user, *CAN, *CANNOT, **guest(write=[])) == CAN


def test_a_grant_gets_nothing_setuid_or_foreign(user, guest):
    made = f"cd {user.work} && cp /bin/busybox program"
    then = [f"chmod u+s {user.work}/program", f"chown 5:5 {user.work}/program; false"]
    assert succeeded(user, made, *then, **guest()) == [made]
    found = (user.work / "program").stat()
    assert (found.st_uid, found.st_gid, found.st_mode & stat.S_ISUID) == (user.uid, user.uid, 0)


def test_a_command_runs_as_another_user(user, guest):
    options = guest(write=[])
    script = """import json, sys, sandbox_runner
with sandbox_runner.Sandbox(json.loads(sys.argv[1])) as box:
    print(box.run(["id"], user="app", cwd="/").stdout.decode(), end="")"""
    policy = json.dumps(policy_of(options.pop("policy")))
    done = user.host(sys.executable, "-I", "-c", script, policy, **options)
    assert done.stdout == "uid=100(app) gid=101(app) groups=50(staff),101(app)\n", done.stderr
