"""`--workspace NAME`: a private checkout that lasts, whose commits come back as a branch."""

import json
import subprocess
import sys

import pytest

from support import git_player
from support.files import SECRET, filesystem, git, lay, listing, paused, repository
from support.origin import Origin
from support.sandbox import SANDBOX_GATEWAY
from support.window import Window

NAMED = ["--workspace", "w"]
HIDING = filesystem(absent=["**/.env"])
COMMIT = "echo $$ >> a; git add -A; git commit -qm"


def inside(user, script, flags=NAMED, **options):
    done = user.run("sh", "-ec", script, flags=flags, **options)
    assert done.returncode == 0, done.stderr
    user.own = lambda: None  # Its chown would count as a change to every file.
    return done


def on_host(user, script):
    env = {"EMAIL": "t@example.com", "GIT_AUTHOR_NAME": "T", "GIT_COMMITTER_NAME": "T"}
    done = user.host("sh", "-ec", script, env=env)
    assert done.returncode == 0, done.stderr
    return done.stdout


def workspaces(user, *words):
    return user.host(SANDBOX_GATEWAY, "workspaces", *words)


def subjects(user, branch="sandbox/w"):
    return git(user, "log", "--format=%s", branch).split()


def test_all_of_git_works_on_the_users_files_and_only_commits_come_back(user):
    repository(user, {"src/b": "b\n", ".env": SECRET, ".gitignore": ".venv\n", ".github/ci": ""})
    lay(user.work, {"src/b": "edited\n", ".venv/lib": "lib\n", "deep/.env": SECRET})
    git(user, "remote", "add", "origin", f"https://me:{SECRET}@git.example.com/r.git")
    config = (user.work / ".git/config").read_text()
    script = f"""
        pwd; cat .venv/lib; git status --porcelain; git remote get-url origin
        find . -name .env; grep -rl {SECRET} . || true
        printf '#!/bin/sh\\necho hooked > "$1"' > .git/hooks/commit-msg; chmod +x .git/hooks/*
        git config my.key kept; git mv src lib; echo new > .github/ci; git add -A; git commit -qm x
        git worktree add -q /tmp/other; ls -A /tmp/other | grep env || true; echo left > over
    """
    policy = user.write_policy(HIDING)
    done = inside(user, script, policy=policy)
    assert done.stdout == f"{user.work}\nlib\n M src/b\nhttps://git.example.com/r.git\n"
    assert "sandbox/w changes .github/ci, which the host or CI may run" in done.stderr
    assert subjects(user) == ["hooked", "first"]
    tree = git(user, "ls-tree", "-r", "--name-only", "sandbox/w").split()
    assert tree == [".env", ".github/ci", ".gitignore", "lib/b"]
    assert git(user, "status", "--porcelain") == " M src/b\n?? deep/\n"
    assert (user.work / ".git/config").read_text() == config
    again = inside(user, "git config my.key; cat over", policy=policy)
    assert (again.stdout, again.stderr.count("sandbox/w")) == ("kept\nleft\n", 0)


@pytest.mark.long
def test_nothing_that_the_user_does_meanwhile_reaches_it(anyone):
    user = anyone
    repository(user, {"a": "a\n", ".env": "old"})
    after = f"cat a; ls -A; git fsck; {COMMIT} mine"
    child = paused(user, "", after, flags=NAMED, policy=HIDING)
    assert "w is in use" in user.run("true", flags=NAMED).stderr
    inside(user, f"{COMMIT} other", flags=["--workspace", "v"], log=False)
    on_host(
        user,
        f"""echo {SECRET} > new; mv new .env; echo b > a; git commit -qam rewritten --amend
        git branch -qD sandbox/v; git reflog expire --expire=now --all; git gc -q --prune=now""",
    )
    out, err = child.communicate("\n")
    assert (child.returncode, out) == (0, "a\n.git\na\n"), err
    assert subjects(user) == ["mine", "first"]
    git(user, "fsck", "--strict")


