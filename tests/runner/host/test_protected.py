"""What the host would later run or trust cannot be changed through a writable directory."""

import json
import os
import subprocess

import pytest

from support.files import (
    SECRET,
    attempts,
    filesystem,
    git,
    lay,
    listing,
    paused,
    repository,
    succeeded,
)
from support.sandbox import CHECKOUT, policy_of, wait_for


def test_trusted_files_can_be_read_but_not_changed_or_swapped(user):
    files = [".github/workflows/ci.yml", ".vscode/tasks.json", "app/.claude/settings.json"]
    repository(user, dict.fromkeys([*files, ".mcp.json", "scripts/hooks/pre-push"], "x"))
    git(user, "config", "core.hooksPath", "scripts/hooks")
    git(user, "config", "include.path", "../shared.conf")
    lay(user.work, {"shared.conf": "", ".git/modules/a/b/HEAD": "", ".git/modules/a/b/config": ""})
    allowed = ["cat .github/workflows/ci.yml", "touch app/x", "git add -A", "git commit -m x"]
    refused = [
        *(f"echo >> {name}" for name in files),
        "touch .git/hooks/pre-commit",
        "touch scripts/hooks/pre-commit",
        "touch shared.conf",
        "ln .mcp.json alias",
        "rm .mcp.json",
        "mv .git old",
        "mv app old",
        "mv scripts old",
    ]
    configs = [user.work / ".git/config", user.work / ".git/modules/a/b/config"]
    private = ["git config core.pager false", *(f"echo '[a] b' >> {path}" for path in configs)]
    before = [path.read_text() for path in configs]
    assert succeeded(user, *allowed, *private, *refused) == allowed + private
    assert [path.read_text() for path in configs] == before
    assert user.host("sh", "-c", attempts(*private)).stdout.splitlines() == private
    assert all(path.read_text() != old for path, old in zip(configs, before, strict=True))
    assert user.host("sh", "-c", attempts(*refused)).stdout.splitlines() == refused


def test_naming_a_path_exactly_lifts_its_protection(user):
    repository(user, {".github/a/x": "", ".github/b/x": "", ".vscode/x": ""})
    steps = ["git config a.b c", "touch .github/a/x", "touch .github/b/x", "touch .vscode/x"]
    policy = filesystem(write=[".", ".git/config", ".github/a", ".vs*"])
    assert succeeded(user, *steps, policy=policy) == steps[:2]


def test_a_protected_link_keeps_its_target(user):
    lay(user.work, {"real/tasks.json": ""})
    (user.work / ".vscode").symlink_to("real")
    assert succeeded(user, "touch real/tasks.json", "rm .vscode", "mv real other") == []


def test_a_hook_that_is_a_link_keeps_its_script(user):
    repository(user, {"scripts/check": "", "scripts/other": ""})
    (user.work / ".git/hooks/pre-commit").symlink_to("../../scripts/check")
    steps = ["touch scripts/other", "touch scripts/check", "mv scripts old"]
    assert succeeded(user, *steps) == steps[:1]


def test_the_policy_the_log_and_key_files_are_out_of_reach(user):
    lay(user.work, {"conf/key": SECRET})
    credential = {"env": "TOKEN", "for": "api.example.com/", "key": {"file": "conf/key"}}
    network = {"rules": ["GET api.example.com/ -> allow"], "credentials": [credential]}
    policy = user.work / "conf/policy.json"
    policy.write_text(json.dumps(policy_of({"network": network})))
    user.log = user.work / "audit.jsonl"
    names = ("conf/policy.json", "conf/key", "audit.jsonl")
    steps = [step % name for name in names for step in ("cat %s", "echo >> %s", "rm %s")]
    assert succeeded(user, *steps, "mv conf old", "touch conf/x", policy=policy) == ["touch conf/x"]


def test_a_policy_that_git_tracks_leaves_the_status_clean(user):
    repository(user, {"policy.json": json.dumps(policy_of())})
    steps = ["git diff --exit-code", "echo >> policy.json", "rm policy.json"]
    assert succeeded(user, *steps, policy=user.work / "policy.json") == steps[:1]


def test_our_own_installation_is_read_only(user):
    """`test -w` changes nothing, even if the guard fails."""
    packages = sorted(CHECKOUT.glob("*/sandbox_*/__init__.py"))
    assert len(packages) == 5
    if user.switch:
        for package in packages:
            policy = filesystem(write=[".", str(package.parents[1])])
            assert "the next run trusts" in user.run("true", policy=policy).stderr
        return
    steps = [f"test -w {CHECKOUT}/tests"]
    steps += [f"test -w {path}" for package in packages for path in (package, package.parents[1])]
    assert succeeded(user, *steps, policy=filesystem(write=[".", str(CHECKOUT)])) == steps[:1]


