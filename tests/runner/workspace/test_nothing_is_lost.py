"""However a run on a copy ends, its work stays until the user applies or drops it."""

import fcntl
import json
import os
import random
import signal
import sys
import time

import pytest

from support.files import SECRET, filesystem, git, lay, listing, paused, repository
from support.sandbox import SANDBOX_GATEWAY
from support.window import CODE, Window

STATE = ".local/state/sandbox-gateway"
REBUILD = {"on-violation": "rebuild"}
VIOLATE = "curl -s http://unlisted.example.com/"


def workspaces(user, *words):
    return user.host(SANDBOX_GATEWAY, "workspaces", *words)


def listed(user):
    return [json.loads(line) for line in workspaces(user, "list", "--json").stdout.splitlines()]


def kept(user):
    return [path.name for path in user.home.glob(f"{STATE}/workspaces-v1/*")]


def killed(user, script, **options):
    """The name of the copy that a run leaves if it is killed after `script`."""
    child = paused(user, script, "", flags=["--review"], **options)
    child.kill()
    child.communicate()
    user.own = lambda: None  # Its chown would count as the user's change to every file.
    (name,) = kept(user)
    return name


def on_a_small_disk(user, script):
    """Run a shell script on the host, in which ../small holds 64 KiB."""
    (user.base / "small").mkdir(exist_ok=True)
    unshare = ["unshare", "-m"] if user.uid == 0 else ["unshare", "-cm", "--keep-caps"]
    mount = 'mount -t tmpfs -o size=64k none ../small && exec "$@"'
    drop = [] if user.uid == 0 else ["setpriv", "--inh-caps=-all", "--ambient-caps=-all"]
    return [*unshare, "sh", "-c", mount, "sh", *drop, "sh", "-c", script, "sh"]


def test_the_work_of_a_killed_run_is_named_shown_and_applied(user):
    lay(user.work, {"edit": "old\n", "gone/a": "", "again/old": ""})
    before = listing(user.work)
    name = killed(user, "echo new > edit; rm -r gone again; mkdir again .vscode; touch .vscode/x")
    said = user.run("true").stderr
    assert f"kept under {user.home}/{STATE}/workspaces-v1/{name}" in said
    assert f"workspaces diff {name}" in said
    (row,) = listed(user)
    assert (row["name"], row["state"], row["workdir"]) == (name, "unapplied", str(user.work))
    assert "-old\n+new\n" in workspaces(user, "diff", name).stdout
    assert listing(user.work) == before
    done = workspaces(user, "apply", name)
    assert done.returncode == 0, done.stderr
    assert ".vscode/x  <- the host may run or trust this" in done.stderr
    assert listing(user.work) == {
        "edit": b"new\n",
        "again": None,
        ".vscode": None,
        ".vscode/x": b"",
    }
    assert {path.lstat().st_uid for path in user.work.rglob("*")} == {user.uid}
    assert kept(user) == []


def test_only_a_copy_that_waits_can_be_dropped(anyone):
    child = paused(anyone, "touch new", "", flags=["--review"])
    (row,) = listed(anyone)
    assert row["state"] == "in-use"
    assert "is in use" in workspaces(anyone, "drop", row["name"]).stderr
    child.kill()
    child.communicate()
    for wrong in ("..", "../written-v1", ""):
        done = workspaces(anyone, "drop", row["name"], wrong)
        assert (done.returncode, "there is no workspace" in done.stderr) == (2, True)
    assert kept(anyone) == [row["name"]]
    assert workspaces(anyone, "drop", row["name"]).returncode == 0
    assert (kept(anyone), listing(anyone.work)) == ([], {})


def test_a_copy_with_no_work_in_it_is_not_kept(anyone):
    killed(anyone, "true")
    assert "kept" not in anyone.run("true").stderr
    assert kept(anyone) == []


def test_a_damaged_record_stops_no_run_and_costs_no_work(anyone):
    name = killed(anyone, "touch new")
    folder = anyone.home / STATE / "workspaces-v1" / name
    record = json.loads((folder / "record.json").read_text())
    for text in ("{", json.dumps(record | {"layers": 1}), json.dumps(record | {"later": 1})):
        (folder / "record.json").write_text(text)
        assert [row["state"] for row in listed(anyone)] == ["unreadable"]
    done = anyone.run("true")
    assert (done.returncode, str(folder) in done.stderr) == (0, True)
    assert "is damaged" in workspaces(anyone, "apply", name).stderr
    assert any(folder.glob("*/upper/new"))