@pytest.mark.long
def test_a_commit_of_the_users_on_the_branch_is_never_lost(anyone):
    user = anyone
    repository(user, {"a": ""})
    inside(user, f"{COMMIT} one")
    assert "in place of" in inside(user, "git commit -q --amend -m two").stderr
    git(user, "switch", "-q", "sandbox/w")
    assert "sandbox/w+1" in inside(user, f"{COMMIT} three").stderr
    assert git(user, "status", "--porcelain") == ""
    on_host(user, "git commit -q --allow-empty -m users; git switch -q main")
    done = inside(user, f"git switch -qc side; {COMMIT} aside; git switch -q main; {COMMIT} four")
    assert "the branch side has commits that stay" in done.stderr
    assert subjects(user) == ["users", "two", "first"]
    assert subjects(user, "sandbox/w+1") == ["four", "three", "two", "first"]
    assert "side" in (refused := workspaces(user, "drop", "w")).stderr and refused.returncode == 2
    inside(user, "git branch -qD side")
    assert workspaces(user, "drop", "w").returncode == 0


def test_after_a_kill_the_commands_bring_back_show_apply_and_drop(user):
    repository(user, {"a": "", "gone": "", "both": "", "d/x": "", "mine": "", ".gitignore": "*.o"})
    script = f"{COMMIT} one; rm gone; echo theirs > both; mv d e; echo new > .envrc; touch a.o"
    child = paused(user, script, "", flags=NAMED)
    child.kill()
    child.communicate()
    user.own = lambda: None
    on_host(user, "echo mine > both; echo mine > mine; touch added")
    row = json.loads(workspaces(user, "list", "--json").stdout)
    assert (row["name"], row["state"], subjects(user)) == ("w", "idle", ["one", "first"])
    assert "not applied" not in user.run("true").stderr
    shown = workspaces(user, "diff", "w").stdout
    assert "+new" in shown and "may run or trust" in shown and "git ignores (a.o)" in shown
    assert "added" not in shown and "a/mine" not in shown
    done = workspaces(user, "apply", "w")
    assert done.returncode == 1 and "both changed on the host" in done.stderr
    files = {name: data for name, data in listing(user.work).items() if name[:4] != ".git"}
    assert sorted(files) == [".envrc", "a", "added", "both", "e", "e/x", "mine"]
    assert files["both"] == files["mine"] == b"mine\n"
    inside(user, "echo newer > .envrc")
    on_host(user, "rm both")
    assert workspaces(user, "apply", "w", "--keep-ignored").returncode == 0
    assert on_host(user, "cat .envrc both a.o") == "newer\ntheirs\n"
    assert workspaces(user, "drop", "w").returncode == 0
    assert workspaces(user, "list").stdout == "" and subjects(user) == ["one", "first"]


def test_a_workspace_has_its_own_home_and_is_reached_by_name_and_keeps_unsaved_work(user):
    repository(user, {"a": ""})
    lay(user.work, {"mine": "not committed, and not lost"})
    policy = user.write_policy(filesystem(home="dev"))
    inside(user, "touch ~/project", flags=[], policy=policy)
    script = "touch ~/talk; echo b > a; git commit -qam one; mkdir new; echo draft > new/draft"
    run = paused(user, script, "", flags=NAMED, policy=policy)
    assert user.host(SANDBOX_GATEWAY, "exec", "w", "--", "sh", "-c", "ls ~").stdout == "talk\n"
    assert user.host(SANDBOX_GATEWAY, "stop", "w").returncode == 0 and run.wait(60) == 143
    assert "no run answers in the workspace w" in user.host(SANDBOX_GATEWAY, "stop", "w").stderr
    assert "alone has the changes to new/draft\n" in workspaces(user, "drop", "w").stderr
    assert inside(user, "ls ~; rm -r new", policy=policy).stdout == "talk\n"
    assert workspaces(user, "drop", "w").returncode == 0
    assert not list(user.home.rglob("talk")) and list(user.home.rglob("project"))


