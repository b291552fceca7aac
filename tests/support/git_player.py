"""Play seeded sequences of everyday git commands, to compare a sandbox with the host.

    commands = sequence(seed, 30)
    expected, got = differential(user, commands, lambda text: user.sh(text, policy=POLICY))

Both plays start from the same files at the same paths, and dates are fixed, so even hashes agree.
"""

import random
import shlex

from support.files import SECRET, filesystem, lay

POLICY = filesystem(write=[".", "../remotes"], absent=[".env"])
_DATES = "export GIT_AUTHOR_DATE='1700000000 +0000' GIT_COMMITTER_DATE='1700000000 +0000'\n"
# The remotes are folders, which git takes for submodules only if it is told to.
_PRELUDE = _DATES + "export GIT_EDITOR=true GIT_ALLOW_PROTOCOL=file\n"

_HOME = {
    ".gitconfig": """
[user]
    name = A User
    email = user@example.com
[core]
    autocrlf = input
[init]
    defaultBranch = main
[pull]
    rebase = true
[alias]
    ci = commit
    co = checkout
[filter "lfs"]
    clean = git-lfs clean -- %f
    smudge = git-lfs smudge -- %f
    process = git-lfs filter-process
    required = true
""",
    ".config/git/ignore": "*.scratch\n",
    ".config/git/attributes": "*.raw -text\n",
}
_FILES = {
    "a.txt": "a\n",
    "src/b.txt": "b\n",
    "first.bin": "large\n",
    ".gitattributes": "*.bin filter=lfs diff=lfs merge=lfs -text\n",
    ".gitignore": ".claude/worktrees/\n",
    ".env": f"KEY={SECRET}\n",
    ".mcp.json": "{}\n",
    ".claude/settings.json": "{}\n",
    ".github/workflows/ci.yml": "one\n",
    ".github/workflows/old.yml": "old\n",
}
_BUILD = """
git init -q --bare ../remotes/origin.git
git init -q ../remotes/lib
git -C ../remotes/lib commit -qm lib --allow-empty
git init -q
printf '#!/bin/sh\\necho "Hooked: yes" >> "$1"\\n' > .git/hooks/commit-msg
chmod +x .git/hooks/commit-msg
git remote add origin "$(dirname "$PWD")/remotes/origin.git"
git submodule -q add ../lib lib
git add -A
git commit -qm first
git switch -qc ci
echo two > .github/workflows/ci.yml
mkdir .github/actions
echo new > .github/actions/new.yml
git rm -q .github/workflows/old.yml
echo '{"a": 1}' > .mcp.json
git add -A
git commit -qm ci
git switch -qc env main
echo MORE=1 >> .env
echo env > env.txt
git add -A
git commit -qm env
git switch -qc topic main
echo topic >> a.txt
git commit -qam topic
git switch -q main
git push -q --all origin
git branch -qu origin/main
git branch -qD topic
git worktree add -q --detach .claude/worktrees/old
"""

