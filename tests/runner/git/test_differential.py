"""git in the user's own checkout does what the host's git would do."""

import pytest

from support.git_player import COMMANDS, POLICY, differential, sequence
from support.sandbox import USERS, account


def agree(user, commands):
    expected, got = differential(user, commands, lambda text: user.sh(text, policy=POLICY))
    assert got == expected
    return expected


def test_the_commands_that_guards_used_to_break_work_and_last():
    commands = """
        git switch ci
        echo more >> a.txt; git commit -am edit
        git switch main
        echo more >> src/b.txt; git commit -am other
        git rebase ci
        git merge env
        echo stashed >> a.txt; git stash
        git stash pop
        git status --porcelain
        echo > a.scratch; echo large > new.bin; git add -A
        git commit -m files
        git switch topic && git pull
        git switch -c mine; git push -u origin mine
        git commit --allow-empty -m again; git push
        git remote add up https://git.example.com/up.git
        git branch -m renamed
        git submodule update --init
        git worktree add .claude/worktrees/x
    """
    commands = [line.strip() for line in commands.strip().splitlines()]
    with account("unprivileged") as user:
        assert agree(user, commands).count("status 0") == len(commands)


def test_a_short_sequence(anyone):
    agree(anyone, sequence(0, 25))


# Seed 2 pops a stash with protected changes, where git in place is known to differ. That limit is
# in docs/git.md, and test_guarded_files.py holds what happens there.
@pytest.mark.long
@pytest.mark.parametrize("seed", [1, *range(3, 9)])
def test_every_command_in_a_seeded_order(seed):
    with account(USERS[seed % len(USERS)]) as user:
        agree(user, sequence(seed, len(COMMANDS)))