def test_nothing_that_the_command_plants_runs_on_the_host(anyone):
    user = anyone
    repository(user, {"a": ""})
    ran = user.base / "ran"
    script = f"""
        {COMMIT} one
        printf '#!/bin/sh\\necho $0 >> {ran}; cat' > plant; chmod +x plant
        for name in reference-transaction post-index-change; do cp plant .git/hooks/$name; done
        cp plant filter; echo '* filter=x' > .git/info/attributes; touch a
        git config filter.x.clean ./filter; git config core.fsmonitor ./plant
        git config diff.external ./external; cp plant external
        git init -q inner; git -C inner commit -qm x --allow-empty; git add inner 2>/dev/null
        git -C inner config core.fsmonitor ../plant; echo x > inner/x
        git commit -qm inner; touch a
    """
    inside(user, script)
    for words in (["list"], ["diff", "w"], ["diff", "w", "--patch-out=../p"], ["apply", "w"]):
        assert workspaces(user, *words).returncode == 0
    on_host(user, "git status; git stash -u; git merge sandbox/w")
    assert not ran.exists()
    copy = json.loads(workspaces(user, "list", "--json").stdout)["path"] + f"/root{user.work}"
    on_host(user, f"cd {copy}; echo >> a; git diff; git add a; git branch unguarded")
    for name in ("./plant", "filter", "external", "reference-transaction"):
        assert name in ran.read_text()


@pytest.mark.long
def test_a_malformed_commit_does_not_come_back_and_is_not_dropped_unasked(anyone):
    user = anyone
    repository(user, {"a": ""})
    script = """
        tree=$(printf '040000 tree %s\\t.git\\n' $(git rev-parse HEAD:) | git mktree)
        git update-ref HEAD $(git commit-tree -m bad $tree)
    """
    assert "hasDotgit" in inside(user, script).stderr
    assert git(user, "branch", "--list", "sandbox/*") == ""
    assert workspaces(user, "drop", "w").returncode == 2
    assert workspaces(user, "drop", "w", "--force").returncode == 0


@pytest.mark.long
def test_lfs_objects_come_back_or_are_named(anyone):
    user = anyone
    repository(user, {"a": ""})
    script = """
        git lfs install --local; git lfs track '*.bin'; echo good > good.bin; echo bad > bad.bin
        git add -A; git commit -qm large; echo forged > $(grep -rl bad .git/lfs/objects)
    """
    said = inside(user, script).stderr
    assert "LFS object of bad.bin did not come back" in said and "good.bin" not in said
    assert on_host(user, "cat .git/lfs/objects/*/*/*") == "good\n"


@pytest.mark.long
def test_it_works_from_a_subfolder_of_a_linked_worktree(user):
    repository(user, {"sub/a": ""})
    git(user, "worktree", "add", "-q", "../linked")
    here = user.base / "linked/sub"
    narrow = user.run("true", flags=NAMED, cwd=here, policy={})
    assert narrow.returncode == 125 and f"add {here.parent} to filesystem.write" in narrow.stderr
    done = inside(user, f"pwd; ls -A {user.work}; {COMMIT} one", cwd=here)
    assert done.stdout == f"{here}\n.git\n"
    assert (subjects(user), subjects(user, "linked")) == (["one", "first"], ["first"])
    assert "is taken" in user.run("true", flags=NAMED).stderr


def test_a_git_file_that_a_sandbox_could_write_brings_no_other_repository(anyone):
    repository(anyone, {"a": SECRET})
    lay(anyone.base, {"other/.git": f"gitdir: {anyone.work}/.git\n"})
    assert SECRET in git(anyone, "show", "HEAD:a", cwd=anyone.base / "other")
    done = anyone.run("git", "show", "HEAD:a", flags=NAMED, cwd=anyone.base / "other")
    assert (done.returncode, done.stdout) == (125, "")


