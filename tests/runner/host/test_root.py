"""The root holds the policy's paths and a few private ones, and nothing else."""

import os

import pytest

from support.files import SECRET, filesystem, lay, succeeded


def test_only_the_granted_paths_exist_and_only_write_grants_take_writes(user):
    lay(user.home, {".ssh/id_ed25519": SECRET})
    lay(user.base, {"docs/a": "a", "work/vendor/lib": "lib", "work/vendor/out/": ""})
    allowed = ["touch new", "cat ../docs/a", "cat vendor/lib", "touch vendor/out/x", "touch /tmp/x"]
    refused = [
        f"stat {user.home}/.ssh/id_ed25519",
        f"mkdir -p {user.home}",
        "touch ../beside",
        "touch ../docs/b",
        "touch vendor/lib",
        "mv vendor moved",
        "touch /usr/x",
        "touch /etc/x",
        "touch /x",
        "stat /etc/shadow",
    ]
    policy = filesystem(read=["/usr", "../docs", "vendor"], write=[".", "vendor/out"])
    assert succeeded(user, *allowed, *refused, policy=policy) == allowed
    assert (user.work / "new").stat().st_uid == user.uid
    assert (user.work / "vendor/out/x").exists()
    assert not (user.base / "beside").exists()


def test_the_kernels_settings_and_devices_cannot_be_changed(user):
    allowed = ["echo x > /dev/null", "head -c1 /dev/urandom", "echo 500 > /proc/self/oom_score_adj"]
    refused = [
        "test -w /proc/sys/kernel/hostname",
        "test -w /proc/sysrq-trigger",
        "test -s /proc/keys",
        "touch /dev/new",
        "touch /dev/null",
        "ls /dev/pts | grep -v ptmx",
        "find /dev -type b | grep .",
    ]
    assert succeeded(user, *allowed, *refused) == allowed


def test_tools_find_what_they_need(user):
    lay(user.home, {".gitconfig": f'[user]\nname = A "B\\"" C\n[github]\ntoken = {SECRET}\n'})
    code = "import multiprocessing as m, os, pwd; m.Lock(); os.openpty(); pwd.getpwuid(os.getuid())"
    done = user.sh(
        f"python3 -c '{code}' && awk 'BEGIN {{print 1}}' && getent hosts localhost >/dev/null"
        " && git config user.name && ! git config github.token && touch ~/x"
    )
    assert (done.returncode, done.stdout) == (0, '1\nA B" C\n'), done.stderr


def test_the_private_directories_share_one_cap_and_end_with_the_run(user):
    policy = {"process": {"limits": {"scratch": "8MiB"}}}
    fill = "head -c 3M /dev/zero > {}/fill".format
    steps = [fill("/dev/shm"), fill("$HOME"), fill("/tmp")]
    assert succeeded(user, *steps, policy=policy) == steps[:2]
    assert succeeded(user, "ls ~/fill", "ls /dev/shm/fill", *steps) == steps


def test_a_planted_link_gives_the_next_run_nothing(user):
    lay(user.home, {".ssh/id": SECRET})
    assert user.sh(f"ln -s {user.home}/.ssh vendor; mkdir a; ln -s {user.home} a/b").returncode == 0
    for keys in (
        {"read": ["/usr", "vendor"]},
        {"write": [".", "a/b/.ssh"]},
        {"read": ["/usr", "."], "write": ["vendor"]},
    ):
        done = user.sh("cat vendor/id", policy=filesystem(**keys))
        assert (done.returncode, done.stdout) == (125, "")
        assert "which a sandbox could have made" in done.stderr
    read = "cat vendor/id"
    assert succeeded(user, read, policy=filesystem(read=["/usr", "v*"])) == []
    assert succeeded(user, read, policy=filesystem(read=["/usr", "~/.ssh"])) == [read]


def test_a_planted_link_is_not_believed_from_another_project_either(user):
    lay(user.base, {"home/.ssh/id": SECRET, "other/": ""})
    assert user.run("ln", "-s", user.home / ".ssh", "vendor").returncode == 0
    policy = filesystem(read=["/usr", "../work/vendor"])
    done = user.run("cat", "../work/vendor/id", policy=policy, cwd=user.base / "other")
    assert (done.returncode, done.stdout) == (125, "")


def test_a_grant_is_reached_through_a_directory_that_only_its_owner_may_enter(user):
    lay(user.base, {"closed/project/": "", "closed/private": SECRET})
    (user.base / "closed").chmod(0o700)
    policy = filesystem(read=["/tmp", "/usr"], write=["."])
    assert succeeded(user, "touch x", policy=policy, cwd=user.base / "closed/project") == [
        "touch x"
    ]


