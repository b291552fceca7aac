"""The host's Unix sockets are out of reach, even inside a grant."""

import contextlib
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandbox_runner import Sandbox
from sandbox_runner.inside import landlock
from support.files import attempts, filesystem, lay, paused, succeeded
from support.sandbox import policy_of, wait_for


def connect(path):
    return f"python3 -c \"import socket; socket.socket(socket.AF_UNIX).connect('{path}')\""


@contextlib.contextmanager
def server(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        path.chmod(0o777)
        listener.listen()
        listener.setblocking(False)
        yield listener


def test_sockets_in_grants_are_unreachable(user):
    places = [user.work / "s", user.work / "node_modules/a/b/c/d/s", user.base / "shown/s"]
    with contextlib.ExitStack() as held:
        for place in places:
            held.enter_context(server(place))
        held.enter_context(server(user.work / "a/b/c/d/e/first"))
        places.append((user.work / "a/b/c/d/e/first").rename(user.work / "a/b/c/d/e/renamed"))
        steps = [connect(place) for place in places]
        assert succeeded(user, *steps, policy=filesystem(read=["/usr", "../shown"])) == []
        assert user.host("sh", "-c", attempts(*steps)).stdout.splitlines() == steps


@pytest.mark.parametrize(
    "version", {min(landlock.abi(), landlock.GUARDS_SOCKETS - 1), landlock.abi()}
)
def test_a_socket_bound_during_the_run_is_unreachable(user, version):
    child = paused(user, "", attempts(connect("late")), landlock=version)
    with server(user.work / "late"):
        if version < landlock.GUARDS_SOCKETS:  # Otherwise the kernel refuses, with no delay.
            wait_for(lambda: "is now guarded" in user.log.read_text(), "the mask")
        assert child.communicate("\n")[0] == ""
        assert user.host("sh", "-c", connect("late")).returncode == 0


def test_the_sandboxs_own_sockets_work_and_a_dead_one_can_be_replaced(user):
    with server(user.work / "s"):
        pass
    code = """import os, socket
os.unlink("s")
listener = socket.socket(socket.AF_UNIX); listener.bind("s"); listener.listen()
socket.socket(socket.AF_UNIX).connect("s")"""
    lay(user.work, {"own.py": code})
    done = user.run("python3", "own.py")
    assert done.returncode == 0, done.stderr
    assert os.path.exists(user.work / "s")


def test_one_command_reaches_the_socket_of_another(user, monkeypatch):
    monkeypatch.chdir(user.work)
    serve = """import socket
listener = socket.socket(socket.AF_UNIX); listener.bind("s"); listener.listen()
listener.accept()"""
    with Sandbox(policy_of()) as sandbox, ThreadPoolExecutor(1) as pool:
        served = pool.submit(sandbox.run, ["python3", "-c", serve], timeout=60)
        wait_for(lambda: sandbox.run(["sh", "-c", connect("s")]).returncode == 0, "a connection")
        assert served.result().returncode == 0
