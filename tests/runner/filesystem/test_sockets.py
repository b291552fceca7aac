"""The host's Unix sockets are out of reach, even inside a grant."""

import contextlib
import os
import socket

from support.files import attempts, filesystem, lay, paused, succeeded
from support.sandbox import wait_for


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


def test_a_socket_bound_during_the_run_is_masked(user):
    child = paused(user, "", attempts(connect("late")))
    with server(user.work / "late"):
        wait_for(lambda: '"guard"' in user.log.read_text(), "the mask")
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
