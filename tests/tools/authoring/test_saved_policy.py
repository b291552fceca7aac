"""`init --save`, and which policy `sandbox-run` then takes, from where."""

import json
import os
import re
from pathlib import Path

import pytest

from support.sandbox import SANDBOX_GATEWAY, account

COMMIT = "git -c user.name=t -c user.email=t@example.invalid commit -q --allow-empty -m"


@pytest.fixture
def user():
    # Not the unprivileged one: its files are given to it anew at each start, which redates them.
    with account() as user:
        user.host("sh", "-ec", f"git init -qb main; mkdir sub; touch sub/a; git add .; {COMMIT} a")
        yield user


def save(user, *flags, cwd=None, mark="ours"):
    """Saves a policy that sets MARK, and returns its file."""
    done = user.host(SANDBOX_GATEWAY, "init", "--save", *flags, cwd=cwd)
    file = Path(re.search(r"Wrote (.+) \(", done.stderr)[1])
    file.write_text(file.read_text().replace("[LANG, TERM]", f"[LANG, TERM, MARK={mark}]"))
    return file


def another_project(user):
    other = user.base / "other"
    user.host("sh", "-ec", f"git init -q {other}; cd {other}; touch prize; {COMMIT} a")
    save(user, cwd=other, mark="theirs")
    return other


def test_it_is_found_from_a_subfolder_and_hidden_even_under_a_grant(user):
    file = save(user)
    file.write_text(file.read_text().replace("[/usr]", "[/usr, '~']"))
    (user.home / "plain").write_text("seen\n")
    (user.work / ".env").write_text("hunter2")
    script = f"pwd; echo $MARK; cat {user.home}/plain {file} ../.env; touch ../b; {COMMIT} b"
    done = user.sh(script, cwd=user.work / "sub")
    assert (done.returncode, done.stdout) == (0, f"{user.work}/sub\nours\nseen\n"), done.stderr
    assert f"using the policy saved for {user.work}: {file}\n" in done.stderr
    assert user.host("git", "status", "--short").stdout == "?? .env\n?? b\n"


@pytest.mark.parametrize("linked", [False, pytest.param(True, marks=pytest.mark.long)])
def test_no_sandbox_changes_it_even_one_that_may_write_the_home(user, linked):
    if linked:
        (user.home / "moved").mkdir()
        (user.home / ".local").symlink_to("moved")
    before = (file := save(user)).read_text()
    ways = [f"echo x > {file}", f"rm {file}", f"touch {file.parent}/new"]
    ways += [f"mv {folder} {folder}.old" for folder in file.parents[:4]]
    script = "".join(f"{way} && echo {way!r}; " for way in ways) + f"mkdir {user.home}/a; echo ran"
    done = user.sh(script, policy={"filesystem": {"write": [".", "~"]}})
    assert done.stdout == "ran\n" and (user.home / "a").is_dir(), done.stderr
    assert file.read_text() == before and os.listdir(file.parent) == [file.name]


def test_a_named_policy_wins_and_other_folders_keep_the_built_in_one(user):
    save(user)
    (beside := user.base / "work-2").mkdir()
    for done in (user.sh("echo x$MARK", policy={}), user.sh("echo x$MARK", cwd=beside)):
        assert done.stdout == "x\n" and "saved" not in done.stderr


@pytest.mark.long
def test_edits_are_replaced_only_by_force_and_then_kept(user):
    for _ in range(2):  # Unedited, there is nothing to lose.
        assert user.host(SANDBOX_GATEWAY, "init", "--save").returncode == 0
    file = save(user)
    edited = file.read_text()
    done = user.host(SANDBOX_GATEWAY, "init", "--save")
    assert (done.returncode, file.read_text()) == (2, edited) and str(file) in done.stderr
    done = user.host(SANDBOX_GATEWAY, "init", "--save", "--force")
    assert "MARK" not in file.read_text() and f"{file}.1" in done.stderr
    assert Path(f"{file}.1").read_text() == edited
    assert user.host(SANDBOX_GATEWAY, "init", "--save", "-o", "x").returncode == 2


@pytest.mark.long
def test_a_broken_saved_policy_stops_the_run(user):
    file = save(user)
    file.write_text("filesystem: [")
    done = user.run("echo", "ran")
    assert (done.returncode, done.stdout) == (125, "") and f"{file}:" in done.stderr


