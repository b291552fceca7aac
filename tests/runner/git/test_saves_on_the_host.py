"""A save or a switch on the host ends the run only if a hidden file may have been read."""

import time

import pytest

from support.files import SECRET, filesystem, git, lay, paused, repository
from support.sandbox import wait_for

ENV = filesystem(absent=[".env"])


def masked(user, times):
    wait_for(lambda: user.log.read_text().count("is now guarded") >= times, "the mask's return")


def by_rename(path):
    path.with_name("new").write_text(SECRET)
    path.with_name("new").rename(path)


def with_a_backup(path):
    path.rename(backup := path.with_name(".env~"))
    path.write_text(SECRET)
    backup.unlink()


@pytest.mark.parametrize("save", [by_rename, with_a_backup])
def test_an_editors_saves_leave_the_file_hidden_and_the_run_going(user, save):
    lay(user.work, {".env": "old"})
    child = paused(user, "", "cat .env; echo on", policy=ENV)
    for count in range(1, 6):
        seen = user.log.read_text().count("is now guarded")
        save(user.work / ".env")
        masked(user, max(count, seen + 1))
        assert (user.work / ".env").read_text() == SECRET
    out, err = child.communicate("\n")
    assert (child.returncode, out) == (0, "on\n"), err
    assert ".env was saved during the run" in err


@pytest.mark.long
def test_a_hundred_saves_beside_a_busy_command(anyone):
    lay(anyone.work, {".env": "old", "code": ""})
    child = paused(anyone, "while cat code; do sleep 0.01; done &", "cat .env; echo on", policy=ENV)
    for _ in range(100):
        by_rename(anyone.work / ".env")
        time.sleep(0.005)
    time.sleep(1)
    out, err = child.communicate("\n")
    assert (child.returncode, out) == (0, "on\n"), err


@pytest.mark.parametrize("pause", [":", pytest.param("sleep 0.2", marks=pytest.mark.long)])
def test_a_command_that_keeps_trying_cannot_both_read_a_save_and_go_on(user, pause):
    lay(user.work, {".env": SECRET})
    loop = f"while :; do read -r x <.env; case $x in made*) echo $x;; esac; {pause}; done 2>&- &"
    child = paused(user, loop, "", policy=ENV)
    for _ in range(100):
        by_rename(user.work / ".env")
        time.sleep(0.005)
    out, err = child.communicate("\n")
    if SECRET in out or child.returncode:
        assert child.returncode == 125, err
        assert ".env was replaced on the host" in err


def test_so_does_a_switch_of_branch(user):
    repository(user, {".env": "one", ".mcp.json": "one"})
    git(user, "switch", "-qc", "two")
    lay(user.work, {".env": SECRET, ".mcp.json": "two"})
    git(user, "commit", "-qam", "two")
    git(user, "switch", "-q", "main")
    after = "cat .env; echo >> .mcp.json; cat .mcp.json; git status --porcelain"
    child = paused(user, "", after, policy=ENV)
    git(user, "switch", "-q", "two")
    masked(user, 2)
    out, err = child.communicate("\n")
    assert (child.returncode, out) == (0, "two"), err


@pytest.mark.parametrize(
    "grab", ["open('new').read()", "fd = os.open('new', os.O_PATH)", "os.link('new', 'sub/x')"]
)
def test_a_command_that_gets_at_the_new_file_ends_the_run(user, grab):
    lay(user.work, {".env": "old", "sub/": ""})
    program = f"import os; input(); {grab}; print('got', flush=True); input()"
    child = paused(user, "", f'echo on; python3 -c "{program}"', policy=ENV)
    lay(user.work, {"new": SECRET})
    user.own()
    for answer in ("on\n", "got\n"):
        print(file=child.stdin, flush=True)
        assert child.stdout.readline() == answer
    (user.work / "new").rename(user.work / ".env")
    assert child.wait(60) == 125
    assert ".env was replaced on the host" in child.stderr.read()


def test_so_does_a_new_directory_around_a_hidden_file(anyone):
    lay(anyone.base, {"work/app/.env": "old", "new/.env": SECRET})
    child = paused(anyone, "", "", policy=filesystem(absent=["app/.env"]))
    (anyone.work / "app").rename(anyone.base / "old")
    (anyone.base / "new").rename(anyone.work / "app")
    assert child.wait(60) == 125