@pytest.mark.long
def test_nor_does_one_at_a_path_that_the_other_repository_still_lists(anyone):
    repository(anyone, {"a": SECRET})
    git(anyone, "worktree", "add", "-q", "../linked")
    here, show = anyone.base / "linked", ("git", "show", "HEAD:a")
    pointer = (here / ".git").read_text()
    on_host(anyone, f"rm -r {here}; mkdir {here}")
    assert anyone.sh("cat > .git", input=pointer, cwd=here).returncode == 0
    done = anyone.run(*show, flags=NAMED, cwd=here)
    assert done.returncode == 125 and "a sandbox could have written" in done.stderr
    policy = filesystem(read=["/usr", f"{anyone.work}/.git"])
    assert inside(anyone, "git show HEAD:a", cwd=here, policy=policy).stdout == SECRET


@pytest.mark.long
def test_a_later_policy_hides_more_and_its_read_only_paths_hold(anyone):
    user = anyone
    repository(user, {".env": SECRET, "docs/a": ""})
    assert inside(user, "cat .env; touch docs/b; mkdir own; echo own > own/.env").stdout == SECRET
    policy = filesystem(read=["/usr", "docs"], absent=["**/.env"])
    script = "find . -name .env; git status -s -uno; touch docs/c || echo refused"
    done = inside(user, script, policy=policy)
    assert done.stdout == "./own/.env\nrefused\n" and ".env is hidden now" in done.stderr


@pytest.mark.long
def test_a_stand_in_is_shown_and_never_committed(user):
    repository(user, {".env": SECRET, "example": "stand-in\n"})
    lay(user.work, {"local.env": SECRET})
    mounts = [{"from": "example", "at": name} for name in (".env", "local.env", "new.env")]
    script = f"cat .env *.env; git status -s; {COMMIT} one; git stash -uq; git reset -q --hard"
    done = inside(user, script, policy=filesystem(mounts=mounts))
    assert done.stdout == "stand-in\n" * 3 and ".env is hidden, but git tracks it" in done.stderr
    assert git(user, "diff", "--name-only", "main", "sandbox/w") == "a\n"


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"absent": [".git"]}, "which the policy hides"),
        ({"mounts": [{"from": "a", "at": "/data", "write": True}]}, "write your own"),
    ],
)
def test_a_policy_that_a_workspace_would_undo_is_refused(anyone, keys, said):
    repository(anyone, {"a": ""})
    done = anyone.run("true", flags=NAMED, policy=filesystem(**keys))
    assert done.returncode == 125 and said in done.stderr
    assert anyone.run("true", policy=filesystem(**keys)).returncode == 0


@pytest.mark.long
def test_a_hidden_repository_is_not_copied_for_its_linked_worktree(anyone):
    repository(anyone, {"a": ""})
    git(anyone, "worktree", "add", "-q", "../linked")
    here = anyone.base / "linked"
    done = anyone.run("true", flags=NAMED, cwd=here, policy=filesystem(absent=[str(anyone.work)]))
    assert done.returncode == 125 and "which the policy hides" in done.stderr
    inside(anyone, "git log", cwd=here, policy={})


@pytest.mark.long
def test_three_start_at_once_and_a_killed_one_goes_on_where_it_was(user):
    repository(user, {"a": ""})
    user.own()
    user.own = lambda: None
    runs = {
        name: user.start(
            *("sh", "-ec", f"{COMMIT} {name}; echo {name} > open; echo ready; read line"),
            flags=["--workspace", name],
            log=False,
            stdin=subprocess.PIPE,
        )
        for name in "uvw"
    }
    for run in runs.values():
        assert run.stdout.readline() == "ready\n", run.communicate()
    runs["w"].kill()
    for run in runs.values():
        run.stdin.write("\n" * (run is not runs["w"]))
        run.stdin.flush()
    assert [run.wait(120) for run in runs.values()] == [0, 0, -9]
    assert inside(user, "cat open").stdout == "w\n"
    assert [subjects(user, f"sandbox/{name}") for name in runs] == [[n, "first"] for n in runs]
    assert git(user, "status", "--porcelain") == ""


@pytest.mark.long
def test_a_quarantine_marks_it_and_a_script_must_say_so_to_apply(anyone):
    repository(anyone, {"a": ""})
    script = f"{COMMIT} one; curl -s http://unlisted.example.com/"
    done = anyone.sh(script, flags=NAMED, policy={"on-violation": "quarantine"})
    assert done.returncode == 123 and "read its evidence before" in done.stderr
    assert workspaces(anyone, "apply", "w").returncode == 2
    assert (anyone.work / "a").read_text() == ""
    assert workspaces(anyone, "apply", "w", "--quarantined").returncode == 0
    assert (anyone.work / "a").read_text() != ""


