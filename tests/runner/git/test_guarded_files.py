"""A protected file follows git only to a version that the user already had."""

import re
import subprocess
import zlib

import pytest

from support.files import SECRET, filesystem, git, lay, paused, repository, succeeded

CI = ".github/ci.yml"
# A commit on the branch `planted`, made without touching the protected file.
PLANT = """
export GIT_INDEX_FILE=.git/other-index
git read-tree HEAD
git update-index --cacheinfo {mode},$(printf planted | git hash-object -w --stdin),{path}
git branch planted $(git commit-tree -p HEAD -m planted $(git write-tree))
unset GIT_INDEX_FILE
"""


def two_branches(user, **more):
    repository(user, {CI: "one", ".mcp.json": "one", "code": ""})
    git(user, "switch", "-qc", "two")
    lay(user.work, {CI: "two", ".mcp.json": "two", **more})
    git(user, "add", "-A")
    git(user, "commit", "-qm", "two")
    git(user, "switch", "-q", "main")


def text(user, name=CI):
    return (user.work / name).read_text()


def test_a_switch_brings_the_users_version_and_it_stays_protected(user):
    two_branches(user, **{".github/new/run": "#!/bin/sh"})
    steps = ["git switch two", f"grep two {CI}", ".github/new/run", "git diff --quiet"]
    refused = [f"echo >> {CI}", "echo >> .mcp.json", "rm .mcp.json", "touch .github/new/x"]
    assert succeeded(user, *steps, *refused) == steps
    assert (user.work / ".github/new/run").stat().st_uid == user.uid
    assert git(user, "status", "--porcelain") == ""
    assert "S " not in git(user, "ls-files", "-t")
    done = user.sh("git switch -q main")
    assert f"git took {CI}, .github/new/run, .mcp.json in" in done.stderr
    assert not (user.work / ".github/new").exists()


@pytest.mark.parametrize("path", [CI, ".mcp.json"])
def test_a_version_that_the_command_made_stays_in_git_and_is_named(anyone, path):
    two_branches(anyone)
    script = PLANT.format(mode="100644", path=path)
    done = anyone.sh(f"{script} git switch planted && echo > code && git commit -qam more")
    assert done.returncode == 0, done.stderr
    assert text(anyone, path) == "one"
    assert git(anyone, "show", f"planted:{path}") == "planted"
    assert f"git has another version of {path}" in done.stderr
    assert [event["path"] for event in anyone.events() if event["kind"] == "guard"] == [
        f"{anyone.work}/{path}"
    ]
    git(anyone, "restore", path)
    assert text(anyone, path) == "planted"


@pytest.mark.parametrize("ending", ["exit", "kill", "from above"])
def test_nor_is_an_earlier_runs_commit_the_users(anyone, ending):
    two_branches(anyone)
    assert anyone.run("true").returncode == 0
    script = PLANT.format(mode="100644", path=CI)
    if ending == "kill":
        child = paused(anyone, script, "")
        child.kill()
        child.wait()
    elif ending == "exit":
        anyone.sh(script)
    else:
        policy = filesystem(write=[".", str(anyone.work)])
        (elsewhere := anyone.base / "elsewhere").mkdir()
        anyone.sh(f"cd {anyone.work}; {script}", policy=policy, cwd=elsewhere)
    git(anyone, "pack-refs", "--all")
    done = anyone.sh(f"git switch -q planted; cat {CI}; git switch -q two; cat {CI}")
    assert done.stdout == "onetwo", done.stderr


def test_a_commit_that_the_user_makes_between_runs_is_the_users(anyone):
    two_branches(anyone)
    assert anyone.run("true").returncode == 0
    anyone.host("sh", "-c", PLANT.format(mode="100644", path=CI), env=_identity())
    assert anyone.sh(f"git switch -q planted; cat {CI}").stdout == "planted"


def _identity():
    names = ("AUTHOR_NAME", "AUTHOR_EMAIL", "COMMITTER_NAME", "COMMITTER_EMAIL")
    return {f"GIT_{name}": "user" for name in names}


def test_a_forged_object_is_not_checked_out(anyone):
    two_branches(anyone)
    name = git(anyone, "rev-parse", f"two:{CI}").strip()
    (anyone.work / "forged").write_bytes(zlib.compress(b"blob 3\0bad"))
    script = f"mv -f forged .git/objects/{name[:2]}/{name[2:]}; git switch -q two; git show :{CI}"
    assert anyone.sh(script).stdout == "bad"
    assert text(anyone) == "one"


