"""On a copy, the host's files change only when the user applies the changes."""

import os
import random
import shutil
import subprocess

from support.files import SECRET, filesystem, git, lay, listing, paused, repository

FILES = {
    "edit": "old\n",
    "remove": "x",
    "dir/a": "a",
    "dir/sub/b": "b",
    "again/old": "",
    "kind": "",
}
WORK = r"""echo new > edit; rm remove; rm -r dir again kind; mkdir again kind; echo 1 > again/new
    echo 2 > kind/file; echo 3 > dir; ln -s edit link; printf '\0\1' > 'odd "näme'
    echo '#!/bin/sh' > tool; chmod +x tool"""


def review(user, script, answer, **options):
    """With no terminal, the answer is read from stdin, which the command sees first."""
    return finish(start_review(user, script, **options), answer)


def start_review(user, script, **options):
    return paused(user, script, "", flags=["--review"], start_new_session=True, **options)


def finish(child, answer):
    child.stdin.write("\n")
    child.stdin.flush()
    said = ""
    while not said.endswith("[a/d/f] ") and (more := child.stderr.read(1)):
        said += more
    return said + child.communicate(answer)[1]


def expected(user, script):
    plain = shutil.copytree(user.work, user.base / "plain", symlinks=True)
    subprocess.run(["sh", "-c", script], cwd=plain, capture_output=True)
    return listing(plain)


def test_applying_gives_what_a_plain_run_would(user):
    lay(user.work, FILES)
    before, after = listing(user.work), expected(user, WORK)
    said = review(user, WORK, "d\n")
    assert "-old\n+new\n" in said
    assert "delete  dir/sub/b" in said
    assert listing(user.work) == before
    assert "applied the changes" in review(user, WORK, "a\n")
    assert listing(user.work) == after
    assert os.access(user.work / "tool", os.X_OK)
    assert {path.lstat().st_uid for path in user.work.rglob("*")} == {user.uid}
    assert not any(user.home.glob(".local/state/sandbox-gateway/workspaces-v1/*"))


def test_random_edits_apply_as_a_plain_run_would_make_them(user):
    chance = random.Random(7)

    def edits(count):
        def path():
            return "/".join(chance.choices("abc", k=chance.randint(1, 3)))

        forms = ["mkdir -p {}"] * 3 + ["echo {1} > {0}"] * 3 + ["rm -r {}", "mv {} {}"]
        forms += ["ln -s /no/such/place {}", "echo x >> {}"]
        steps = (chance.choice(forms).format(path(), path()) for _ in range(count))
        return "exec 2>/dev/null\n" + "\n".join(steps)

    script = ""
    for trial in range(12):
        (user.work / str(trial)).mkdir()
        subprocess.run(["sh", "-c", edits(15)], cwd=user.work / str(trial))
        script += f"(cd {trial}; {edits(15)})\n"
    before, after = listing(user.work), expected(user, script)
    review(user, script, "a\n")
    assert listing(user.work) == after != before


def test_what_the_user_wrote_meanwhile_is_never_lost(user):
    lay(user.work, {"both": "old", "dir/old": "", "theirs": "old"})
    child = start_review(user, "echo theirs | tee both theirs twice >/dev/null; rm -r dir")
    mine = dict.fromkeys(("both", "twice", "dir/new"), "mine")
    lay(user.work, mine)
    said = finish(child, "a\n")
    assert listing(user.work) == {
        **dict.fromkeys(mine, b"mine"),
        "dir": None,
        "theirs": b"theirs\n",
    }
    assert "both changed on the host during the run" in said
    kept = user.home.glob(".local/state/sandbox-gateway/workspaces-v1/*/*/upper/both")
    assert [path.read_text() for path in kept] == ["theirs\n"]


def test_a_single_file_grant_is_copied_too(user):
    lay(user.work, {"a.json": "old\n"})
    for answer, text in (("d\n", "old\n"), ("a\n", "new\n")):
        review(user, "echo new > a.json", answer, policy=filesystem(write=["a.json"]))
        assert (user.work / "a.json").read_text() == text


def test_no_answer_applies_nothing_and_keeps_the_work(user):
    assert "kept under" in review(user, "echo work > result", "")
    assert listing(user.work) == {}
    assert any(user.home.glob(".local/state/sandbox-gateway/workspaces-v1/*/*/upper/result"))


def test_hostile_changes_stay_text_and_stay_inside(user):
    lay(user.home, {"private": SECRET})
    lay(user.work, {"dir/private": "", ".env": SECRET})
    (user.work / "out").symlink_to(user.home)
    script = rf"""rm -r dir out; ln -s {user.home} dir; ln -s {user.home}/private peek
        mkdir out closed .vscode; echo x > out/private
        echo hidden > closed/f; chmod 0 closed/f closed
        mkfifo pipe; truncate -s 1G sparse; printf '\033[2J\r' > "$(printf 'a\033[1m')"
        echo x > .vscode/tasks.json"""
    said = review(user, script, "a\n", policy=filesystem(absent=[".env"]))
    assert SECRET not in said
    assert "\033" not in said
    assert "+hidden" in said
    assert ".vscode/tasks.json  <- the host may run or trust this" in said
    assert (user.home / "private").read_text() == (user.work / ".env").read_text() == SECRET
    assert (user.work / "out/private").read_text() == "x\n"
    assert (user.work / "sparse").stat().st_blocks == 0
    assert not (user.work / "pipe").exists()


def test_the_patch_holds_the_changes_but_no_new_workflow(user):
    repository(user, FILES)
    before, after = listing(user.work), expected(user, WORK)
    script = f"{WORK}\nmkdir .github; touch .github/ci.yml; git add -A; git commit -qm x"
    done = user.sh(script, flags=["--patch-out", user.base / "out.patch"])
    assert done.returncode == 0, done.stderr
    assert ".github/ci.yml is not in the patch" in done.stderr
    assert listing(user.work) == before
    git(user, "apply", user.base / "out.patch")
    assert listing(user.work) == after


def test_a_rebuild_starts_from_the_first_files_and_the_first_home(user):
    """The command reads from stdin whether to break the rules, so the second attempt does not."""
    policy = {**filesystem(home="agent"), "on-violation": "rebuild"}
    script = """echo once | tee -a log >> ~/log; read line
        [ "$line" ] && curl -s http://unlisted.example.com/; true"""
    done = user.sh(script, policy=policy, input="break\n")
    assert (done.returncode, "rebuilding" in done.stderr) == (0, True), done.stderr
    assert user.sh("cat log ~/log", policy=policy).stdout == "once\nonce\n"


def test_the_modes_of_directories_are_applied(user):
    lay(user.work, {"private/key": "", "same/": ""})
    script = "chmod 700 private; touch private/new same/new; mkdir -m 777 open"
    said = review(user, script, "a\n")
    assert ("modify  private/" in said, "modify  same/" in said) == (True, False)
    modes = {path.name: path.stat().st_mode & 0o777 for path in user.work.iterdir()}
    assert modes == {"private": 0o700, "same": 0o755, "open": 0o777}


def test_a_directory_that_git_cannot_move_on_a_copy_moves_with_mv(user):
    repository(user, {"old/a": "a"})
    review(user, "mv old new && git add -A old new", "a\n")
    assert git(user, "status", "--porcelain") == "R  old/a -> new/a\n"
