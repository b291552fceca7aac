"""`process.limits.disk`: private files on disk, apart from memory, under their own cap."""

import sys
from pathlib import Path

import pytest

from support.files import filesystem
from support.images import make_image
from support.sandbox import wait_for

CAP = "the disk cap was reached (process.limits.disk: 32MiB)"


def limits(**caps):
    return {"process": {"limits": caps}}


def fill(path, mib):
    return f"dd if=/dev/zero of={path} bs=1048576 count={mib} 2>/dev/null"


def left_behind(user):
    files = Path("/sys/block").glob("loop*/loop/backing_file")
    loops = [file for file in files if str(user.base) in file.read_text()]
    return loops + list(user.home.glob(".local/state/sandbox-gateway/layers-v1/*"))


def in_image(user, **caps):
    return filesystem(read=[], write=[], image=f"{make_image(user.base)}:v1") | limits(**caps)


def assert_capped(user, done, still_full=True):
    """Root's write fails. Another user's run is ended, and was told so at its start."""
    if user.name == "root":
        assert done.stdout.split() == ["within", "refused"] and "measured" not in done.stderr
    else:
        assert (done.returncode, done.stdout) == (125, "within\n") and "measured" in done.stderr
    if still_full or user.name != "root":
        assert CAP in done.stderr
        assert any(CAP in event["reason"] for event in user.events() if event["kind"] == "limit")
    wait_for(lambda: not left_behind(user))


def test_an_images_layer_is_capped(user):
    script = f"""{fill("/a", 20)} && sleep 0.3 && echo within
        mkdir /b; exec 3>/b/file; chmod 0 /b
        dd if=/dev/zero bs=1048576 count=20 >&3 && sleep 30 || echo refused"""
    assert_capped(user, user.sh(script, policy=in_image(user, disk="32MiB", scratch="8MiB")))


@pytest.mark.long
@pytest.mark.parametrize(
    "more",
    [
        f"{fill('$HOME/b', 20)}",
        "exec 3>/var/tmp/b; rm /var/tmp/b; head -c 20M /dev/zero >&3",
        "cd /tmp; seq 9000 | xargs touch",
    ],
)
def test_tmp_and_the_home_share_the_cap_with_deleted_and_empty_files(user, more):
    script = f"{fill('/tmp/a', 20)} && echo within; {more} 2>/dev/null && sleep 30 || echo refused"
    assert_capped(user, user.sh(script, policy=limits(disk="32MiB")), "rm " not in more)


@pytest.mark.long
@pytest.mark.parametrize("runtime", ["namespaces", "gvisor"])
def test_more_can_be_written_than_there_is_memory(user, runtime):
    script = f"{fill('/big', 400)} && echo wrote"
    policy = in_image(user, memory="192MiB") | {"runtime": runtime}
    assert user.sh(script, policy=policy).stdout == ""
    policy["process"]["limits"]["disk"] = "1GiB"
    assert user.sh(script, policy=policy).stdout == "wrote\n"


@pytest.mark.long
def test_a_grant_under_tmp_is_the_hosts_and_a_killed_run_leaves_nothing(user):
    script = "touch ../beside || touch made; echo up; sleep 60"
    child = user.start("sh", "-c", script, policy=limits(disk="32MiB"))
    assert child.stdout.readline() == "up\n" and (user.work / "made").exists()
    assert left_behind(user)
    child.kill()
    wait_for(lambda: user.run("true", log=False) and not left_behind(user))


@pytest.mark.long
def test_a_microvm_refuses_the_cap_by_name(user):
    done = user.run("true", policy=limits(disk="1GiB") | {"runtime": "microvm"})
    assert done.returncode == 125 and "process.limits.disk" in done.stderr


@pytest.mark.long
def test_with_no_filesystem_to_be_had_the_disk_is_measured_and_that_is_said(user):
    without = "from sandbox_runner import cli; from sandbox_runner.workspace import loop\n"
    without += "loop._TRIES = 0; raise SystemExit(cli.main())"
    script = f"{fill('/tmp/a', 40)} && sleep 30"
    argv = user.command("sh", "-c", script, policy=limits(disk="32MiB"))
    done = user.host(sys.executable, "-I", "-c", without, *argv[1:])
    assert done.returncode == 125 and "measured" in done.stderr and CAP in done.stderr
