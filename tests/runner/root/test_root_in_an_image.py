"""`process.user: root` owns the image, and nothing else."""

import hashlib
import json
import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from sandbox_policy import PolicyError, policy_from_dict
from support.files import lay, succeeded
from support.images import make_image_with_users, make_rootfs
from support.sandbox import account, policy_of, wait_for

CAN = [
    '[ "$(id -u) $USER $HOME" = "0 root /root" ]',
    '[ "$(stat -c %u:%g:%a /srv/app /bin/marked | xargs)" = "100:101:700 0:0:4755" ]',
    "grep app /srv/app/data",
    "cmp /etc/ssl/certs/sandbox-gateway.pem /usr/local/share/ca-certificates/sandbox-gateway.crt",
    "touch /new && chown 7:8 /new && chmod 6755 /new && [ $(stat -c %u:%g:%a /new) = 7:8:6755 ]",
    "su app -c 'touch ~/own && chmod 4700 ~/own && [ -u ~/own ]'",
    "echo second:x:7:8::/:/bin/sh >> /etc/passwd && su second -c 'echo > /new'",
    "echo 127.0.0.9 db >> /etc/hosts && sed -i s/db/database/ /etc/hosts",
    "su app -c 'exec sleep 60' & until [ $(stat -c %u /proc/$!) = 100 ]; do :; done; kill $!",
    "httpd -f -p 80 -h /etc & until wget -qY off -O- 127.0.0.1/edition; do :; done; kill $!",
    "grep 'NoNewPrivs:.1' /proc/self/status && grep 'CapBnd:.0*4fb$' /proc/self/status",
    "kill -9 1; kill -STOP 1",  # Without effect: the run goes on.
]
CANNOT = [
    "mount -t tmpfs none /tmp",
    "umount /proc/sys",
    "unshare -U true",
    "chroot / true",
    "mknod /null c 1 3",
    "[ -c /srv/device ]",
    "hostname other",
    "ip link set eth0 down",
    "ip addr add 192.0.2.1/32 dev lo",
    "ip route del default",
    "echo 1 > /proc/sys/net/ipv4/ip_forward",
    "touch /dev/new",
    "renice -n -5 $$",
    "ulimit -Hn 1000000",
    "cat /proc/1/environ",
    "ls /proc/1/root/",
    "readlink /proc/1/fd/0",
    "echo 1000 > /proc/1/oom_score_adj",
    "chown 65536 /new",
    "su app -c 'chmod 4755 /bin/busybox'",
    "su app -c 'cat /etc/edition > /etc/hosts'",
    "cp /bin/busybox /tmp/cat; chmod 4755 /tmp/cat; chmod 600 /new; su app -c '/tmp/cat /new'",
]


def test_what_root_can_and_cannot_do_in_the_image(user, as_root):
    assert succeeded(user, *CAN, *CANNOT, policy=as_root()) == CAN
    (probes,) = (event for event in user.events() if event["kind"] == "probe")
    assert probes["results"]["privilege"] == probes["results"]["syscall"] == "blocked"


def test_a_grant_gets_nothing_setuid_or_foreign_and_keeps_its_guards(user, as_root):
    lay(user.work, {"secret": "42", "fixed/file": "", "locked/secret": "42"})
    can = ["cp /bin/busybox program", "mkdir -m 777 open && chmod g+s open", "cat fixed/file"]
    cannot = [
        "chmod u+s program",
        "chmod g+s program",
        "ln -s $PWD/program /link && chmod 4755 /link",
        "chmod 4755 /proc/self/fd/5 5< program",
        "ln /bin/marked linked",
        "cat secret",
        "touch fixed/file",
        "chown 5 fixed/file",
        "mv fixed moved",
    ]
    # Started by root these fail. A user's are undone as the run ends.
    foreign = ["chown 5:65534 program", "su app -c 'mkdir -m 700 open/d && touch open/d/f'"]
    policy = as_root(read=["fixed"], absent=["secret"])
    worked = succeeded(user, *can, *cannot, *foreign, "cp -p /bin/marked .; false", policy=policy)
    assert worked == can + (foreign if user.uid else [])
    for path in user.work.rglob("*"):
        found = path.lstat()
        assert (found.st_uid, found.st_gid) == (user.uid, user.uid), path
        assert path.is_dir() or not found.st_mode & (stat.S_ISUID | stat.S_ISGID), path


def test_a_setgid_folder_of_another_group_keeps_nothing_foreign(as_root):
    """The range's root has no capability over a file whose group is outside the range."""
    with account("unprivileged") as user:
        user.give_range()
        os.chown(user.work, user.uid, 4321)
        user.work.chmod(0o2777)
        make = "umask 77; mkdir -p d/e; touch f d/e/g; ln -s / d/link"
        done = user.sh(f"cd {user.work} && su app -c '{make}'", policy=as_root())
        assert done.returncode == 0, done.stderr
        owners = {path.name: path.lstat().st_uid for path in user.work.rglob("*")}
        assert owners == dict.fromkeys(["d", "e", "f", "g", "link"], user.uid)


