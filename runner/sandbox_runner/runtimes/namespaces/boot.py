"""Pid 1, from its fork to its first command: it starts with every capability in the user
namespace, and ends with none.
"""

import os
import socket

from sandbox_gateway.link import wire
from sandbox_runner import linux
from sandbox_runner.inside import init
from sandbox_runner.inside.confine import confine
from sandbox_runner.inside.enter import enter, unshare
from sandbox_runner.inside.later import Later
from sandbox_runner.inside.steps import step


def main(channel: socket.socket) -> None:
    message, fds = wire.receive(channel)  # The host speaks once we are in the cgroup.
    linux.prctl(linux.PR_SET_NAME, "sandbox-init")
    unshare()
    with step("set the host name"):
        socket.sethostname(message["hostname"])
    os.setsid()  # Out of the keeper's process group, which a signal could otherwise reach.

    def files() -> dict[str, bytes]:
        return {path: bytes.fromhex(data) for path, data in wire.receive(channel)[0].items()}

    enter(message["tree"], fds, Later(files))
    with open(os.devnull, "r+b", buffering=0) as null:  # The sandbox's own, in place of the host's.
        for fd in range(3):
            os.dup2(null.fileno(), fd)

    (listener,) = confine(message["controls"], message["tree"])
    wire.send(channel, {"op": "confined"}, [listener])
    os.close(listener)

    server = init.Server
    if os.getuid() == 0:
        from sandbox_runner.inside.root import Server as server  # noqa: PLC0415
    server(channel, message["daemons"]).serve()
