"""Pid 1, from its fork to its first command: it starts with every capability in the user
namespace, and ends with none.
"""

import os
import socket

from sandbox_runner import linux
from sandbox_runner.inside import init, oom, privileges, rlimits, seccomp, wire
from sandbox_runner.inside.enter import enter, restrict
from sandbox_runner.inside.later import Later
from sandbox_runner.runtimes.namespaces.keeper import step


def main(channel: socket.socket) -> None:
    # The host speaks once we are in the cgroup, which then becomes our cgroup namespace's root.
    message, fds = wire.receive(channel)
    linux.prctl(linux.PR_SET_NAME, "sandbox-init")
    with step("create the mount, ipc, uts and cgroup namespaces"):
        linux.unshare(
            linux.CLONE_NEWNS | linux.CLONE_NEWIPC | linux.CLONE_NEWUTS | linux.CLONE_NEWCGROUP
        )
        socket.sethostname(message["hostname"])
    os.setsid()  # Out of the keeper's process group, which a signal could otherwise reach.

    def files() -> dict[str, bytes]:
        return {path: bytes.fromhex(data) for path, data in wire.receive(channel)[0].items()}

    enter(message["tree"], fds, Later(files))
    with open(os.devnull, "r+b", buffering=0) as null:  # The sandbox's own, in place of the host's.
        for fd in range(3):
            os.dup2(null.fileno(), fd)

    with step("set the resource limits"):
        oom.prepare()
        rlimits.apply_rlimits(message["rlimits"])
    with step("drop the capabilities"):
        privileges.drop_privileges()
    restrict(message["tree"])
    with step("install the seccomp filter"):
        listener = seccomp.install(bytes.fromhex(message["seccomp"]))
    wire.send(channel, {"op": "confined"}, [listener])
    os.close(listener)

    init.serve(channel, message["daemons"])
