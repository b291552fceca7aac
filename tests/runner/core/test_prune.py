"""`sandbox-gateway prune` deletes what is old, and nothing that is live or unapplied."""

import os
import time

import pytest

from support.images import make_image
from support.sandbox import SANDBOX_GATEWAY
from support.window import Window

OLD, NEW = "20200101-000000-aaaaaaaaaaaa", "20200101-000000-bbbbbbbbbbbb"
HOME = {"filesystem": {"home": "dev"}}


@pytest.fixture
def state(user):
    return user.home / ".local/state/sandbox-gateway"


def prune(user, *flags):
    done = user.host(SANDBOX_GATEWAY, "prune", *flags)
    assert done.returncode == 0, done.stderr
    return done


def put(path, days=31):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("x")
    for each in (path, path.parent):
        os.utime(each, (time.time() - days * 86400,) * 2)
    return path


def test_it_lists_first_and_deletes_only_what_is_old_and_ours(user, state):
    names = f"logs/{OLD}.jsonl", f"evidence/{OLD}/a", f"homes-v1/p-{'0' * 16}/a"
    old = [put(state / name) for name in (*names, f"images-v1/{'0' * 64}/a")]
    os.link(old[-1], pooled := put(state / "images-v1/files/a").with_name("b"))
    staying = [put(state / f"logs/{NEW}.jsonl", 29), put(state / "logs/mine.jsonl")]
    staying += [put(user.work / "a"), put(state / f"images-v1/{'1' * 64}/a", 1)]
    os.link(staying[-1], shared := pooled.with_name("c"))
    (old[2].parent / "link").symlink_to(user.work)
    for each in (old[2].parent / "link", old[2].parent):
        os.utime(each, (0, 0), follow_symlinks=False)

    kinds = [line.split()[0] for line in prune(user).stdout.splitlines()]
    assert kinds == ["logs", "evidence", "homes", "images"]
    assert all(path.exists() for path in old)
    prune(user, "--yes")
    assert not any(path.exists() for path in (*old, pooled))
    assert all(path.exists() for path in (*staying, shared))


def test_a_live_runs_home_stays_and_so_does_that_of_unapplied_work(user, state):
    script = "touch ~/login work; echo up; exec sleep 120"
    run = user.start("sh", "-c", script, policy=HOME, flags=["--patch-out", user.base / "patch"])
    assert run.stdout.readline() == "up\n"
    sandbox = user.events()[-1]["sandbox"]
    things = [*state.glob("homes-v1/*/dev/login"), put(state / f"evidence/{OLD[:-12]}{sandbox}/a")]
    everything = "--older-than", "0", "--yes"
    assert prune(user, *everything).stderr.count("a live run uses it") == 2
    run.kill()
    run.communicate()
    assert prune(user, *everything).stderr.count("not applied") == 2
    assert [path.exists() for path in things] == [True, True]
    assert user.host(SANDBOX_GATEWAY, "workspaces", "drop", sandbox).returncode == 0
    prune(user, *everything)
    assert [path.exists() for path in things] == [False, False]


@pytest.mark.long
def test_an_image_stays_while_a_run_stands_on_it_and_is_unpacked_again(user, state):
    policy = {"filesystem": {"read": [], "image": f"{make_image(user.base)}:v1"}}
    script = "echo up; read line; cat /etc/edition"
    for _ in range(2):
        run = user.start("sh", "-c", script, policy=policy, stdin=-1)
        assert run.stdout.readline() == "up\n"
        assert "a live run uses it" in prune(user, "--older-than", "0", "--yes").stderr
        assert run.communicate("\n", 60)[0] == "one\n"
        prune(user, "--older-than", "0", "--yes")
        assert not any(state.glob("images-v1/*/*"))


@pytest.mark.long
def test_it_asks_and_spares_what_is_used_while_it_waits(user, state):
    user.run("true", policy=HOME)
    (home,), log = state.glob("homes-v1/*"), put(state / f"logs/{OLD}.jsonl")
    for answer in ("", "y"):
        with Window(user, SANDBOX_GATEWAY, "prune", "--older-than", "0") as window:
            window.expect(r"Delete 2 .*\[y/N\]")
            user.run("true", policy=HOME)
            window.type(f"{answer}\r")
            assert window.process.wait(60) == 0
        assert (home.exists(), log.exists()) == (True, not answer)
