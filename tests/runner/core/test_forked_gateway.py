"""`sandbox-run` forks its gateway, which is then as if it had been started."""

import os
from pathlib import Path


def gateway_of(run):
    assert run.stdout.readline() == "up\n"
    children = Path(f"/proc/{run.pid}/task/{run.pid}/children").read_text().split()
    (pid,) = (c for c in children if "keeper" not in Path(f"/proc/{c}/comm").read_text())
    return int(pid)


def sockets(pid):
    links = (os.path.realpath(fd).rpartition("/")[2] for fd in Path(f"/proc/{pid}/fd").iterdir())
    return {link for link in links if link.startswith("socket:")}


def test_it_is_confined_in_its_own_session_with_no_socket_of_the_supervisor(user):
    run = user.start("sh", "-c", "echo up; sleep 100")
    pid = gateway_of(run)
    assert Path(f"/proc/{pid}/comm").read_text() == "sandbox-gateway\n"
    assert "Seccomp:\t2" in Path(f"/proc/{pid}/status").read_text()
    assert os.getsid(pid) == pid
    assert [os.readlink(f"/proc/{pid}/fd/{fd}") for fd in (0, 1)] == [os.devnull] * 2
    assert sockets(pid) and sockets(pid).isdisjoint(sockets(run.pid))


def test_no_variable_chooses_its_code(user):
    (user.base / "uvloop.py").write_text("raise SystemExit('planted')")
    env = {"PYTHONPATH": user.base}
    assert "planted" in user.host("python3", "-c", "import uvloop", env=env).stderr
    pid = gateway_of(user.start("sh", "-c", "echo up; sleep 100", env=env))
    assert "serve.embedded" in Path(f"/proc/{pid}/cmdline").read_text()
