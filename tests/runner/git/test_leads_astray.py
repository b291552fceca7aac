"""Nothing that the command leaves in `.git` has the host's git read or write outside it."""

import hashlib

import pytest

from support.files import SECRET, git, lay, repository

WHO = {f"GIT_{role}_{part}": "x" for role in ("AUTHOR", "COMMITTER") for part in ("NAME", "EMAIL")}
COMMIT = "git commit --allow-empty -m x"
ID = "1" * 40
SUB = f"git init -q sub && (cd sub && {COMMIT}) && git add sub"
# OUT is a file that no grant covers. Each plant comes with what sets it off.
PLANTS = {
    "message": ("ln -sf OUT .git/COMMIT_EDITMSG", COMMIT),
    "rerere": (
        f"mkdir -p .git/rr-cache/{ID}; touch .git/rr-cache/{ID}/preimage; "
        f"printf '{ID}\\tOUT\\0' > .git/MERGE_RR",
        COMMIT,
    ),
    "index": ("cp index .git/index", "git restore ."),
    "moved": ("rm -r .git/logs; mv logs .git/logs", COMMIT),
    "reflog": ("ln -sf OUT .git/logs/refs/heads/main", COMMIT),
    "closed": ("ln -sf OUT .git/logs/HEAD; chmod 300 .git/logs", COMMIT),
    "unlisted": ("ln -sf OUT .git/COMMIT_EDITMSG; chmod 300 .git", COMMIT),
    "submodule": (f"{SUB} && ln -sf OUT sub/.git/COMMIT_EDITMSG", f"cd sub && {COMMIT}"),
}
QUICK = ("message", "rerere", "index")


def crafted_index(user):
    """git takes the names in its index on trust."""
    git(user, "add", "zz/outside")
    body = (user.work / ".git/index").read_bytes()[:-20].replace(b"zz/outside", b"../outside")
    (user.work / "index").write_bytes(body + hashlib.sha1(body).digest())
    git(user, "reset")


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.long) for n in PLANTS]
)
def test_it_is_disarmed_at_exit(anyone, name):
    user = anyone
    out, unguarded = user.work.parent / "outside", user.work.parent / "unguarded"
    plant, use = (text.replace("OUT", str(out)) for text in PLANTS[name])
    repository(user, {"zz/outside": "planted"})
    crafted_index(user)
    user.host("sh", "-ec", f"echo {SECRET} > {out}")
    if name == "moved":  # So the link itself is older than the run that puts it in place.
        assert user.sh(f"mkdir logs; ln -s {out} logs/HEAD").returncode == 0
    user.host("cp", "-a", user.work, unguarded)

    def is_reached(top):
        copied = top / f".git/rr-cache/{ID}/postimage"
        return out.read_text() != f"{SECRET}\n" or copied.exists()

    said = user.sh(plant).stderr
    user.host("sh", "-c", use, env=WHO)
    assert not is_reached(user.work)
    assert ".untrusted-" in said
    user.host("sh", "-c", f"{plant}; {use}", cwd=unguarded, env=WHO)
    assert is_reached(unguarded)


def test_so_is_what_a_copy_brings(anyone):
    repository(anyone, {"code": ""})
    anyone.host("sh", "-ec", f"echo {SECRET} > ../outside")
    plant = "ln -sf ../../outside .git/COMMIT_EDITMSG"
    done = anyone.sh(plant, policy={"on-violation": "rebuild"})
    assert done.returncode == 0, done.stderr
    git(anyone, "commit", "--allow-empty", "-m", "x")
    assert (anyone.work.parent / "outside").read_text() == f"{SECRET}\n"
    (renamed,) = anyone.work.glob(".git/COMMIT_EDITMSG.untrusted-*")
    assert renamed.read_text() == f"{SECRET}\n"


def test_the_users_own_links_and_ordinary_work_are_left(user):
    repository(user, {"code": "", "..a/.github/.gitignore": ""})
    lay(user.work, {"ignored": ""})
    user.host("ln", "-sf", "../../ignored", ".git/info/exclude")
    done = user.sh("echo a > code; git commit -qam x; git worktree add -q new; touch .git/info/a")
    assert done.returncode == 0, done.stderr
    assert ".untrusted-" not in done.stderr
    assert (user.work / ".git/info/exclude").is_symlink()
