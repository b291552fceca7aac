"""What the user does during a run on a copy is never undone by taking the run's work."""

import re
import subprocess

from support.sandbox import SANDBOX_GATEWAY

GIT = "git -c user.name=test -c user.email=test@example.com"


def during_a_run(user, inside, outside):
    """Both scripts run between its start and its end. Returns what the run said."""
    flags = ["--patch-out", user.base / "patch"]
    script = f"{inside}; echo done; read go"
    run = user.start("sh", "-c", script, flags=flags, stdin=subprocess.PIPE)
    assert run.stdout.readline() == "done\n"
    subprocess.run(["sh", "-c", outside], cwd=user.work, check=True)
    return run.communicate("\n", 60)[1]


def test_a_patch_leaves_out_a_file_that_the_user_edited_and_the_copy_stays(anyone):
    for name in ("shared", "other"):
        (anyone.work / name).write_text("first\n")
    said = during_a_run(anyone, "echo theirs | tee -a shared >> other", "echo mine >> shared")
    patch = (anyone.base / "patch").read_text()
    assert "b/other" in patch and "shared" not in patch
    assert "shared is not in the patch: it changed on the host" in said
    (copy,) = anyone.home.glob(".local/state/sandbox-gateway/workspaces-v1/*/")
    assert [path.read_text() for path in copy.rglob("shared")] == ["first\ntheirs\n"]


def test_a_branch_that_both_moved_names_the_commit_to_merge(anyone):
    commit = f"{GIT} commit -q --allow-empty -m"
    assert anyone.host("sh", "-c", f"git init -q && {commit} first").returncode == 0
    during_a_run(anyone, f"{commit} theirs", f"{commit} mine")
    (copy,) = anyone.home.glob(".local/state/sandbox-gateway/workspaces-v1/*/")
    said = anyone.host(SANDBOX_GATEWAY, "workspaces", "apply", copy.name).stderr
    merge = re.search(r"`git (merge \w+)`", said)[1]
    log = anyone.host("sh", "-c", f"{GIT} {merge} -q -m both && git log --format=%s").stdout
    assert set(log.split()) == {"first", "mine", "theirs", "both"}
