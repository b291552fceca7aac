"""Pid 1 of the gVisor guest. runsc has mounted the files, and stdin leads to the outer sandbox."""

import ctypes
import os
import threading
import time
from functools import partial

from sandbox_gateway.link import wire
from sandbox_runner import linux
from sandbox_runner.inside.mounts import RDONLY
from sandbox_runner.runtimes.guest.boot import CGROUP, Guest, mount
from sandbox_runner.runtimes.guest.layout import ROOT

_AT_NO_AUTOMOUNT = 0x800
_OWN_TASKS = 4  # Our three threads, and init's parent. They have the command's user.
_SAMPLE_SECONDS = 0.5


def main() -> None:
    guest = Guest(0)
    pids, full = min(guest.plan["pids"], 1 << 22), threading.Event()
    # Newer builds apply this cgroup to only some forks, so an rlimit is the real cap. The cgroup,
    # one lower, is here because it counts, and because its refusals are logged.
    mount("cgroup", os.path.dirname(CGROUP), options="pids")
    os.mkdir(CGROUP)
    linux.write(f"{CGROUP}/pids.max", pids - 1)

    def answer(op: str) -> wire.Message:
        listed = guest.processes() if op == "freeze" else []
        return {"processes": listed, "pids": full.is_set(), "old": _breaks_statx()}

    guest.plan["controls"]["rlimits"]["pids"] = pids + _OWN_TASKS
    guest.start_init(partial(_become, guest.plan))
    guest.serve(answer, [partial(_sample, pids, full)])


def _become(plan: wire.Message) -> None:
    if plan["uid"] == 0:
        mount("tmpfs", f"{ROOT}/proc/sys/net", RDONLY)  # Root could change the settings there.
        return
    # runsc can show the user's files only as root's. This gives them, and us, the usual ids.
    linux.unshare(linux.CLONE_NEWUSER)
    for kind in ("uid", "gid"):
        linux.write(f"/proc/self/{kind}_map", f"{plan[kind]} 0 1\n")


def _sample(pids: int, full: threading.Event) -> None:
    while True:
        time.sleep(_SAMPLE_SECONDS)
        if int(linux.read(f"{CGROUP}/pids.current")) >= pids:
            full.set()


def _breaks_statx() -> bool:
    try:
        linux.call("statx", -1, "/", _AT_NO_AUTOMOUNT, 0, ctypes.create_string_buffer(256))
    except OSError:
        return True
    return False