def test_a_conflict_keeps_the_copy_until_the_user_makes_way(anyone):
    lay(anyone.work, {"both": "old", "dir/file": "old", "other/file": "moved in"})
    name = killed(anyone, "echo theirs | tee both new dir/file dir/new >/dev/null")
    lay(anyone.work, {"both": "mine"})
    (anyone.work / "dir").rename(anyone.work / "was")
    (anyone.work / "other").rename(anyone.work / "dir")
    for _ in range(2):  # The first apply writes to the directory, which hides that it was moved.
        assert workspaces(anyone, "apply", name).returncode == 1
        files = listing(anyone.work)
        assert (files["both"], files["dir/file"]) == (b"mine", b"moved in")
    assert files["new"] == b"theirs\n"
    for path in ("both", "dir/file", "new"):
        (anyone.work / path).unlink()
    assert workspaces(anyone, "apply", name).returncode == 0
    files = listing(anyone.work)
    assert (files["both"], files["dir/file"], "new" in files) == (b"theirs\n", b"theirs\n", False)


def test_another_project_at_the_same_path_is_not_overwritten(anyone):
    lay(anyone.base, {"work/file": "old", "other/file": "another project"})
    name = killed(anyone, "echo theirs > file")
    anyone.work.rename(anyone.base / "was")
    (anyone.base / "other").rename(anyone.work)
    assert workspaces(anyone, "apply", name).returncode == 1
    assert listing(anyone.work) == {"file": b"another project"}


def test_a_kept_copy_is_as_hostile_as_a_live_one(user):
    repository(user, {"dir/private": ""})
    lay(user.home, {"private": SECRET})
    script = rf"""rm -r dir; ln -s {user.home} dir; ln -s {user.home}/private peek; mkdir closed
        echo x > closed/f; chmod 0 closed/f closed; echo . > .git/commondir; mkfifo pipe
        mkdir .vscode; printf '\033[2J' > ".vscode/$(printf 'a\033[1m')" """
    name = killed(user, script)
    shown, done = workspaces(user, "diff", name).stdout, workspaces(user, "apply", name)
    assert "+x" in shown
    assert not any(text in shown + done.stderr for text in (SECRET, "\033"))
    assert (done.returncode, "commondir would give the host's git" in done.stderr) == (1, True)
    assert not any(os.path.lexists(user.work / path) for path in (".git/commondir", "pipe"))
    assert (user.home / "private").read_text() == SECRET


def test_a_full_disk_gets_no_half_patch_and_the_work_is_kept(anyone):
    flags = ["--patch-out", "../small/patch", "--result-json", "../result"]
    run = anyone.command("sh", "-c", "seq 50000 > big", flags=flags)
    done = anyone.host(*on_a_small_disk(anyone, '"$@"; echo $?; wc -c < ../small/patch'), *run)
    assert done.stdout.split() == ["125", "0"], done.stderr
    assert "No space left on device" in done.stderr
    (row,) = listed(anyone)
    assert json.loads((anyone.base / "result").read_text())["workspace"] == row["path"]
    assert workspaces(anyone, "diff", row["name"], "--patch-out", "../patch").returncode == 0
    git(anyone, "apply", "../patch")
    assert (anyone.work / "big").read_text().split()[-1] == "50000"


def test_a_copy_that_fills_its_own_disk_is_kept_and_can_be_applied(anyone):
    run = anyone.command("sh", "-c", "echo x > first; seq 50000 > big", flags=["--review"])
    name = "$(ls $XDG_STATE_HOME/*/workspaces-v1)"
    script = f'"$@"; ls; {SANDBOX_GATEWAY} workspaces apply {name}'
    env = {"XDG_STATE_HOME": anyone.base / "small"}
    done = anyone.host(*on_a_small_disk(anyone, script), *run, env=env, start_new_session=True)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    assert "No space left on device" in done.stderr
    assert (anyone.work / "first").read_text() == "x\n"


