"""The command writes a config of its own, and only what is harmless reaches the host."""

import re
from pathlib import Path

import pytest

from sandbox_runner.host.repository.harmless import harmless
from support.files import SECRET, filesystem, git, lay, paused, repository, succeeded
from support.sandbox import wait_for

URL = "https://git.example.com/o/r"
FIRST = {"remote.origin.url": [URL], "branch.old.remote": ["gone"]}


@pytest.mark.parametrize(
    "line",
    [
        "core.fsmonitor=./x",
        "core.hookspath=x",
        "core.worktree=/",
        "core.sshcommand=x",
        "include.path=x",
        "includeif.onbranch:main.path=x",
        "alias.st=!x",
        "filter.lfs.clean=x",
        "credential.helper=x",
        "user.email=a@example.com",
        "extensions.worktreeconfig=true",
        "url.https://a.example.com/.insteadof=https://git.example.com/",
        "lfs.url=https://a.example.com/",
        "lfs.customtransfer.x.path=x",
        "remote.origin.url=https://a.example.com/r",
        "remote.origin.url",
        "remote.origin.pushurl=https://a.example.com/r",
        "remote.origin.uploadpack=x",
        "remote.origin.fetch=+refs/heads/*:refs/heads/*",
        "remote.origin.fetch=+refs/heads/x:refs/remotes/other/x",
        "remote.gone.url=https://a.example.com/r",
        "remote.a.url=ext::sh -c x",
        "remote.a.url=../planted",
        "remote.a.url=/planted",
        "remote.a.url=file:///planted",
        "remote.a.url=ssh://-oProxyCommand=x/r",
        "remote.a.url=git@a.example.com:-x",
        "remote.a.url=https://a.example.com/r\n",
        "remote.a.skipdefaultupdate=false",
        "remote.pushdefault=a",
        "remote.planted.prune=true",
        "branch.main.remote=./planted",
        "branch.main.remote=planted",
        "branch.main.pushremote=https://a.example.com/r",
        "branch.main.mergeoptions=-s x",
        "submodule.a.update=!x",
        "submodule.a.url=../planted",
        "submodule.a/../../x.active=true",
        "pull..ff=true",
    ],
)
def test_a_setting_that_can_act_on_the_host_is_not_harmless(line):
    key, is_set, value = line.partition("=")
    fine = {"branch.new.remote": ["origin"], "remote.b.url": ["git@git.example.com:o/r.git"]}
    assert harmless({key: [value] if is_set else [], **fine}, FIRST, FIRST) == fine


def test_the_changes_to_one_remote_pass_together_or_not_at_all():
    fetch = {"remote.a.fetch": ["+refs/heads/*:refs/remotes/a/*"]}
    whole = {**fetch, "remote.a.url": [URL]}
    assert harmless(whole, FIRST, FIRST) == whole
    assert harmless({**fetch, "remote.a.url": ["../a"]}, FIRST, FIRST) == {}
    removal = {key: [] for key in whole}
    assert harmless(removal, FIRST, FIRST | whole) == removal
    assert harmless({"remote.a.url": []}, FIRST, FIRST | whole) == {}


def test_a_remote_that_an_earlier_run_added_becomes_no_upstream():
    had = FIRST | {"remote.a.url": [URL]}
    added = had | {"remote.a.skipdefaultupdate": ["true"]}
    for change in ({"branch.main.pushremote": ["a"]}, {"branch.main.remote": ["a"]}):
        assert harmless(change, added, added) == {}
        assert harmless(change, had, had) == change


def test_a_planted_setting_works_inside_never_on_the_host_and_is_kept(user):
    repository(user, {"code": ""})
    with open(config := user.work / ".git/config", "a") as file:
        file.write("# The user's comment\n")
    inode, ran = config.stat().st_ino, user.work / "ran"
    plant = f"git config core.fsmonitor 'touch {ran}; false'; git remote add up {URL}"
    done = user.sh(f"{plant}; git status && rm ran && sleep 0.5")
    assert done.returncode == 0, done.stderr
    git(user, "status")
    git(user, "fetch", "--all")
    assert not ran.exists()
    assert git(user, "remote", "get-url", "up") == f"{URL}\n"
    assert "# The user's comment" in config.read_text()
    assert config.stat().st_ino == inode
    assert f"now has remote.up.url = {URL}" in done.stderr
    kept = re.search(r"'core.fsmonitor'. They are kept in (\S+):", done.stderr)
    assert f"touch {ran}" in Path(kept[1]).read_text()
    (event,) = [event for event in user.events() if event["kind"] == "guard"]
    assert (event["decision"], event["hint"]) == ("deny", "make that change on the host")

    user.host("sh", "-c", f"{plant}; git status")
    assert ran.exists()


def test_the_link_cannot_be_got_round(anyone):
    repository(anyone, {"code": ""})
    lay(anyone.home, {"other": f'[branch "{SECRET}"]\nrebase = true\n'})
    before = (anyone.work / ".git/config").read_text()
    steps = ["rm .git/config", "mv .git/config old", "echo > new; mv new .git/config"]
    swap = f"ln -sf {anyone.home}/other $(readlink .git/config)"
    assert succeeded(anyone, *steps, swap) == [swap]
    assert (anyone.work / ".git/config").read_text() == before


def test_changes_go_both_ways_during_a_run_and_tokens_stay_out(user):
    repository(user, {"code": ""})
    git(user, "remote", "add", "origin", f"https://x:{SECRET}@git.example.com/o/r")
    wait = "until git config c.d; do sleep 0.05; done"
    child = paused(user, "git config a.b held; git config pull.ff only", f"{wait}; git config -l")
    config = user.work / ".git/config"
    wait_for(lambda: "only" in config.read_text(), "the harmless setting")
    with open(config, "a") as file:
        file.write("[c]\nd = from-the-host\n")
    out, err = child.communicate("\n")
    assert child.returncode == 0, err
    assert {"a.b=held", "c.d=from-the-host", f"remote.origin.url={URL}"} <= set(out.split())
    assert SECRET in config.read_text()
    assert "held" not in config.read_text()


def test_a_config_that_the_policy_makes_read_only_takes_no_change(anyone):
    repository(anyone, {"code": ""})
    policy = filesystem(read=["/usr", ".git/config"])
    assert succeeded(anyone, "git config pull.ff only", policy=policy) == []
