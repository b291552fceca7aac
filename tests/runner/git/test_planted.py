"""A hook, filter or command that the sandbox plants never runs on the host."""

import shlex

import pytest

from support.files import git, lay, listing, repository
from support.git_player import COMMANDS, POLICY, build, script, sequence

# RUN is a program that leaves the name of the plant behind. Each comes with what sets it off.
OLD = ".claude/worktrees/old"
PLANTS = {
    "hook": ("cp RUN .git/hooks/pre-commit", "git commit --allow-empty -m x"),
    "hooks-path": (
        "mkdir h; cp RUN h/post-commit; git config core.hooksPath $PWD/h",
        "git commit --allow-empty -m x",
    ),
    "filter": (
        "git config filter.x.clean RUN; echo '*.x filter=x' >> .gitattributes",
        "echo > a.x; git add a.x",
    ),
    "lfs": ("git config lfs.extension.x.clean RUN", "echo x > x.bin; git add x.bin"),
    "monitor": ("git config core.fsmonitor RUN", "git status"),
    "alias": ("git config alias.st '!RUN'", "git st"),
    "include": ("git config -f .git/more alias.in '!RUN'; git config include.path more", "git in"),
    "per-user": ("git config --global alias.gl '!RUN'", "git gl"),
    "remote": ("git config remote.origin.uploadpack RUN", "git fetch"),
    "submodule": ("git -C lib config core.fsmonitor RUN", "git -C lib status"),
    "submodule-hook": (
        "cp RUN .git/modules/lib/hooks/pre-commit",
        "git -C lib commit --allow-empty -m x",
    ),
    "worktree": (
        "git config extensions.worktreeConfig true; "
        f"git -C {OLD} config --worktree core.fsmonitor RUN",
        f"git -C {OLD} status",
    ),
}


def plant_and_use(user, run, commands):
    """The names of the plants that the host's git then runs."""
    (ran := user.base / "ran").mkdir()
    lines = []
    for name, (plant, _) in PLANTS.items():
        program = f"{user.work}/.git/run-{name}"
        lay(user.work, {program: f"#!/bin/sh\ntouch {ran}/{name}"})
        lines.append(plant.replace("RUN", program))
    # Last, as the first would keep the second from running.
    lines.sort(key=lambda line: "hooksPath" in line)
    done = run(script([*commands, *lines]))
    assert done.returncode == 0, done.stderr
    for path in ran.iterdir():
        path.unlink()
    uses = [use for _, use in PLANTS.values()]
    plain = "git -c core.hooksPath=.git/hooks commit --allow-empty -m x"
    user.host("sh", "-c", script([plain, *uses, *commands]))
    return {path.name for path in ran.iterdir()}


@pytest.mark.parametrize("length", [0, pytest.param(len(COMMANDS), marks=pytest.mark.long)])
def test_none_runs(anyone, length):
    build(anyone)
    commands = sequence(9, length)
    assert plant_and_use(anyone, lambda text: anyone.sh(text, policy=POLICY), commands) == set()


@pytest.mark.long
def test_without_a_sandbox_each_runs(anyone):
    build(anyone)
    assert plant_and_use(anyone, lambda text: anyone.host("sh", "-c", text), []) == set(PLANTS)


STOP = "GIT_SEQUENCE_EDITOR='sed -i 1ibreak' git rebase -i"
UNFINISHED = {
    "exec": (f"{STOP} -x ./git-merge-x/run HEAD~", "rebase"),
    "strategy": (f"{STOP} other; echo x/run > .git/rebase-merge/strategy", "rebase"),
    "picks": (
        "git cherry-pick other~ other; git commit --allow-empty -m x; "
        "git config -f .git/sequencer/opts options.strategy x/run",
        "cherry-pick",
    ),
}
WHO = {f"GIT_{role}_{part}": "x" for role in ("AUTHOR", "COMMITTER") for part in ("NAME", "EMAIL")}


def diverged(user):
    repository(user, {"git-merge-x/run": f"#!/bin/sh\ntouch {shlex.quote(str(user.base))}/ran"})
    steps = """git switch -c other; git commit --allow-empty -m empty; touch a; git add a
        git commit -m a; git switch main; touch b; git add b; git commit -m b"""
    assert user.host("sh", "-ec", steps, env=WHO).returncode == 0


@pytest.mark.parametrize("name", UNFINISHED)
def test_nor_does_one_in_a_job_that_is_left_unfinished(anyone, name):
    plant, job = UNFINISHED[name]
    diverged(anyone)
    anyone.host("cp", "-a", anyone.work, unguarded := anyone.base / "unguarded")
    assert ".untrusted-" in anyone.sh(plant).stderr
    anyone.host("git", job, "--continue", env=WHO)
    assert not (anyone.base / "ran").exists()
    anyone.host("sh", "-c", f"{plant}; git {job} --continue", cwd=unguarded, env=WHO)
    assert (anyone.base / "ran").exists()


def test_an_ordinary_rebase_can_be_finished_on_the_host(anyone):
    diverged(anyone)
    assert ".untrusted-" not in anyone.sh(f"{STOP} -X theirs other").stderr
    git(anyone, "rebase", "--continue")
    assert git(anyone, "log", "--format=%s").split() == ["b", "a", "empty", "first"]


@pytest.mark.parametrize("target", [".git", ".git/worktrees/real"])
def test_a_git_file_that_leads_to_another_repository_widens_nothing(anyone, target):
    repository(anyone, {"code": ""})
    git(anyone, "worktree", "add", "-q", "../real")
    lay(there := anyone.base / "there", {"code": ""})
    anyone.sh(f"echo 'gitdir: {anyone.work}/{target}' > .git", cwd=there)
    assert git(anyone, "log", "--format=%s", cwd=there) == "first\n"
    before = listing(anyone.work)
    done = anyone.sh(f"cat {anyone.work}/{target}/HEAD; git log; git config pull.ff no", cwd=there)
    assert (done.returncode, done.stdout) == (128, "")
    assert "filesystem.write" not in done.stderr
    assert listing(anyone.work) == before