@pytest.mark.parametrize(
    ("script", "copies"),
    [
        ("echo x > new; git add new", 0),
        ("mkdir .github; echo x > .github/ci.yml", 1),
        ("git switch -c topic; echo x > new; git add new; git commit -m x; git switch main", 1),
    ],
)
def test_a_patch_replaces_the_copy_only_if_it_holds_all_the_work(anyone, script, copies):
    repository(anyone, {"code": ""})
    git(anyone, "config", "user.name", "T")
    git(anyone, "config", "user.email", "t@example.com")
    done = anyone.sh(script, flags=["--patch-out", "../patch"])
    assert (done.returncode, len(kept(anyone))) == (0, copies), done.stderr


def test_a_patch_does_not_cost_the_persistent_home(anyone):
    policy = {**filesystem(home="agent"), **REBUILD}
    anyone.sh("echo x | tee new > ~/note", policy=policy, flags=["--patch-out", "../patch"])
    assert anyone.sh("ls; cat ~/note", policy=policy).stdout == "x\n"


def test_a_quarantined_copy_is_kept_and_marked(anyone):
    policy = {"on-violation": "quarantine"}
    assert anyone.sh(f"touch new; {VIOLATE}", policy=policy, flags=["--review"]).returncode == 123
    (row,) = listed(anyone)
    assert row["state"] == "quarantined"
    assert "was quarantined" in workspaces(anyone, "diff", row["name"]).stderr
    unasked = workspaces(anyone, "apply", row["name"])
    assert unasked.returncode == 2 and "--quarantined" in unasked.stderr
    with Window(anyone, SANDBOX_GATEWAY, "workspaces", "apply", row["name"]) as window:
        window.expect(CODE)
        window.type("y\r")
        assert window.process.wait(60) == 1 and not (anyone.work / "new").exists()
    with Window(anyone, SANDBOX_GATEWAY, "workspaces", "apply", row["name"]) as window:
        window.say_yes()
        assert window.process.wait(60) == 0 and (anyone.work / "new").exists()


def test_a_copy_to_throw_away_is_removed_even_after_a_kill(anyone):
    program = """if 1:
        import os, sandbox_runner
        with sandbox_runner.Sandbox(copy_on_write=True) as box:
            box.write_file("new", "")
            os.kill(os.getpid(), 9)"""
    anyone.host(sys.executable, "-I", "-c", program)
    assert any(anyone.home.glob(f"{STATE}/**/upper/new"))
    assert "kept" not in anyone.run("true").stderr
    assert not any(anyone.home.glob(f"{STATE}/**/upper"))


def test_what_the_first_release_left_is_treated_as_it_would_have(anyone):
    """Its layers have no record. A live run shares the lock on their folder."""
    state = anyone.home / STATE
    lay(state, {f"layers-v1/{name}/1/upper/new": "" for name in ("live", "dead")})
    lay(state, {"kept-v1/0a/project/file": "work"})
    fcntl.flock(lock := os.open(state / "layers-v1/live", os.O_RDONLY), fcntl.LOCK_SH)
    assert anyone.run("true").returncode == 0
    os.close(lock)
    assert [path.name for path in state.glob("layers-v1/*")] == ["live"]
    assert f"{state}/kept-v1" in workspaces(anyone, "list").stderr
    assert (state / "kept-v1/0a/project/file").read_text() == "work"


def test_the_record_is_on_disk_before_the_command_starts_and_the_overlay_syncs(anyone):
    program = """if 1:
        import os
        from sandbox_runner import cli
        def fsync(file, real=os.fsync):
            real(file)
            fd = file if isinstance(file, int) else file.fileno()
            print("synced", os.readlink(f"/proc/self/fd/{fd}"), flush=True)
        os.fsync = fsync
        cli.main()"""
    script = f"echo started; grep ' {anyone.work} .*overlay' /proc/self/mountinfo"
    argv = anyone.command("sh", "-c", script, policy=REBUILD)
    done = anyone.host(sys.executable, "-I", "-c", program, *argv[1:])
    before, _, after = done.stdout.partition("started\n")
    folder = anyone.home / STATE / "workspaces-v1" / anyone.events()[0]["sandbox"]
    for path in (folder / "record.json.new", folder / "1", folder, *folder.parents[:4]):
        assert f"synced {path}\n" in before
    assert "upperdir=" in after
    assert "volatile" not in after


