"""What a worker can still do once hostile code runs in it."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from dnslib.server import DNSLogger, DNSServer
from dnslib.zoneresolver import ZoneResolver

import sandbox_gateway
from sandbox_gateway.link.client import Link
from sandbox_policy import load_policy
from support.gateway import Gateway, policy, until
from support.origin import Origin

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
                return json.loads(line) | {"said": "".join(said)}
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


@pytest.mark.parametrize("version", [0, pytest.param(2, marks=pytest.mark.long)])
def test_an_older_kernel_loses_only_what_is_announced(tmp_path, version):
    found = taken_over(tmp_path, str(version), "serve")
    lost = set() if version else {"read", "list"}
    in_proc = set() if version else {"memory", "variables"}  # Root's worker has lost the right.
    assert set(found["loop"]) - in_proc == NEEDED | lost
    assert ("weaker on this host" in found["said"]) == (not version)


@pytest.mark.long
def test_late_imports_get_their_bytecode_from_outside(tmp_path):
    package = tmp_path / "sandbox_gateway"
    source = Path(sandbox_gateway.__file__).parent
    shutil.copytree(source, package, ignore=shutil.ignore_patterns("__pycache__"))
    subprocess.run([sys.executable, "-Em", "sandbox_gateway.serve.bytecode"], cwd=tmp_path)
    assert list(package.glob("proxy/__pycache__/client_h2.*"))


@pytest.mark.long
def test_a_worker_reaches_valkey_on_a_unix_socket(tmp_path, origin):
    argv = ["valkey-server", "--port", "0", "--unixsocket", "v.sock", "--save", ""]
    with subprocess.Popen(argv, cwd=tmp_path, stdout=subprocess.DEVNULL) as server:
        try:
            until((tmp_path / "v.sock").exists)
            text = policy([f"GET {origin.url('/')} send=1MiB -> allow"])
            with Gateway(tmp_path, text, env=origin.env, valkey=f"unix://{tmp_path}/v.sock") as hub:
                assert hub.request("GET", origin.url("/")).status == 200
        finally:
            server.terminate()


@pytest.mark.long
def test_a_worker_resolves_names_by_dns(tmp_path):
    (stand_in := tmp_path / "resolv.conf").write_text("nameserver 127.0.0.1\n")
    script = f'ip link set lo up && mount --bind {stand_in} /etc/resolv.conf && exec "$@"'
    argv = ["unshare", "-rnm", "sh", "-c", script, "-", sys.executable, __file__, tmp_path]
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    subprocess.run(argv, env=env, check=True, timeout=120)


def resolve_by_dns(folder):
    zone = ZoneResolver("api.example.com. 60 A 127.0.0.1")
    DNSServer(zone, address="127.0.0.1", logger=DNSLogger("-request,-reply")).start_thread()
    with Origin(folder) as origin:
        env = origin.env | {"SANDBOX_GATEWAY_HOSTS": ""}
        with Gateway(folder, policy([f"GET {origin.url('/')} -> allow"]), env=env) as gateway:
            assert gateway.request("GET", origin.url("/")).status == 200


if __name__ == "__main__":
    resolve_by_dns(Path(sys.argv[1]))
