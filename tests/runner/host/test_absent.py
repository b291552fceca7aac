"""`absent` paths are not found, and hiding them leaves no trace on the host or in git."""

import pytest

from support.files import SECRET, filesystem, git, lay, listing, paused, repository, succeeded

ENV = filesystem(absent=[".env"])


def test_a_masked_file_is_not_found_and_cannot_be_moved_or_replaced(user):
    lay(user.work, {"a/b/c/d/e/.env": SECRET, "sub/.env": SECRET, "sub/code": "", "keys/k": SECRET})
    before = listing(user.work)
    policy = filesystem(absent=["**/.env", "keys"])
    done = user.run("cat", "sub/.env", policy=policy)
    assert "No such file or directory" in done.stderr
    move = "python3 -c \"import os; os.rename('sub/code', 'code'); os.rename('code', 'sub/code')\""
    steps = [
        move,
        f"grep -r {SECRET} .",
        "cat a/b/c/d/e/.env",
        "ls keys/k",
        "touch keys/new",
        "echo x > sub/.env",
        "mv sub/.env sub/seen",
        "mv a/b a/moved",
        "rm sub/.env",
    ]
    assert succeeded(user, *steps, policy=policy) == [move]
    assert listing(user.work) == before
    assert succeeded(user, *steps[:-1]) == steps[:-1]


def test_a_directory_in_a_read_only_grant_is_gone_altogether(user):
    lay(user.home, {".ssh/id": SECRET, ".aws/key": SECRET, ".netrc": SECRET, "notes": "n"})
    policy = filesystem(read=["/usr", "~"], absent=["~/.ssh", "~/.aws", "~/.netrc"])
    steps = [f"stat {user.home}/{name}" for name in ("notes", ".ssh", ".aws", ".netrc")]
    assert succeeded(user, *steps, f"touch {user.home}/x", policy=policy) == steps[:1]


def test_a_link_is_hidden_with_its_target(user):
    lay(user.work, {"config/production": SECRET})
    (user.work / ".env").symlink_to("config/production")
    assert succeeded(user, "cat .env", "cat config/production", "rm .env", policy=ENV) == []


@pytest.mark.parametrize(("entry", "mode"), [("**/.env", "400"), ("a/b/c/d/e/.env", "0")])
def test_a_directory_that_an_earlier_run_closed_hides_no_match(user, entry, mode):
    lay(user.work, {"a/b/c/d/e/.env": SECRET})
    policy, step = filesystem(absent=[entry]), "chmod 755 a/b/c/d/e; cat a/b/c/d/e/.env"
    assert user.run("chmod", mode, "a/b/c/d/e", policy=policy).returncode == 0
    assert succeeded(user, step, policy=policy) == []
    assert succeeded(user, step) == [step]


def test_no_placeholder_is_made_for_a_path_that_does_not_exist(user):
    repository(user, {"code": "x"})
    names = sorted(listing(user.work))
    script = 'test -z "$(git status --porcelain)" && git add -A && ! stat .env 2>/dev/null || exit'
    child = paused(user, script, "", policy=ENV)
    assert sorted(listing(user.work)) == names
    child.kill()
    child.wait()
    assert sorted(listing(user.work)) == names


@pytest.mark.parametrize("index_version", ["2", "4"])
def test_git_does_not_commit_the_mask(user, index_version):
    repository(user, {".env": SECRET, "code": "old"})
    git(user, "update-index", "--index-version", index_version)
    lay(user.work, {"sub/.env": "untracked"})
    done = user.sh(
        "echo new > code && git commit -qam second && touch more && git add -A"
        " && git commit -qm third && cat .env",
        policy=filesystem(absent=["**/.env"]),
    )
    assert "cat: .env: No such file" in done.stderr
    assert git(user, "diff", "--name-only", "HEAD~2", "HEAD").split() == ["code", "more"]
    assert git(user, "status", "--porcelain") == "?? sub/\n"
    assert git(user, "ls-files", "-v", ".env") == "H .env\n"


@pytest.mark.parametrize("program", ["git", "/usr/bin/git"])
def test_git_does_not_commit_the_mask_in_a_linked_worktree(user, program):
    repository(user, {".env": SECRET, "code": "old"})
    git(user, "worktree", "add", "-q", "../w")
    policy = filesystem(write=[".", "../work/.git"], absent=[".env"])
    script = f"echo new > code; ({program} commit -am all || git commit -m one code) >&2; cat .env"
    assert user.sh(script, policy=policy, cwd=user.base / "w").stdout == ""
    assert git(user, "diff", "--name-only", "main", "w") == "code\n"


def test_saving_in_place_or_on_a_copy_keeps_the_mask(user):
    lay(user.work, {".env": "old"})
    shared = paused(user, "", "cat .env", policy=ENV)
    (user.work / ".env").write_text(SECRET)
    assert shared.communicate("\n")[0] == ""
    assert shared.returncode == 1

    copied = paused(user, "", "cat .env", policy=ENV, flags=["--patch-out", user.base / "p"])
    lay(user.base, {"new": SECRET})
    (user.base / "new").rename(user.work / ".env")
    assert copied.communicate("\n")[0] == ""
    assert copied.returncode == 1


@pytest.mark.parametrize("name", ["a?c", "a*", "a[b]c"])
def test_a_wildcard_in_the_name_of_a_folder_above_the_project_is_plain(anyone, name):
    files = {f"{top}/{file}": SECRET for top in (name, "abc") for file in ("p/x/.env", "lib/f")}
    lay(anyone.work, files)
    script = f"touch new; ls -L new x/.env ../lib/f {anyone.work}/abc/lib/f"
    policy = filesystem(read=["/usr", "../lib"], absent=["**/.env"])
    for chosen, seen in ((policy, "../lib/f\nnew\n"), (None, "new\nx/.env\n")):
        done = anyone.sh(script, policy=chosen, cwd=anyone.work / name / "p")
        assert done.stdout == seen, done.stderr
