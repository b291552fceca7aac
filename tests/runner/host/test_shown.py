"""`filesystem.mounts` shows a host path at another, and never gets round a guard."""

import os

import pytest

from support.files import SECRET, filesystem, git, lay, listing, paused, repository, succeeded
from support.sandbox import wait_for

STAND_IN = filesystem(absent=[".env*"], mounts=[{"from": ".env.sandbox", "at": ".env"}])


def test_a_stand_in_is_read_only_never_committed_and_outlasts_a_save(user):
    repository(user, {".env": SECRET, "code": ""})
    lay(user.work, {".env.sandbox": "stand-in"})
    before = "{ echo > code; git add -A; git commit -m x; echo > .env; rm .env; } >&2"
    child = paused(user, before, "cat .env", policy=STAND_IN)
    lay(user.work, {"new": SECRET * 2})
    (user.work / "new").rename(user.work / ".env")
    wait_for(lambda: "is now guarded" in user.log.read_text(), "the mask's return")
    assert child.communicate("\n")[0] == "stand-in"
    assert git(user, "diff", "--name-only", "HEAD~", "HEAD") == "code\n"
    assert (user.work / ".env.sandbox").read_text() == "stand-in"


def test_a_stand_in_needs_no_file_on_the_host_and_leaves_none(user):
    repository(user, {"code": "", ".env.sandbox": "stand-in", "data/a": "a"})
    mounts = [{"from": ".env.sandbox", "at": ".env"}, {"from": "data", "at": "more"}]
    policy = filesystem(absent=[".env"], mounts=mounts)
    first = paused(user, "", "", policy=policy)
    second = paused(user, "", "git status --porcelain; cat .env more/a", policy=policy, log=False)
    first.communicate("\n")
    assert second.communicate("\n")[0] == "stand-ina"
    assert sorted(os.listdir(user.work)) == [".env.sandbox", ".git", "code", "data"]


def test_a_killed_runs_placeholder_goes_with_the_next_and_the_users_file_stays(anyone):
    lay(anyone.work, {".env.sandbox": "stand-in", "empty": ""})
    places = ("left", "filled", "empty")
    policy = filesystem(mounts=[{"from": ".env.sandbox", "at": name} for name in places])
    child = paused(anyone, "", "", policy=policy)
    child.kill()
    child.wait()
    (anyone.work / "filled").write_text(SECRET)
    assert (anyone.work / "left").exists()
    assert anyone.run("cat", *places, policy=policy).stdout == "stand-in" * 3
    assert sorted(os.listdir(anyone.work)) == [".env.sandbox", "empty", "filled"]


def test_what_a_mount_covers_is_a_secret_without_absent(anyone):
    lay(anyone.work, {".env": "old", ".env.sandbox": "stand-in"})
    policy = filesystem(mounts=[{"from": ".env.sandbox", "at": ".env"}])
    child = paused(anyone, "", "cat new; read line", policy=policy)
    lay(anyone.work, {"new": "new\n"})
    print(file=child.stdin, flush=True)
    assert child.stdout.readline() == "new\n"
    (anyone.work / "new").rename(anyone.work / ".env")
    assert child.wait(60) == 125


def test_a_directory_is_writable_only_where_the_policy_says(user):
    lay(user.home, {"cache/a": "", "npmrc": ""})
    mounts = [
        {"from": "~/cache", "at": "/data/rw", "write": True},
        {"from": "~/cache", "at": "/data/ro"},
        {"from": "~/npmrc", "at": "~/.npmrc"},
    ]
    steps = ["touch /data/rw/b", "cat /data/ro/b", "cat ~/.npmrc"]
    refused = ["touch /data/ro/c", f"ls {user.home}/cache"]
    assert succeeded(user, *steps, *refused, policy=filesystem(mounts=mounts)) == steps
    assert sorted(listing(user.home / "cache")) == ["a", "b"]
    done = user.sh("touch /data/rw/.envrc", policy=filesystem(mounts=mounts))
    assert f"the new {user.home}/cache/.envrc" in done.stderr


@pytest.mark.parametrize(
    ("mount", "more", "why"),
    [
        ({"from": "link", "at": "/x"}, {}, "could have made the link"),
        ({"from": "plain", "at": "missing/x"}, {}, "it cannot be made"),
        ({"from": "app", "at": "/x"}, {}, "app/.env could not be guarded"),
        ({"from": ".git", "at": "/x"}, {}, "holds a repository"),
        ({"from": ".git/hooks", "at": "/x", "write": True}, {}, "read-only"),
        ({"from": "~/.bashrc", "at": "/x", "write": True}, {}, "would run or trust"),
        ({"from": "~", "at": "/x"}, {}, "a file of ours"),
        ({"from": "plain", "at": "/proc/x"}, {}, "of the sandbox's own"),
        ({"from": "plain", "at": "/x", "write": True}, {"on-violation": "rebuild"}, "on a copy"),
    ],
)
def test_one_that_would_need_a_guard_is_refused(anyone, mount, more, why):
    repository(anyone, {"app/.env": SECRET, "plain": ""})
    lay(anyone.home, {".bashrc": ""})
    (anyone.work / "link").symlink_to("app/.env")
    before = listing(anyone.work)
    done = anyone.run("true", policy=filesystem(absent=["**/.env"], mounts=[mount]) | more)
    assert done.returncode == 125
    assert "filesystem.mounts cannot use" in done.stderr
    assert why in done.stderr
    assert listing(anyone.work) == before


def test_the_gvisor_runtime_refuses_it_by_name(anyone):
    done = anyone.run("true", policy=STAND_IN | {"runtime": "gvisor"})
    assert "the gvisor runtime cannot enforce filesystem.mounts" in done.stderr


def test_a_stand_in_works_on_a_copy_and_over_a_usual_secret(anyone):
    lay(anyone.work, {".env.sandbox": "stand-in"})
    lay(anyone.home, {".netrc": SECRET})
    mounts = [{"from": ".env.sandbox", "at": at} for at in (".env", "~/.netrc")]
    policy = filesystem(absent=[".env", "~/.netrc"], mounts=mounts) | {"on-violation": "rebuild"}
    done = anyone.sh("cat .env ~/.netrc; touch new", policy=policy)
    assert (done.returncode, done.stdout) == (0, "stand-in" * 2), done.stderr
    assert sorted(os.listdir(anyone.work)) == [".env.sandbox", "new"]
