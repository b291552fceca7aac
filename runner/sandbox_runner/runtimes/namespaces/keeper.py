"""The keeper: a fresh interpreter that makes the namespaces, forks pid 1, and outlives neither
that nor the supervisor. `handle.py` is the other end of each step here.
"""

import gc
import importlib
import os
import select
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from sandbox_gateway.link import wire
from sandbox_gateway.link.client import Listener, open_listener
from sandbox_runner import linux
from sandbox_runner.errors import SandboxError
from sandbox_runner.inside.steps import step
from sandbox_runner.runtimes.namespaces import network

CHANNEL_FD = 3
# The module whose `main(channel)` runs as pid 1, with every capability. No caller can name another.
_FIRST_PROCESSES = {
    "namespaces": "sandbox_runner.runtimes.namespaces.boot",
    "gvisor": "sandbox_runner.runtimes.gvisor.outer",
    "microvm": "sandbox_runner.runtimes.microvm.outer",
}
_NO_IPV6_ON_NEW_LINKS = {"ipv6/conf/default/disable_ipv6": "1"}
_EDGE_SETTINGS = {**_NO_IPV6_ON_NEW_LINKS, "ipv4/icmp_ratemask": "0"}  # Stray UDP fails at once.
_INNER_SETTINGS = {**_NO_IPV6_ON_NEW_LINKS, "ipv4/ip_unprivileged_port_start": "0"}


def main(job: str, owner: str = "0", role: str = "keeper") -> NoReturn:
    """`job` is a runtime, which `owner` supervises, or the trial of this host."""
    if job == "trial":
        from sandbox_runner.runtimes.namespaces import trial  # noqa: PLC0415

        trial.main()
        os._exit(0)
    entry = _FIRST_PROCESSES[job]
    gc.disable()  # Imports make no garbage.
    os.set_inheritable(CHANNEL_FD, False)
    linux.close_range(CHANNEL_FD + 1)
    os.chdir("/")
    channel = socket.socket(fileno=CHANNEL_FD)
    try:
        with suppress(ConnectionError, EOFError):
            _keep(channel, int(owner), entry, role)
    except SandboxError as error:
        wire.send(channel, {"op": "error", "cause": error.cause, "fix": error.fix})
    except Exception as error:  # There is no stderr to show a traceback on.
        wire.send(channel, {"op": "error", "cause": f"the sandbox's init failed: {error!r}"})
    finally:
        os._exit(0)


def _keep(channel: socket.socket, owner: int, entry: str, role: str) -> None:
    # A pidfd follows the process. The parent-death signal would follow the thread that started us.
    with step("watch the supervisor"):
        owner_fd = linux.pidfd_open(owner)
    if os.getppid() != owner:
        return
    # Now, while the host is busy, and while we can still read our own installation.
    first_process: Callable[[socket.socket], None] = importlib.import_module(entry).main
    if role != "keeper":  # The others are the API's, whose init moves files.
        importlib.import_module("sandbox_runner.inside.transfer")
    gc.freeze()  # A collection would write to the pages that are shared after a fork.
    gc.enable()
    if role == "template":
        from sandbox_runner.runtimes.namespaces import template  # noqa: PLC0415

        template.serve(channel, owner_fd)
    linux.prctl(linux.PR_SET_NAME, "sandbox-keeper")

    with step("create a user namespace"):
        linux.unshare(linux.CLONE_NEWUSER)
    with step("create a network namespace"):
        edge, edge_netlink = _new_network(_EDGE_SETTINGS)
        inner, inner_netlink = _new_network(_INNER_SETTINGS)
    with edge_netlink, inner_netlink, step("make the link to the gateway"):
        network.connect(edge_netlink, inner_netlink, inner)
    wire.send(channel, {"op": "unshared"})

    wanted = wire.receive(channel)[0]
    if wanted["root"]:
        importlib.import_module("sandbox_runner.inside.root")
    listeners = [Listener(*each) for each in wanted["listeners"]]
    sockets = []
    with step("open the gateway's sockets"):
        for listener in listeners:
            linux.call("setns", edge if listener.namespace == "edge" else inner, linux.CLONE_NEWNET)
            sockets.append(open_listener(listener).detach())
        linux.call("setns", inner, linux.CLONE_NEWNET)
    wire.send(channel, {"op": "listening"}, sockets)
    for fd in (*sockets, inner):
        os.close(fd)

    ids = wanted["ids"]
    with step("take the sandbox's user and group"):
        if ids["drop_groups"]:
            os.setgroups([])
        os.setresgid(ids["gid"], ids["gid"], ids["gid"])
        os.setresuid(ids["uid"], ids["uid"], ids["uid"])
    with step("create a pid namespace"):
        linux.unshare(linux.CLONE_NEWPID)
        pid = os.fork()
    if pid == 0:
        os.close(edge)
        os.close(owner_fd)
        linux.prctl(linux.PR_SET_PDEATHSIG, signal.SIGKILL)
        for fd in wire.receive(channel)[1]:
            with linux.closing(fd), step("join the sandbox's cgroup"):
                os.write(fd, b"0")
        first_process(channel)
        return

    init_fd = linux.pidfd_open(pid)
    mailbox, slot = socket.socketpair()
    try:
        wire.send(channel, {"op": "forked", "pid": pid}, [init_fd, slot.fileno()])
        channel.close()
        select.select([owner_fd, init_fd], [], [])
    finally:
        os.kill(pid, signal.SIGKILL)  # The kernel then kills all else in its pid namespace.
        if select.select([mailbox], [], [], 0)[0]:
            with suppress(OSError):  # The supervisor has removed the cgroup itself.
                os.write(wire.receive(mailbox)[1][0], b"THAWED")
        os.waitpid(pid, 0)


def _new_network(settings: dict[str, str]) -> tuple[int, socket.socket]:
    """Move to a new network namespace. Return it, and a netlink socket in it."""
    linux.unshare(linux.CLONE_NEWNET)
    for name, value in settings.items():
        with suppress(OSError):  # Comforts, not controls: a container may have /proc/sys read-only.
            linux.write(f"/proc/sys/net/{name}", value)
    netlink = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)
    return os.open("/proc/self/ns/net", os.O_RDONLY), netlink