def test_a_link_of_the_users_own_is_followed_and_keeps_its_spelling(user):
    lay(user.base, {"versions/1/tool": "one"})
    (user.home / ".tool").symlink_to("../versions/1")
    script = f"cat {user.home}/.tool/tool ~/.tool/tool"
    assert user.sh(script, policy=filesystem(read=["/usr", "~/.tool"])).stdout == "oneone"


def test_reading_all_of_the_host_keeps_the_private_parts_private(user):
    lay(user.base, {"outside": "x"})
    allowed = ["cat /etc/fstab", "grep sandbox /etc/passwd /etc/hosts", "touch /tmp/x ~/x x"]
    refused = ["cat /etc/shadow", "cat ../outside", "touch /etc/x", "touch /x", "ls /proc/2/root/x"]
    assert succeeded(user, *allowed, *refused, policy=filesystem(read=["/"])) == allowed


def test_a_single_file_can_be_granted(user):
    lay(user.work, {"conf/a.json": "old", "conf/b.json": "other"})
    steps = ["printf new > conf/a.json", "cat conf/b.json", "touch conf/a.tmp"]
    assert succeeded(user, *steps, policy=filesystem(write=["conf/a.json"])) == steps[:1]
    assert (user.work / "conf/a.json").read_text() == "new"


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"read": ["/usr", "/proc/sys"]}, "/proc"),
        ({"read": ["/usr", "/dev/null"]}, "devices"),
        ({"read": ["/usr", "../pipe"]}, "neither a file nor a directory"),
        ({"devices": ["/dev/no-such-device"]}, "not a character device"),
        ({"devices": ["/dev/ptmx"]}, "cannot be granted"),
    ],
)
def test_a_grant_that_cannot_be_kept_stops_the_run(user, keys, said):
    os.mkfifo(user.base / "pipe")
    done = user.run("true", policy=filesystem(**keys))
    assert done.returncode in (2, 125)
    assert said in done.stderr
    assert "Traceback" not in done.stderr


def test_a_persistent_home_belongs_to_one_project_and_one_name(user):
    lay(user.base, {"other/": ""})
    assert user.sh("echo kept > ~/history", policy=filesystem(home="agent")).returncode == 0
    read = "grep kept ~/history"
    assert succeeded(user, read, policy=filesystem(home="agent")) == [read]
    assert succeeded(user, read, policy=filesystem(home="second")) == []
    assert succeeded(user, read, policy=filesystem(home="agent"), cwd=user.base / "other") == []
    assert not (user.home / "history").exists()
    search = f"grep -r kept {user.home}"
    assert succeeded(user, search, policy=filesystem(read=["/usr", "~"])) == []
    assert user.host("sh", "-c", search).returncode == 0


def test_a_named_device_is_granted(user):
    """Nothing is read from it or written to it."""
    known = ("/dev/fuse", "/dev/net/tun", "/dev/loop-control")
    device = next(filter(os.path.exists, known))
    step = f"test -c {device} && true < {device}"
    policy = filesystem(devices=[device])
    assert succeeded(user, step) == []
    if user.host("test", "-r", device).returncode == 0:
        assert succeeded(user, step, policy=policy) == [step]
    else:
        assert "this user may not open" in user.sh(step, policy=policy).stderr


def test_new_files_belong_to_the_workspaces_owner(user):
    owner = 4242 if user.uid == 0 else user.uid
    lay(user.work, {"private": "x"})
    (user.work / "private").chmod(0o600)
    for path in (user.work, user.work / "private"):
        os.chown(path, owner, -1)
    done = user.sh("cat private > copy && cat /proc/self/uid_map")
    assert int(done.stdout.split()[1]) != 0
    assert (user.work / "copy").stat().st_uid == owner


def test_a_filesystem_with_no_idmapped_mounts_stops_only_a_run_by_root(user):
    """The ramfs is mounted in a namespace that ends with the run."""
    unshare = ["unshare", "--mount"] if user.uid == 0 else ["unshare", "-cm", "--keep-caps"]
    script = 'mount -t ramfs none . && cd "$PWD" && exec setpriv --ambient-caps=-all "$@"'
    done = user.host(*unshare, "sh", "-c", script, "sh", *user.command("touch", "x"))
    assert done.returncode == (125 if user.uid == 0 else 0), done.stderr
    assert ("runuser -u NAME" in done.stderr) == (user.uid == 0)