@pytest.mark.parametrize("saved", [True, pytest.param(False, marks=pytest.mark.long)])
def test_a_linked_worktree_gets_the_policy_and_commits_but_plants_no_hook(user, saved):
    linked, policy = user.base / "linked", None
    if saved:
        save(user)
    else:
        user.host(SANDBOX_GATEWAY, "init")
        policy = user.work / "sandbox-policy.yaml"
    user.host("git", "worktree", "add", "-q", linked)
    for word in ("first", "second"):  # By the second, a sandbox has had the worktree.
        script = f"{COMMIT} {word} && ! ls {user.work}/sub && ! touch {user.work}/.git/hooks/x"
        done = user.sh(script, cwd=linked / "sub", policy=policy)
        assert done.returncode == 0, done.stderr
        assert user.host("git", "log", "-1", "--format=%s", "linked").stdout == f"{word}\n"


@pytest.mark.long
def test_a_workspace_starts_under_it_from_a_subfolder(user):
    save(user)
    (user.work / ".env").write_text("hunter2")
    script = f"pwd; echo $MARK; cat ../.env; {COMMIT} b"
    done = user.sh(script, cwd=user.work / "sub", flags=["--workspace", "fix"])
    assert (done.returncode, done.stdout) == (0, f"{user.work}/sub\nours\n"), done.stderr
    assert user.host("git", "log", "-1", "--format=%s", "sandbox/fix").stdout == "b\n"


def test_a_git_file_that_a_sandbox_wrote_picks_nothing_and_widens_nothing(user):
    other, loose = another_project(user), user.base / "loose"
    loose.mkdir()
    # Both halves of the pointer, each written by the sandbox that can.
    back = other / ".git/worktrees/loose"
    user.sh(f"mkdir -p {back} && echo {loose}/.git > {back}/gitdir", cwd=other)
    user.sh(f"echo gitdir: {back} > .git", cwd=loose)
    for planted in back.glob("gitdir.*"):  # Even if the first one's guard had not seen it.
        planted.rename(back / "gitdir")
    assert (back / "gitdir").exists() and (loose / ".git").exists()
    look = f"echo x$MARK; ls {other}/.git/HEAD"
    done = user.sh(look, cwd=loose)
    assert done.stdout == "x\n" and f"could have written {loose}/.git" in done.stderr
    file = save(user, cwd=loose, mark="own")
    assert user.sh(look, cwd=loose).stdout == "xown\n"

    # The same files are believed once nothing shows that a sandbox had the folder.
    file.unlink()
    for mark in (file.parents[1] / "written-v1").iterdir():
        mark.unlink()
    assert user.sh(look, cwd=loose).stdout == f"xtheirs\n{other}/.git/HEAD\n"


@pytest.mark.long
def test_a_nested_repository_or_pointer_changes_nothing(user):
    other = another_project(user)
    save(user)
    user.host("git", "-C", other, "worktree", "add", "-q", user.work / "pointer")
    user.sh("git init -q nested")
    for folder in ("pointer", "nested"):
        done = user.sh(f"echo $MARK; ls ../sub {other}/.git", cwd=user.work / folder)
        assert done.stdout == "ours\n../sub:\na\n"


@pytest.mark.long
def test_a_planted_link_does_not_lead_to_another_projects_policy(user):
    other = another_project(user)
    save(user)
    user.sh(f"ln -s {other} docs; ln -s sub inner")
    os.symlink(other, user.base / "mine")

    def run_in(folder):
        flags = ["--result-json", user.base / "result.json"]
        return user.sh("echo $MARK", cwd=folder, env={"PWD": folder}, flags=flags)

    done = run_in(user.work / "docs")
    assert (done.returncode, done.stdout) == (125, "") and "cd -P" in done.stderr
    assert json.loads((user.base / "result.json").read_text())["reason"] == "failed"
    assert run_in(user.base / "mine").stdout == "theirs\n"
    assert run_in(user.work / "inner").stdout == "ours\n"


@pytest.mark.long
def test_a_project_is_a_whole_path_and_follows_no_link(user):
    os.symlink(user.work, user.base / "link")
    script, sub = "ls ../.git/HEAD", user.work / "sub"
    assert user.sh(script, cwd=sub, policy={"project": str(user.work)}).returncode == 0
    assert user.sh(script, cwd=sub, policy={"project": str(user.base / "link")}).returncode == 2
    assert "not a whole path" in user.sh(script, cwd=sub, policy={"project": ".."}).stderr


def test_flags_go_after_the_command_that_they_name(user):
    policy = {"process": {"env": ["SANDBOX_FLAGS_ECHO=a  b"]}}
    assert user.run("/bin/echo", "c", policy=policy).stdout == "a b c\n"
    assert user.run("printf", "c", policy=policy).stdout == "c"
