"""A patch and a review leave out what git ignores, and a review can go file by file."""

import json

from support.files import lay, repository
from support.sandbox import SANDBOX_GATEWAY

BUILD = "mkdir out; echo 1 > out/a; echo 2 > b.log; echo 3 > kept.log; echo 4 > new"


def project(user):
    repository(user, {"kept.log": ""})
    lay(user.work, {".gitignore": "out/\n*.log\nlogs/\n"})


def patched(user, *flags):
    patch = user.base / "patch"
    done = user.sh(BUILD, flags=["--patch-out", patch, *flags])
    lines = patch.read_text().splitlines()
    return [line[6:] for line in lines if line.startswith("+++")], done.stderr


def test_a_patch_leaves_out_ignored_files_unless_they_are_tracked_or_asked_for(user):
    project(user)
    names, said = patched(user)
    assert names == ["kept.log", "new"]
    assert "left out 2 files that git ignores (b.log, out): --keep-ignored" in said
    names, said = patched(user, "--keep-ignored")
    assert names == ["b.log", "kept.log", "new", "out/a"] and "left out" not in said


def test_the_commands_own_ignore_rules_hide_nothing_from_a_review(anyone):
    project(anyone)
    script = f"{BUILD}; echo new > .gitignore; echo new >> .git/info/exclude; git branch side"
    done = anyone.sh(script, flags=["--review"], input="a\n")
    assert "add     new" in done.stderr and "add     b.log" not in done.stderr
    applied = sorted(path.name for path in anyone.work.iterdir())
    assert applied == [".git", ".gitignore", "kept.log", "new"]
    assert (anyone.work / ".git/logs/refs/heads/side").exists()


def test_a_review_goes_file_by_file_and_keeps_what_was_declined(anyone):
    lay(anyone.work, {"c": "mine\n"})
    script = "mkdir a b; echo 1 > a/x; echo 2 > b/y; rm c"
    done = anyone.sh(script, flags=["--review"], input="f\ny\nn\nn\n")
    assert "apply a/x? [y/n]" in done.stderr and "the changes that you chose" in done.stderr
    assert sorted(path.name for path in anyone.work.rglob("*")) == ["a", "c", "x"]
    name = json.loads(anyone.host(SANDBOX_GATEWAY, "workspaces", "list", "--json").stdout)["name"]
    assert anyone.host(SANDBOX_GATEWAY, "workspaces", "apply", name).returncode == 0
    assert sorted(path.name for path in anyone.work.rglob("*")) == ["a", "b", "x", "y"]


def test_a_review_that_is_not_answered_to_its_end_applies_nothing(anyone):
    done = anyone.sh("touch a b", flags=["--review"], input="f\ny\n")
    assert "nothing was applied" in done.stderr and not any(anyone.work.iterdir())