# Each file is reported once it is written. They stay small, and bounded in number.
WRITER = 'i=0; while [ $i -lt {} ]; do i=$((i+1)); seq $i 999 > f$i; echo "wrote $i."; done'
SIGNALS = ["KILL", "TERM", "HUP", "INT", "QUIT", "USR1", "ALRM", "SEGV"]
WAYS = ["signal", "kill", "hang-up", "prompt", "full disk", "time limit", "conflict", "failure"]


def end_a_run(user, way, chance):
    """Return the numbers of the files that it finished, and its patch if it had one."""
    patch = user.base / "patch"
    uses = [{"flags": ["--review"]}, {"flags": ["--patch-out", patch]}, {"policy": REBUILD}]
    use = uses[0] if way == "prompt" else chance.choice(uses[::2] if way == "conflict" else uses)
    script, prefix = WRITER.format(chance.randint(30, 150)), []
    if way == "full disk":
        use, prefix = {"flags": ["--patch-out", "../small/p"]}, on_a_small_disk(user, 'exec "$@"')
    elif way == "time limit":
        use = use | {"policy": use.get("policy", {}) | {"process": {"limits": {"time": "1s"}}}}
        script = script.replace("; done", "; sleep 0.04; done; sleep 60")
    elif way == "failure":
        script += chance.choice(["; exit 3", "; kill -9 $$"])
    master, slave = os.openpty()
    argv = [*prefix, "setsid", "--ctty", *user.command("sh", "-c", script, **use)]
    run = user.popen(argv, stdin=slave, stdout=slave, stderr=slave)
    os.close(slave)
    seen = ""

    def read_until(text):
        nonlocal seen
        try:
            while text not in seen:
                seen += os.read(master, 1 << 16).decode()
        except OSError:
            return False  # The run is over.
        return True

    moment = f"wrote {chance.randint(1, 30)}."
    if way != "time limit":  # Which picks its own moment.
        read_until("[a/d/f]" if way == "prompt" else moment)
    time.sleep(chance.random() ** 3 / 2)  # Some endings land in the patch or in the apply.
    if way in ("signal", "kill"):
        run.send_signal(signal.Signals["SIG" + chance.choice(SIGNALS[: 1 if way == "kill" else 9])])
    elif way == "conflict":
        lay(user.work, {"f1": "mine"})
    if way not in ("hang-up", "prompt") and read_until("[a/d/f]") and way == "conflict":
        os.write(master, b"a\n")
        read_until("never")
    os.close(master)
    run.wait(60)
    numbers = [word[:-1] for word in seen.split() if word[:-1].isdigit() and word[-1] == "."]
    return numbers, patch if patch.exists() and patch.stat().st_size else None


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("count", [4, pytest.param(100, marks=pytest.mark.long)])
def test_every_finished_write_is_found_however_the_run_ends(user, count):
    """Each of the two users takes half of the runs."""
    chance = random.Random(f"{count} {user.name}")
    for number in range(count):
        way = WAYS[(number + 4 * (user.name == "root")) % len(WAYS)]
        numbers, patch = end_a_run(user, way, chance)
        assert numbers or way == "time limit", way
        if way == "conflict":
            assert (user.work / "f1").read_text() == "mine"
            if kept(user):
                (user.work / "f1").unlink()
            else:  # All was applied before the user's write.
                numbers.remove("1")
        said = user.run("true", log=False).stderr if kept(user) else ""
        if names := kept(user):
            assert names[0] in said, way
            done = workspaces(user, "apply", *names)
            assert done.returncode == 0, (number, way, done.stderr)
        elif patch:
            git(user, "apply", patch)
        files = listing(user.work)
        for each in numbers:
            whole = "".join(f"{n}\n" for n in range(int(each), 1000)).encode()
            assert files.get(f"f{each}") == whole, (number, way)
        assert all(name.startswith("f") for name in files), (number, way)
        for path in [*user.work.iterdir(), *user.base.glob("patch")]:
            path.unlink()