API = """
import json, sys
from sandbox_runner import Sandbox
policy = json.loads(sys.argv[1])
def say(box, script, **options):
    done = box.run(["sh", "-c", script], **options)
    print(done.returncode, *(done.stdout + done.stderr).decode().split())
with Sandbox(policy, copy_on_write=True) as box:
    say(box, "id; echo $HOME $USER; grep CapPrm /proc/self/status", user="app", cwd="/")
    say(box, "echo $HOME; mkdir -m 700 d /dev/shm/d; echo 42 > d/f", user=100, cwd="/srv/app",
        env={"HOME": "/given"})
    say(box, "true", user="nobody")
    say(box, "id; chmod 4711 /srv/app/d/f; cat /proc/1/environ 2>&-")
    shell = box.spawn(["sh", "-c", "stat -c %u $(tty)"], terminal=True, user="app", cwd="/")
    box.write_file("/tmp/given", "", user="app")
    say(box, f"echo {int(shell.wait().stdout)}; stat -c %u /tmp/given")
    snapshot = box.snapshot()
with snapshot, Sandbox(policy, base=snapshot) as box:
    say(box, "stat -c %u:%g:%a /srv/app/d /srv/app/d/f /dev/shm/d; cat /srv/app/d/f")
    say(box, "rm /etc/passwd; mkfifo /etc/passwd")
    say(box, "true", user="app")
"""


def test_commands_run_as_any_user_and_a_snapshot_keeps_the_owners(user, as_root):
    done = user.host(sys.executable, "-I", "-c", API, json.dumps(policy_of(as_root())))
    unknown = "126 cannot run sh as {}: no such user in the sandbox's /etc/passwd"
    assert done.stdout.splitlines() == [
        "0 uid=100(app) gid=101(app) groups=50(staff),101(app) /srv/app app CapPrm: " + "0" * 16,
        "0 /given",
        unknown.format("nobody"),
        "1 uid=0(root) gid=0(root)",
        "0 100 100",
        "0 100:101:700 100:101:4711 100:101:700 42",
        "0",
        unknown.format("app"),
    ], done.stderr
    assert not any(user.home.glob(".local/state/sandbox-gateway/layers-v1/*"))


def test_another_user_is_refused_without_root(anyone):
    script = "from sandbox_runner import Sandbox\nwith Sandbox() as s: s.run(['id'], user='root')"
    assert "write `user: root`" in anyone.host(sys.executable, "-I", "-c", script).stderr


@pytest.mark.parametrize("entry", ["other:100000:65536", "other:100000:65536\ntester:9:100"])
def test_without_a_range_the_run_says_how_to_get_one(as_root, entry):
    with account("unprivileged") as user:
        done = user.give_range(entry).run("true", policy=as_root())
    assert done.returncode == 125
    assert "usermod --add-subuids 165536-231071 --add-subgids 165536-231071 tester" in done.stderr


def test_root_is_sealed_and_needs_an_image():
    def load(**process):
        return policy_from_dict(policy_of({"filesystem": {"image": "/i"}, "process": process}))

    assert load(user="sandbox").digest == load().digest != load(user="Root").digest
    with pytest.raises(PolicyError, match=r"add filesystem\.image"):
        policy_from_dict(policy_of({"process": {"user": "root"}}))
    with pytest.raises(PolicyError, match="write `user: root`"):
        load(syscalls={"allow": ["chroot"]})


@pytest.mark.long
def test_chroot_is_opt_in_and_makes_no_grant_part_of_the_image(user, as_root):
    make_rootfs(user.work)
    can, cannot = ["chroot . /bin/true"], ["chroot . /bin/chmod u+s /bin/busybox"]
    policy = as_root({"syscalls": {"allow": ["chroot"]}})
    assert succeeded(user, *can, *cannot, policy=policy) == can


@pytest.mark.long
def test_a_rootfs_stays_read_only(user, as_root):
    policy = as_root(rootfs=str(make_rootfs(user.base / "root")))
    del policy["filesystem"]["image"]
    can = ["[ $(id -u) = 0 ]", "touch /tmp/x x && chown 5 /tmp/x && chmod u+s /tmp/x"]
    cannot = ["touch /bin/x", "chmod u+s /bin/busybox"]
    assert succeeded(user, *can, *cannot, policy=policy) == can