@pytest.mark.parametrize("copy", [False, True])
def test_new_trusted_paths_are_reported_at_exit(user, copy):
    repository(user, {".idea/x": "", "a/b/c/d/e/.envrc": "old"})
    git(user, "config", "core.hooksPath", "hooks-to-be")
    script = """mkdir -p hooks-to-be .vscode node_modules/p/.github node_modules/q
        touch .vscode/tasks.json
        git init -q node_modules/q; touch a/b/c/d/.envrc"""
    done = user.sh(script, flags=["--patch-out", user.base / "p"] * copy)
    named = {line.split()[1] for line in done.stderr.splitlines() if "is new or changed" in line}
    assert named == {
        ".vscode",
        "hooks-to-be",
        "a/b/c/d/.envrc",
        "node_modules/q/.git/config",
        "node_modules/q/.git/hooks",
    }


def test_the_exit_says_why_git_could_not_change_its_config(user):
    repository(user, {"code": ""})
    assert "protected" not in user.sh("git commit --allow-empty -m x").stderr
    done = user.sh("git remote add up ../up", policy=filesystem(read=["/usr", ".git/config"]))
    assert f"git could not change {user.work}/.git/config, which is protected" in done.stderr
    assert (
        "protected"
        not in user.sh("git config a.b c", policy=filesystem(write=[".", ".git/config"])).stderr
    )


def test_a_rebase_left_with_commands_to_run_is_reported(user):
    repository(user, {"code": ""})
    done = user.sh("git commit --allow-empty -m x; git rebase -x false -x true HEAD~")
    assert ".git/rebase-merge is new or changed" in done.stderr


OTHER = "git init -q --bare other; git -C other config core.bare false; git -C other config a.b c"
SWAPS = {
    "commondir": f"{OTHER}; echo ../other > .git/commondir; chmod a-w .git",
    "config.worktree": "git config -f .git/config.worktree a.b c",
    "HEAD": f"{OTHER}; echo other > commondir; rm .git/HEAD; cp other/HEAD .",
}


@pytest.mark.parametrize("name", SWAPS)
def test_a_new_file_cannot_give_the_hosts_git_other_settings(user, name):
    repository(user, {"code": ""})
    git(user, "config", "extensions.worktreeConfig", "true")
    user.host("cp", "-a", user.work, user.base / "unguarded")
    script = SWAPS[name] + "; git config a.b"
    assert user.host("sh", "-c", script, cwd=user.base / "unguarded").stdout == "c\n"

    child = user.start("sh", "-c", SWAPS[name] + "; read line", stdin=subprocess.PIPE)
    assert child.wait(60) == 125
    assert f"{name} appeared" in child.stderr.read()
    assert user.host("git", "config", "a.b").stdout == ""
    assert list(user.work.rglob(f"{name}*untrusted-*"))


@pytest.mark.parametrize("then", ["os.unlink(path)", "os.chmod('.git', 0); os.chmod('.', 0)"])
def test_nor_can_one_that_is_taken_away_or_locked_in_before_we_look(user, then):
    repository(user, {"code": ""})
    script = f"import os; path = '.git/commondir'; os.mknod(path); {then}; input()"
    child = user.start("python3", "-c", script, stdin=subprocess.PIPE)
    assert child.wait(60) == 125
    assert "commondir appeared" in child.stderr.read()
    assert not os.path.lexists(user.work / ".git/commondir")


def test_such_a_file_is_renamed_at_exit_and_never_applied_from_a_copy(user):
    repository(user, {"code": ""})
    user.host("rm", "-r", ".git/hooks")
    script = "mkdir .git/hooks; touch .git/hooks/pre-commit new; echo . > .git/commondir"
    done = user.sh(script, policy={"on-violation": "rebuild"})
    assert ".git/commondir would give the host's git other settings" in done.stderr
    assert (user.work / "new").exists()
    assert not any(os.path.lexists(user.work / ".git" / name) for name in ("hooks", "commondir"))

    assert user.sh("git diff > HEAD").returncode == 0
    (user.work / "HEAD").unlink()
    assert "HEAD appeared" in user.sh("touch HEAD; sleep 0.2; mkdir refs objects").stderr
    assert not (user.work / "HEAD").exists()