def test_no_link_is_checked_out_and_no_guarded_name_is_freed(anyone):
    two_branches(anyone)
    git(anyone, "switch", "-q", "two")
    (anyone.work / ".github/link").symlink_to("../code")
    git(anyone, "rm", "-q", ".mcp.json")
    git(anyone, "add", "-A")
    git(anyone, "commit", "-qm", "link")
    git(anyone, "switch", "-q", "main")
    steps = ["git switch two", "git add -A", "git diff --cached --quiet"]
    assert succeeded(anyone, *steps, "test -L .github/link", "echo > .mcp.json") == steps


def test_the_users_own_edits_and_marks_are_never_lost(anyone):
    two_branches(anyone, **{".env": "two"})
    git(anyone, "checkout", "two", "--", ".env")
    lay(anyone.work, {".env": "one", "local": "one"})
    git(anyone, "add", "-A")
    git(anyone, "commit", "-qm", "env")
    git(anyone, "update-index", "--skip-worktree", "local")
    edits = {".env": SECRET, CI: "edited", "local": "edited"}
    lay(anyone.work, edits)
    policy = filesystem(absent=[".env"])
    done = anyone.sh("git commit -qam mine && git reset -q --hard HEAD~", policy=policy)
    assert done.returncode == 0, done.stderr
    assert re.findall("S .*", git(anyone, "ls-files", "-t")) == ["S local"]
    assert anyone.sh("git switch -q two", policy=policy).returncode == 0
    assert {name: text(anyone, name) for name in edits} == edits
    assert git(anyone, "diff", "--name-only", "main", "main@{1}") == f"{CI}\n"


def test_an_untracked_file_in_the_way_is_never_overwritten(anyone):
    two_branches(anyone, new="theirs", folder="theirs", **{"a/folder/b/y": "theirs"})
    lay(anyone.work, {"new": "mine", "a/folder/x": "mine", "folder/x": "mine"})
    refused = ["git switch two", "git merge two", "git rebase two", "git cherry-pick two"]
    assert succeeded(anyone, *refused) == []
    assert git(anyone, "status", "--porcelain") == "?? a/\n?? folder/\n?? new\n"
    done = anyone.sh("git pull . two")  # What a pull brings cannot be foreseen.
    assert "git kept this untracked file as a change: new" in done.stderr
    assert [text(anyone, name) for name in ("new", "folder/x", CI)] == ["mine", "mine", "two"]
    assert text(anyone, "a/folder/b/y") == "theirs"


def test_what_the_policy_makes_read_only_does_not_follow(anyone):
    two_branches(anyone)
    anyone.sh("git switch two", policy=filesystem(read=["/usr", CI]))
    assert (text(anyone), text(anyone, ".mcp.json")) == ("one", "two")


def test_a_conflict_in_a_protected_file_leaves_no_half_merge(anyone):
    two_branches(anyone, code="two")
    lay(anyone.work, {CI: "three"})
    git(anyone, "commit", "-qam", "three")
    steps = ["! git merge two", "git diff --quiet HEAD", "! git rebase two", "git rebase --abort"]
    assert succeeded(anyone, *steps) == steps
    assert (text(anyone), git(anyone, "status", "--porcelain")) == ("three", "")


def test_a_pop_of_protected_changes_fails_and_loses_nothing(anyone):
    two_branches(anyone, **{".github/new/x": "two"})
    script = "git switch two; git reset --soft main; echo mine > code; git stash; git stash pop"
    assert anyone.sh(script).returncode == 128
    assert (text(anyone), text(anyone, "code")) == ("two", "mine\n")
    assert git(anyone, "stash", "list")


def test_marks_that_a_killed_git_left_are_named_and_the_next_run_removes_them(anyone):
    two_branches(anyone)
    lay(anyone.work, {".git/hooks/post-checkout": "#!/bin/sh\ntouch stopped; sleep 60"})
    script = "git switch -qc other & until [ -e stopped ]; do sleep 0.05; done"
    done = anyone.sh(script, stdout=subprocess.DEVNULL)
    assert "git was stopped" in done.stderr
    assert "S " in git(anyone, "ls-files", "-t")
    assert anyone.sh("git add code").returncode == 0
    assert "S " not in git(anyone, "ls-files", "-t")


def test_an_agents_worktree_can_be_added_beside_its_protected_settings(user):
    repository(user, {".claude/settings.json": "{}", "code": ""})
    assert user.run("true").returncode == 0
    assert not (user.work / ".claude/worktrees").exists()
    add = ["git worktree add .claude/worktrees/x"]
    work = ["cd .claude/worktrees/x && echo >> code && git commit -am x"]
    refused = ["echo >> .claude/settings.json", "touch .claude/new", "mv .claude w"]
    assert succeeded(user, *add, *work, *refused) == add + work
    assert succeeded(user, *work, "echo >> .claude/worktrees/x/.claude/settings.json") == work
