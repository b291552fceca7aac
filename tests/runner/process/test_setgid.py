"""Tools keep a directory's setgid bit. That works, and no file ever gets the bit."""

import stat

import pytest

from support.files import git, lay, repository, succeeded

QUARANTINE = {"on-violation": "quarantine"}


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("copy", [False, True])
def test_tools_work_in_a_setgid_workspace(user, copy):
    user.work.chmod(0o2775)
    repository(user, {"src/a": ""})
    git(user, "config", "core.sharedRepository", "group")
    steps = [
        "mkdir d && chmod 750 d && test $(stat -c %a d) = 2750",
        "chmod -R go-w src",
        "cp -a src copy && test -g copy",
        "cp -a src /tmp/copy && test -g /tmp/copy",
        "tar cf /tmp/t src && tar xpf /tmp/t -C d",
        """python3 -c 'import shutil; shutil.copytree("src", "tree")'""",
        "echo new > src/a && git commit -qam second && git gc -q",
    ]
    flags = ["--patch-out", user.base / "patch"] * copy
    assert succeeded(user, *steps, policy=QUARANTINE, flags=flags) == steps
    assert [event for event in user.events() if event.get("kind") == "syscall"] == []


def test_nothing_but_a_writable_directory_takes_the_bit(user):
    lay(user.base, {"work/file": "", "work/d/": "", "work/.github/": "", "outside/": ""})
    (user.work / "out").symlink_to(user.base / "outside")
    (user.work / "up").symlink_to("../outside")
    names = ["file", ".github", "out", "up", "../outside"]
    steps = [f"""python3 -c 'import os; os.chmod("{name}", 0o2755)'""" for name in ("d", *names)]
    assert succeeded(user, *steps, policy=QUARANTINE) == steps[:1]
    assert [name for name in names if mode(user.work / name) & stat.S_ISGID] == []
    assert user.host("sh", "-ec", "\n".join(steps)).returncode == 0
    assert {mode(user.work / name) for name in names} == {0o2755}


def test_setuid_stays_a_violation_and_a_policy_can_still_deny_chmod(anyone):
    lay(anyone.work, {"d/": ""})
    assert anyone.run("chmod", "6755", "d", policy=QUARANTINE).returncode == 123
    policy = {"process": {"syscalls": {"deny": ["fchmodat", "fchmodat2"]}}}
    assert anyone.run("chmod", "2755", "d", policy=policy).returncode == 1
    assert mode(anyone.work / "d") == 0o755