def test_protection_returns_after_the_host_saves_by_rename(user):
    repository(user, {"code": ""})
    after = "until git config a.b; do sleep 0.05; done; echo '[c] d' >> .git/config"
    child = paused(user, "", after)
    git(user, "config", "a.b", "from-the-host")
    wait_for(lambda: "is now guarded" in user.log.read_text(), "the guard's return")
    out, err = child.communicate("\n")
    assert (child.returncode, out) == (0, "from-the-host\n"), err
    assert "[c]" not in (user.work / ".git/config").read_text()
    assert "'a.b' changed in" in err
    assert ".git/config was replaced on the host during the run" in err


def test_protection_returns_after_the_host_remakes_a_directory(user):
    lay(user.base, {"work/app/.vscode/tasks.json": "", "new/.vscode/tasks.json": ""})
    child = paused(user, "", attempts("touch app/x", "touch app/.vscode/x", "mv app old"))
    (user.work / "app").rename(user.base / "old")
    (user.base / "new").rename(user.work / "app")
    wait_for(lambda: "is now guarded" in user.log.read_text(), "the guard's return")
    assert child.communicate("\n")[0] == "touch app/x\n"


def test_a_config_that_cannot_be_checked_is_empty(user):
    repository(user, {"code": ""})
    lay(user.work, {".git/config": f"[broken\ntoken = {SECRET}\n"})
    done = user.run("cat", ".git/config")
    assert (done.returncode, done.stdout) == (0, "")
    assert "so it is empty inside" in done.stderr


def test_tokens_in_gits_config_are_masked(user):
    repository(user, {"code": ""})
    git(user, "remote", "add", "origin", f"https://x:{SECRET}@git.example.com/o/r")
    git(user, "config", "http.https://git.example.com/.extraheader", f"AUTHORIZATION: {SECRET}")
    git(user, "config", f"url.https://{SECRET}@git.example.com/.insteadOf", "x:")
    git(user, "config", "include.path", "more")
    lay(user.work, {".git/more": f"[github]\ntoken = {SECRET}\n"})
    before = listing(user.work)[".git/config"]
    half = SECRET[:-3]  # The log has the command.
    done = user.sh(f"grep -r {half} .; git remote get-url origin; git commit -qm x --allow-empty")
    assert (done.returncode, done.stdout) == (0, "https://git.example.com/o/r\n"), done.stderr
    assert SECRET.encode() in before == listing(user.work)[".git/config"]

    done = user.run("true", policy=filesystem(write=[".", ".git/config"]))
    assert done.returncode == 125
    assert "holds a token" in done.stderr
    assert SECRET not in done.stderr + user.log.read_text()


def test_a_token_that_the_host_adds_ends_the_run(user):
    repository(user, {"code": ""})
    child = paused(user, "", "")
    git(user, "config", "http.extraheader", SECRET)
    assert child.wait(60) == 125
    assert "now holds a token" in child.stderr.read()


def test_a_linked_worktree_needs_a_grant_and_the_failure_names_it(user):
    repository(user, {"code": ""})
    git(user, "worktree", "add", "-q", "../w")
    there, commit = user.base / "w", "git commit --allow-empty -m x"
    done = user.sh(commit, cwd=there)
    assert done.returncode == 128
    assert f"add {user.work}/.git to filesystem.write" in done.stderr

    common = user.work / ".git"
    refused = ["echo >> .git", f"touch {common}/hooks/x", f"touch {common}/worktrees/w/commondir"]
    policy = filesystem(write=[".", str(common)])
    assert succeeded(user, commit, *refused, policy=policy, cwd=there) == [commit]


def test_a_planted_git_file_neither_grants_nor_suggests(user):
    lay(user.home, {".ssh/id": SECRET})
    lay(user.work, {".git": f"gitdir: {user.home}/.ssh\n"})
    done = user.run("cat", user.home / ".ssh/id")
    assert (done.returncode, done.stdout) == (1, "")
    assert "filesystem.write" not in done.stderr


def test_pipes_and_loops_left_in_gits_place_do_not_hold_up_the_next_run(user):
    lay(user.work, {".git/HEAD": ""})
    os.mkfifo(user.work / ".git/config")
    (user.work / ".git/hooks").symlink_to("hooks")
    (user.work / ".vscode").symlink_to(".")
    assert succeeded(user, "touch x") == ["touch x"]
