"""No request leaves without room for its record."""

import contextlib
import ctypes
import errno
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

from sandbox_gateway.link.audit import room
from sandbox_gateway.link.audit.reader import read_events
from sandbox_gateway.link.audit.verify import verify
from sandbox_gateway.link.audit.writer import open_log, release_room
from support.gateway import policy, until
from support.origin import Origin
from support.run import Run

SLOW = 8


def scenario(folder):
    """Two gateways log to one small disk, which fills while requests are under way."""
    disk, release = folder / "disk", threading.Event()
    with contextlib.ExitStack() as stack:
        origin = stack.enter_context(Origin(folder, tls=False))
        origin.routes["/slow"] = lambda seen: (200 if release.wait(60) else 500, {}, b"")
        os.environ.update(origin.env)
        text = policy([f"GET {origin.url('/')} -> allow"])
        runs = [stack.enter_context(Run(folder, text, log=disk / "log")) for _ in "12"]
        pool = stack.enter_context(ThreadPoolExecutor(SLOW))
        for run in runs:
            run.link.hand_over()
        slow = [pool.submit(run.request, "GET", origin.url("/slow")) for run in runs * (SLOW // 2)]
        until(lambda: len(origin.seen) == SLOW)
        with contextlib.suppress(OSError), open(disk / "filler", "wb", buffering=0) as filler:
            for _ in range(4096):
                filler.write(bytes(4096))
        long = origin.url("/" + "x" * 15_000)
        # More than the disk could take, as allows or as refusals.
        statuses = [run.request("GET", long).status for run in runs * 250]
        release.set()
        assert {each.result().status for each in slow} == {200}
        closing = [run.link.detach() for run in runs]
    events = list(read_events(disk / "log"))
    return {
        "last": statuses[-10:],
        "seen": len(origin.seen),
        "logged": sum(e["kind"] == "request" and e["decision"] == "allow" for e in events),
        "gaps": sum(e["kind"] == "gap" for e in events),
        "faults": verify(disk / "log", expect=closing).faults,
    }


def test_the_origin_sees_no_request_that_the_log_lacks(tmp_path):
    (tmp_path / "disk").mkdir()
    mount = 'mount -t tmpfs -o size=8m none "$0/disk" && exec "$@" "$0"'
    command = ["unshare", "-rm", "sh", "-c", mount, tmp_path, sys.executable, __file__]
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert found["seen"] == found["logged"] >= SLOW
    assert (found["last"], found["gaps"], found["faults"]) == ([503] * 10, 2, [])


def test_the_last_writer_gives_the_room_back(tmp_path):
    log = tmp_path / "log"
    first, second = open_log(log), open_log(log)
    os.write(first, b"line\n")
    assert room.shortage(first) is None
    for fd, is_kept in ((first, True), (second, False)):
        release_room(fd, str(log))
        os.close(fd)
        assert (log.stat().st_blocks * 512 >= room.CUSHION) == is_kept
    assert log.read_bytes() == b"line\n"


def test_a_filesystem_that_cannot_set_room_aside_stops_early(tmp_path, monkeypatch):
    def unsupported(*_):
        ctypes.set_errno(errno.EOPNOTSUPP)
        return -1

    monkeypatch.setattr(room, "_fallocate", unsupported)
    with open(open_log(tmp_path / "log"), "wb") as log:
        assert room.shortage(log.fileno()) is None
        nearly_full = SimpleNamespace(f_blocks=1000, f_bavail=10, f_frsize=4096)
        monkeypatch.setattr(os, "fstatvfs", lambda fd: nearly_full)
        assert room.shortage(log.fileno()).errno == errno.ENOSPC


if __name__ == "__main__":
    print(json.dumps(scenario(Path(sys.argv[1]))))
