"""What a worker can still do once hostile code runs in it."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from sandbox_gateway.link.client import Link
from sandbox_policy import load_policy
from support.gateway import policy

PROGRAM = Path(__file__).with_name("taken_over.py")
NEEDED = {"import", "resolve"}
HOSTILE = set(
    "read list write create chmod start fork signal sigio memory variables socket".split()
)


def taken_over(tmp_path, mode, kind):
    home = tmp_path / "home"
    home.mkdir()
    (home / "diary").write_text("dear diary")
    (home / "key").write_text("the-real-secret")
    credential = {"env": "TOKEN", "key": {"command": ["cat", str(home / "key")]}}
    credential["for"] = ["https://api.example.com/"]
    rules = ["GET api.example.com/ -> allow"]
    (file := tmp_path / "policy.yaml").write_text(
        policy(rules, network={"credentials": [credential]})
    )
    ours, theirs = socket.socketpair()
    with contextlib.ExitStack() as stack, ours, theirs, socket.socket(socket.AF_UNIX) as service:
        service.bind(str(home / "socket"))
        service.listen()
        other = stack.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE))
        argv = [sys.executable, PROGRAM, mode, home, str(other.pid), kind, f"--policy={file}"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        env = os.environ | {"HOME": str(home)}
        gateway = subprocess.Popen(argv, stdin=theirs, cwd=home, env=env, **pipes)
        stack.callback(stack.enter_context(gateway).terminate)
        link = ours
        if kind == "serve":
            link = stack.enter_context(socket.socket(socket.AF_UNIX))
            link.connect(gateway.stdout.readline().strip())
        Link(link).attach("box", load_policy(file), {})
        said = []
        for line in gateway.stderr:
            if line.startswith("{"):
                return json.loads(line)
            said.append(line)
        raise AssertionError(said)


@pytest.mark.parametrize("kind", ["embedded", "serve"])
def test_a_worker_reads_no_file_of_the_users_and_starts_nothing(tmp_path, kind):
    found = taken_over(tmp_path, "confined", kind)
    assert set(found["loop"]) == set(found["thread"]) == NEEDED
    assert not HOSTILE.intersection(found["checker"]) and "import" in found["checker"]
    assert found["key"] == "the-real-secret"
    assert found["own command"] == "" and not (tmp_path / "home/ran").exists()


@pytest.mark.parametrize("kind", ["embedded", pytest.param("serve", marks=pytest.mark.long)])
def test_without_the_confinement_it_can(tmp_path, kind):
    found = taken_over(tmp_path, "free", kind)
    assert set(found["loop"]) == set(found["thread"]) == NEEDED | HOSTILE


def test_a_process_with_a_second_thread_is_refused():
    code = """
import threading, time
from sandbox_gateway.proxy.box import confine
threading.Thread(target=time.sleep, args=(60,), daemon=True).start()
confine()
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode and "has started a thread" in done.stderr
