"""Pid 1 of the gVisor guest. runsc has mounted the files, and stdin leads to the jail."""

import ctypes
import os

from sandbox_runner import linux
from sandbox_runner.guest.agent import CGROUP, Agent, mount, write

_AT_NO_AUTOMOUNT = 0x800


def main() -> None:
    agent = Agent(0)
    mount("cgroup", os.path.dirname(CGROUP), options="pids")
    os.mkdir(CGROUP)
    write(f"{CGROUP}/pids.max", min(agent.plan["pids"], 1 << 22))

    def become() -> None:
        # runsc can show the user's files only as root's. This gives them, and us, the usual ids.
        linux.unshare(linux.CLONE_NEWUSER)
        for kind in ("uid", "gid"):
            write(f"/proc/self/{kind}_map", f"{agent.plan[kind]} 0 1\n")

    agent.start_init(become, notify=False)
    agent.serve(
        lambda op: {"processes": agent.processes()} if op == "freeze" else {"old": _breaks_statx()}
    )


def _breaks_statx() -> bool:
    try:
        linux.call("statx", -1, "/", _AT_NO_AUTOMOUNT, 0, ctypes.create_string_buffer(256))
    except OSError:
        return True
    return False