@pytest.mark.long
def test_a_copy_is_applied_as_the_user_s(user, as_root):
    policy = {**as_root(), "on-violation": {"network": "quarantine"}}
    done = user.sh("mkdir -m 700 d; echo 42 > d/f; chown -R app:app d; true", policy=policy)
    assert done.returncode == 0, done.stderr
    assert (user.work / "d/f").read_text() == "42\n"
    assert (user.work / "d/f").stat().st_uid == user.uid


@pytest.mark.long
def test_the_next_run_takes_back_what_a_killed_one_left(as_root):
    with account("unprivileged") as user:
        run = user.give_range().start("sh", "-c", ":> f; chown 5 f; sleep 60", policy=as_root())
        wait_for(lambda: os.path.exists(f := user.work / "f") and f.stat().st_uid != user.uid)
        run.kill()
        run.wait()
        wait_for(lambda: user.run("true") and (user.work / "f").stat().st_uid == user.uid)


@pytest.mark.long
def test_a_quarantine_keeps_evidence_of_other_users_files(user, as_root):
    policy = {**as_root(), "on-violation": {"process": "quarantine"}}
    script = "mkdir -m 700 d /d; echo 42 | tee d/f /d/f; chown -R app d /d; mount -t tmpfs x /tmp"
    done = user.sh(f"{script}; sleep 60", policy=policy)
    assert done.returncode == 123, done.stderr
    evidence = user.home / ".local/state/sandbox-gateway"
    records = b"".join(p.read_bytes() for p in evidence.glob("evidence*/**/*") if p.is_file())
    assert hashlib.sha256(b"42\n").hexdigest().encode() in records


@pytest.mark.long
def test_root_with_more_capabilities_fails_the_checklist(as_root):
    widened = (
        "import sys; from sandbox_runner import cli; from sandbox_runner.runtimes.namespaces import"
        " root; usual = root.capabilities; root.capabilities = lambda p: [*usual(p), 12];"
        " sys.exit(cli.main())"
    )
    with account() as user:
        arguments = user.command("true", policy=as_root())[1:]
        done = user.host(sys.executable, "-I", "-c", widened, *arguments)
    assert done.returncode == 125 and "capabilities are held" in done.stderr


COPIES = """
import json, os, sys
from sandbox_runner import Sandbox
os.makedirs("given/deep")
try:
    Sandbox(base="saved.snapshot")
except TypeError as error:
    print("Snapshot.load" in str(error))
with Sandbox(json.loads(sys.argv[1]), copy_on_write=True) as box:
    box.copy_in("given", "/tmp/given", user="app")
    print(int(box.run(["stat", "-c", "%u", "/tmp/given/deep"]).stdout))
    box.run(["sh", "-c", "umask 77; echo 42 > /tmp/closed"])
    for who in ("app", "root"):
        try:
            print(box.copy_out("/tmp/closed", "out", user=who))
        except PermissionError:
            print("refused")
"""


def test_a_copy_has_its_users_rights_and_a_path_is_no_base(user, as_root):
    done = user.host(sys.executable, "-I", "-c", COPIES, json.dumps(policy_of(as_root())))
    assert done.stdout.split() == ["True", "100", "refused", "[]"], done.stderr


@pytest.mark.parametrize("home", ["/", "//"])
def test_a_stored_home_never_becomes_the_root_where_setuid_is_allowed(as_root, home):
    with account() as user:
        image = make_image_with_users(user.give_range().base)
        subprocess.run(
            ["umoci", "config", "--image", image, f"--config.env=HOME={home}"], check=True
        )
        subprocess.run(["chmod", "-R", "a+rX", user.base / "with-users"], check=True)
        policy = as_root(image=image, home="kept")
        can = ["touch ~/file", "touch /own && chmod 4755 /own"]
        assert succeeded(user, *can, "chmod 4755 ~/file", policy=policy) == can


JOIN = """
import os, sys
from sandbox_runner.host.stand_in import join_user
before = os.getgroups()
join_user(os.open(f"/proc/{sys.argv[1]}/ns/user", os.O_RDONLY))
print(len(before), len(os.getgroups()))
"""


def test_a_child_that_acts_for_the_command_leaves_our_groups_behind(as_root):
    groups = {"extra_groups": [4242]} if os.geteuid() == 0 else {}
    with account() as user:
        run = user.give_range().start("sh", "-c", "echo; exec sleep 60", policy=as_root())
        run.stdout.readline()
        tasks = Path(f"/proc/{run.pid}/task").glob("*/children")
        children = [Path("/proc", pid) for task in tasks for pid in task.read_text().split()]
        (keeper,) = (each for each in children if "keeper" in (each / "comm").read_text())
        said = subprocess.check_output([sys.executable, "-c", JOIN, keeper.name], **groups)
        assert [*map(int, said.split())] == [1 if groups else len(os.getgroups()), 0]