@pytest.mark.parametrize(
    ("flags", "policy", "said"),
    [
        (["--workspace", "../up"], None, "cannot name a workspace"),
        (["--workspace", ""], None, "cannot name a workspace"),
        ([*NAMED, "--review"], None, "is a copy already"),
        (NAMED, {"runtime": "gvisor"}, "runtime: gvisor cannot"),
        (NAMED, {"on-violation": "rebuild"}, "on-violation: rebuild cannot"),
        (NAMED, None, "is in no git checkout"),
    ],
)
def test_what_cannot_work_is_refused_by_name(anyone, flags, policy, said):
    done = anyone.run("true", flags=flags, policy=policy)
    assert done.returncode == 125 and said in done.stderr and "fix:" in done.stderr


@pytest.mark.long
def test_widen_goes_on_in_the_same_workspace_even_from_a_subfolder(anyone):
    repository(anyone, {"sub/a": ""})
    here = anyone.work / "sub"
    with Origin(anyone.base / "origin") as origin:
        anyone.env |= origin.env
        fetch = f"curl -sf --noproxy '' {origin.url('/pkg', 'localhost')}"
        script = f"echo turn >> ../turns; {fetch} || exit; {COMMIT} widened"
        assert anyone.sh(script, flags=NAMED, log=False, cwd=here).returncode
        with Window(anyone, SANDBOX_GATEWAY, "widen", cwd=here) as window:
            window.say_yes()
            assert window.process.wait(60) == 0
    assert window.shown.count("    was: ") == 1
    assert git(anyone, "show", "sandbox/w:turns") == "turn\nturn\n"
    assert not (anyone.work / "turns").exists()


def test_the_api_has_workspaces_too(anyone):
    repository(anyone, {"a": ""})
    program = f"""
from sandbox_runner import Sandbox
with Sandbox(workspace="w") as box:
    assert box.run(["sh", "-ec", "{COMMIT} one"]).returncode == 0
"""
    done = anyone.host(sys.executable, "-c", program)
    assert done.returncode == 0, done.stderr
    assert (subjects(anyone), (anyone.work / "a").read_text()) == (["one", "first"], "")


# A tracked hidden file makes a sparse checkout. In one, git's `reset --merge` passes over an
# untracked file that is in its way, where it would fail. Seed 2 does that, so it hides nothing.
_PLAYS = [(1, True), (2, False), (3, True), (4, True)]


@pytest.mark.parametrize(
    ("seed", "hide"), [(0, True), *(pytest.param(*play, marks=pytest.mark.long) for play in _PLAYS)]
)
def test_everyday_git_agrees_with_the_host(anyone, seed, hide):
    user = anyone
    settings = ["/usr", "~/.gitconfig", "~/.config/git"]
    policy = filesystem(**git_player.POLICY["filesystem"], read=settings)
    policy["filesystem"]["absent"] = [".env"] * hide
    # The one difference: the hidden file is outside a sparse checkout.
    same = """git() { case "$*" in
        "ls-files -sv") command git "$@" | sed '/\\t.env$/s/^S/H/';;
        "config --local --list") command git "$@" | grep -v sparse;;
        *) command git "$@";; esac; }
    """

    def run(script):
        return user.sh(same * hide + script, flags=NAMED, policy=policy)

    commands = git_player.sequence(seed, len(git_player.COMMANDS))
    expected, got = git_player.differential(user, commands, run, run)
    assert got == expected
    assert run("test -e .env").returncode == hide
    head = run("git commit -qm last --allow-empty && git rev-parse HEAD").stdout
    assert git(user, "rev-parse", "sandbox/w") == head and SECRET in on_host(user, "cat .env")
    assert git(user, "status", "--porcelain") == "" and git(user, "diff", "origin/main") == ""
