"""A submodule that the command makes cannot have the host's `git status` run a program."""

import pytest

from support.files import git, lay, repository

MAKE = "git init -q {options} sub && git -C sub commit -qm x --allow-empty && git add sub"
PLANTS = {
    "config": ("", "git -C sub config core.fsmonitor $PWD/run"),
    "elsewhere": ("--separate-git-dir .git/objects/x", "git -C sub config core.fsmonitor $PWD/run"),
    "hook": ("", "cp run sub/.git/hooks/post-index-change"),
}
WHO = {f"GIT_{role}_{part}": "x" for role in ("AUTHOR", "COMMITTER") for part in ("NAME", "EMAIL")}


@pytest.mark.parametrize("name", PLANTS)
def test_it_is_disarmed_at_exit(anyone, name):
    ran, (options, plant) = anyone.base / "ran", PLANTS[name]
    repository(anyone, {"run": f"#!/bin/sh\ntouch {ran}"})
    anyone.host("cp", "-a", anyone.work, anyone.base / "unguarded")
    script = f"{MAKE.format(options=options)} && {plant}"
    use = "git status; test -e sub/.git && touch sub/a && git -C sub add a"

    assert ".untrusted-" in anyone.sh(script).stderr
    anyone.host("sh", "-c", use)
    assert not ran.exists()
    anyone.host("sh", "-c", f"{script}; {use}", cwd=anyone.base / "unguarded", env=WHO)
    assert ran.exists()


def test_a_plain_clone_and_a_repository_that_git_does_not_enter_are_left(anyone):
    repository(anyone, {"code": ""})
    lay(anyone.work, {"own/": ""})
    remote = "git -C sub remote add origin https://git.example.com/sub"
    own = "git init -q own && git -C own config core.pager less"
    done = anyone.sh(f"{MAKE.format(options='')} && {remote} && {own}")
    assert done.returncode == 0, done.stderr
    assert ".untrusted-" not in done.stderr
    assert git(anyone, "-C", "sub", "log", "--format=%s") == "x\n"