# {n} is the step's number, and {b} a branch.
COMMANDS = """
echo {n} >> a.txt
echo {n} >> src/b.txt
echo {n} > new{n}.txt; git add -A
echo {n} > note{n}.scratch; git add -A
printf '{n}\\r\\n' > dos{n}.txt; git add .
printf '{n}\\r\\n' > dos{n}.raw; git add .
echo {n} > data{n}.bin; git add data{n}.bin
git add -u
git commit -m {n}
git commit -am {n}
echo {n} > src/c.txt; git add src; git ci -am {n}
git commit --amend -m {n}
git commit --allow-empty -m {n}
git status --porcelain
git diff --quiet
git diff --cached --quiet
git diff --name-status HEAD
git log --format=%s -3
git show --stat --format=%s
git blame -s src/b.txt
git grep -c b -- src
git describe --always --dirty
git switch {b}
git co {b}
git checkout -
git switch -c new{n}
git switch -c from{n} {b}
git switch --detach {b}
git -C src checkout {b}
git branch copy{n} {b}
git branch -m copy{n} || git branch --show-current
git branch -f spare {b}; git branch -D spare
git branch -u origin/main
git merge {b} || git merge --abort
git merge --no-ff {b} || git merge --abort
git merge --squash {b} && git commit -m {n} || git reset --merge
git rebase {b} || git rebase --abort
git rebase --autostash {b} || git rebase --abort
git rebase -i HEAD~ || git rebase --abort
git cherry-pick {b} || git cherry-pick --abort
git revert HEAD || git revert --abort
git reset
git reset --soft HEAD~
git reset --hard
git reset --hard {b}
git restore a.txt
git restore --staged .
git checkout -- .
git stash
git stash -u
git stash pop || git reset --hard
git stash drop
git clean -fd
git mv src/b.txt src/d.txt && git mv src/d.txt src/b.txt
git rm --cached a.txt
git tag v{n}
git tag -am {n} a{n}
git notes add -fm {n}
git fetch --prune
git pull || git rebase --abort
git push
git push -u origin HEAD
git remote add r{n} https://git.example.com/r{n}.git
git config pull.ff true
git submodule update --init
git submodule status
git worktree add -b w{n} .claude/worktrees/w{n} {b}
git -C .claude/worktrees/old commit --allow-empty -m {n}
git lfs ls-files
git format-patch -1 --stdout | git apply --stat
git gc -q
""".strip().splitlines()

_STATE = "git for-each-ref; git symbolic-ref -q HEAD; git rev-parse HEAD; git ls-files -sv"
# A remote that a sandbox adds in place is marked so that `git fetch --all` leaves it out.
_AFTERWARDS = f"""{_STATE}
git status --porcelain --untracked-files=no
git config --local --list | grep -v skipdefaultupdate | sort
git -C ../remotes/origin.git for-each-ref
"""


def sequence(seed, length):
    """Every command comes once before any comes again."""
    chance = random.Random(seed)
    deck = []
    while len(deck) < length:
        deck += chance.sample(COMMANDS, len(COMMANDS))
    branches = ("main", "ci", "env", "topic")
    return [text.format(n=n, b=chance.choice(branches)) for n, text in enumerate(deck[:length])]


def build(user):
    """A repository with a remote, a submodule, LFS, a hook, a worktree, and the user's settings.

    The branch `ci` differs from `main` in protected files, and `env` in the file that is hidden.
    """
    lay(user.home, _HOME)
    lay(user.work, _FILES)
    done = user.host("sh", "-ec", _PRELUDE + _BUILD)
    assert done.returncode == 0, done.stderr


def script(commands):
    """Prints each command, its output if it is one that only reports, its status, and the state."""
    lines = [_PRELUDE, "exec 2>&1"]
    for command in commands:
        reports = command.split()[1] in ("status", "diff", "log", "show", "blame", "describe")
        lines.append(f"printf '%s\\n' {shlex.quote('$ ' + command)}")
        lines.append(f"({command}) {'' if reports else '>/dev/null 2>&1'} </dev/null")
        lines.append(f'echo "status $?"; ({_STATE}) | cksum')
    return "\n".join(lines)


def differential(user, commands, run, afterwards=None):
    """What the host's git makes of `commands`, and what `run(script)` does: a list of lines each.

    Each ends with the repository as `afterwards(script)` then finds it, by default on the host.
    """

    def on_host(text):
        return user.host("sh", "-c", text)

    def play(runner, observer):
        done = runner(script(commands))
        assert done.stdout, done.stderr
        return (done.stdout + observer(_AFTERWARDS).stdout).splitlines()

    build(user)
    assert on_host("mkdir ../saved && cp -a ../work ../remotes ../saved").returncode == 0
    refresh = "git update-index -q --refresh"
    expected = play(on_host, on_host)
    again = f"cd .. && mkdir played && mv work remotes played && mv saved/* . && cd work; {refresh}"
    assert on_host(again).returncode == 0
    return expected, play(run, afterwards or on_host)
