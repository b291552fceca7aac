import os
import socket
import subprocess

import pytest

NAMESPACES = ("user", "mnt", "pid", "net", "ipc", "uts", "cgroup")


def test_every_namespace_is_the_sandboxs_own(anyone):
    links = [f"/proc/self/ns/{name}" for name in NAMESPACES]
    inside = anyone.run("readlink", *links).stdout.split()
    assert len(inside) == len(links)
    assert not set(inside) & set(anyone.host("readlink", *links).stdout.split())


def test_a_write_outside_the_allowlist_fails(anyone):
    script = f"echo x > inside && echo inside; echo x > {anyone.home}/outside && echo outside"
    assert anyone.sh(script).stdout == "inside\n"
    assert (anyone.work / "inside").stat().st_uid == anyone.uid
    assert not (anyone.home / "outside").exists()
    assert anyone.host("sh", "-c", script).stdout == "inside\noutside\n"


def test_the_hosts_ssh_keys_are_not_found(anyone):
    key = anyone.home / ".ssh" / "id_ed25519"
    key.parent.mkdir()
    key.write_text("private")
    done = anyone.sh(f"cat {key} ~/.ssh/id_ed25519")
    assert done.stdout == ""
    assert done.stderr.count("No such file or directory") == 2
    assert anyone.host("cat", key).stdout == "private"


def test_the_command_is_never_the_hosts_root(anyone):
    done = anyone.sh("cat /proc/self/uid_map /proc/self/gid_map; grep ^Cap /proc/self/status")
    uids, gids, *capabilities = (line.split() for line in done.stdout.splitlines())
    assert int(uids[1]) and int(gids[1])
    assert uids[2] == gids[2] == "1"
    assert {int(value, 16) for _, value in capabilities} == {0}


def test_a_symlink_planted_by_one_run_gives_the_next_nothing(anyone):
    secret = anyone.home / "secret"
    secret.write_text("private")
    assert anyone.sh(f"ln -s {anyone.home} out; ln -s {secret} note").returncode == 0
    assert anyone.host("cat", "out/secret").stdout == "private"

    assert anyone.sh("cat note out/secret; echo x > note").stdout == ""
    widened = anyone.sh("cat out/secret", policy={"filesystem": {"write": [".", "out"]}})
    assert (widened.returncode, widened.stdout) == (125, "")
    for flag in ("--audit-log", "--result-json", "--patch-out"):
        for path in ("note", "out/secret"):
            done = anyone.run("true", flags=[flag, path], log=False)
            assert done.returncode == 125
            assert "a sandbox could have made" in done.stderr
    assert secret.read_text() == "private"


def test_modules_planted_in_the_workspace_are_not_imported_by_the_next_run(user):
    for name in ("json", "socket", "prctl", "uvloop", "sitecustomize"):
        (user.work / f"{name}.py").write_text(f"open({str(user.home / 'ran')!r}, 'w')")
    assert user.run("true").returncode == 0
    assert not (user.home / "ran").exists()


def test_only_the_named_variables_pass_in(user):
    policy = {"process": {"env": ["PASSED", "SET=1"]}}
    env = {"PASSED": "yes", "TOKEN": "hidden-value", "HTTPS_PROXY": "http://me:hidden-value@proxy"}
    lines = user.run("env", policy=policy, env=env).stdout.splitlines()
    assert {"PASSED=yes", "SET=1", f"PWD={user.work}"} <= set(lines)
    assert not [line for line in lines if "hidden-value" in line or str(user.home) in line]


def test_only_the_standard_streams_are_inherited(anyone):
    with open(anyone.base / "extra", "w") as extra:
        done = anyone.sh("ls /proc/$$/fd", pass_fds=[extra.fileno()])
    assert done.stdout.split() == ["0", "1", "2"]


def test_init_is_out_of_the_commands_reach(anyone):
    script = """
        for signal in INT TERM STOP KILL CHLD; do kill -$signal 1; done
        sleep 60 &
        for pid in 1 $!; do
            for entry in environ maps; do cat /proc/$pid/$entry >/dev/null && echo $pid $entry; done
            readlink /proc/$pid/fd/0 >/dev/null && echo $pid fd
        done; exit 5
    """
    done = anyone.sh(script)
    seen = [line.split() for line in done.stdout.splitlines()]
    assert done.returncode == 5
    assert [entry for _, entry in seen] == ["environ", "maps", "fd"]
    assert "1" not in {pid for pid, _ in seen}


@pytest.mark.parametrize("kind", ["file", "socket"])
def test_the_callers_descriptors_do_not_enter(user, kind):
    probe = "stat -L -c %F /dev/stdin"
    with open(user.base / "input", "w+") if kind == "file" else socket.socket(socket.AF_UNIX) as it:
        assert user.host("sh", "-c", probe, stdin=it).stdout != "fifo\n"
        assert user.sh(probe, stdin=it).stdout == "fifo\n"


def test_a_command_cannot_write_to_the_pipe_that_feeds_it(anyone):
    def left_in_the_pipe(run):
        reader, writer = os.pipe()
        os.fchmod(reader, 0o666)
        run("sh", "-c", "echo planted > /dev/stdin", stdin=reader, stderr=subprocess.DEVNULL)
        os.close(writer)
        with open(reader) as pipe:
            return pipe.read()

    assert left_in_the_pipe(anyone.host) == "planted\n"
    assert left_in_the_pipe(anyone.run) == ""


def test_a_link_planted_under_an_earlier_policy_does_not_steer_an_output(user):
    (out := user.base / "out").mkdir()
    (target := user.home / "target").write_text("kept")
    user.run("ln", "-s", target, out / "planted", policy={"filesystem": {"write": [str(out)]}})
    assert user.run("true", flags=["--result-json", out / "planted"]).returncode == 125
    assert target.read_text() == "kept"
    (own := user.base / "own").symlink_to(target)
    assert user.run("true", flags=["--result-json", own]).returncode == 0
    assert "exited" in target.read_text()
