"""The supervisor's end of the keeper. Call `listen`, `forked` and `join`, then use `channel`."""

import os
import signal
import socket
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

from sandbox_gateway.link import wire
from sandbox_gateway.link.client import Listener
from sandbox_gateway.link.spawn import spawn_in_session
from sandbox_runner import linux
from sandbox_runner.errors import SandboxError
from sandbox_runner.inside.steps import step
from sandbox_runner.runtimes.namespaces import program

_CHANNEL_FD = 3
_ROOT_BECOMES = 1000  # Inside, tools should see what is true: a user with no privileges.
_SPARE_IDS = range(0x7000_0000, 0x7800_0000)  # Above what adduser and systemd hand out.
_NOBODY = 65534


class Ids(NamedTuple):
    uid: int
    gid: int


class Keeper:
    """One that is our own child. It knows what pid 1 runs for each `runtime`."""

    def __init__(self, runtime: str, role: str = "keeper") -> None:
        self.channel, theirs = socket.socketpair()
        argv = [*program.command(), runtime, str(os.getpid()), role]
        with theirs:
            self.pid = spawn_in_session(
                argv[0],
                argv,
                {},
                [
                    (os.POSIX_SPAWN_DUP2, theirs.fileno(), _CHANNEL_FD),
                    *((os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in range(3)),
                ],
                defaults=[signal.SIGCHLD],
            )

    def kill(self) -> None:
        os.kill(self.pid, signal.SIGKILL)

    def wait(self) -> None:
        with suppress(ChildProcessError):  # The program that we are part of reaps its children.
            os.waitpid(self.pid, 0)

    def prepare_next(self) -> None:
        """This one has its namespaces, and the host is about to plan on one core."""


class Namespaces:
    """A user namespace, two network namespaces joined by a veth, and a pid namespace."""

    def __init__(self, runtime: str, start: Callable[[], Keeper] | None = None) -> None:
        """Start the keeper, by `start` if it is given, and do not wait for its work."""
        self.init_fd = self._mailbox = -1
        self._as_root = os.geteuid() == 0
        self._is_vm = runtime == "microvm"  # Its VMM may have /dev/kvm by one of the user's groups.
        self._map_range: Callable[[int], None] | None = None
        if self._as_root:
            self.inside = Ids(_ROOT_BECOMES, _ROOT_BECOMES)
            self.outside = Ids(_spare_id("uid_map"), _spare_id("gid_map"))
        else:
            self.inside = self.outside = Ids(os.geteuid(), os.getegid())
        self._keeper = start() if start else Keeper(runtime)
        self.channel, self.pid = self._keeper.channel, self._keeper.pid

    def take_range(self, root: Ids, map_range: Callable[[int], None]) -> None:
        """Before `listen`: be root inside, and `root` on the host."""
        self.inside, self.outside, self._map_range = Ids(0, 0), root, map_range

    def listen(self, listeners: Sequence[Listener]) -> list[socket.socket]:
        self.expect("unshared")
        with step("map the sandbox's user"):
            self._map_ids()
        drop_groups = self._as_root or not (self.inside.uid or self._is_vm)
        ids = {**self.inside._asdict(), "drop_groups": drop_groups}
        self.tell({"listeners": listeners, "root": bool(self._map_range), "ids": ids})
        sockets = [socket.socket(fileno=fd) for fd in self.expect("listening")[1]]
        self._keeper.prepare_next()
        return sockets

    def forked(self) -> int:
        """The pid of pid 1 on the host. It waits to be spoken to."""
        message, (self.init_fd, self._mailbox) = self.expect("forked")
        return int(message["pid"])

    def join(self, cgroups: Sequence[str]) -> None:
        """Have pid 1 write itself into these files, before it does anything else."""
        with ExitStack() as opened, step("set up the sandbox's cgroup"):
            self.tell({}, [opened.enter_context(open(path, "wb")).fileno() for path in cgroups])

    def thaw_if_orphaned(self, freezer_state: str) -> None:
        """Under cgroup v1 a frozen process cannot die, and we may be killed while it is frozen."""
        with open(freezer_state, "wb", 0) as file, socket.socket(fileno=self._mailbox) as mailbox:
            self._mailbox = -1
            wire.send(mailbox, {}, [file.fileno()])

    def tell(self, message: wire.Message, fds: Sequence[int] = ()) -> None:
        with suppress(ConnectionError):  # The next `expect` says why.
            wire.send(self.channel, message, fds)

    def expect(self, op: str) -> tuple[wire.Message, list[int]]:
        try:
            message, fds = wire.receive(self.channel)
        except EOFError:
            raise SandboxError(
                "the sandbox's first process ended during set-up",
                "run `sandbox-run --doctor`, and check that the memory limit is not tiny",
            ) from None
        if message["op"] == op:
            return message, fds
        raise SandboxError(message["cause"], message.get("fix", ""))

    def kill(self) -> None:
        """Kill every process in the pid namespace, without waiting."""
        with suppress(ProcessLookupError):
            if self.init_fd >= 0:
                linux.pidfd_send_signal(self.init_fd, signal.SIGKILL)
            elif self.pid:
                self._keeper.kill()

    def destroy(self) -> None:
        if not self.pid:
            return
        self.kill()
        self.pid = 0
        self._keeper.wait()  # It waits for pid 1, which waits for all the others.
        self.channel.close()
        for fd in (self.init_fd, self._mailbox):
            if fd >= 0:
                os.close(fd)
        self.init_fd = self._mailbox = -1

    def _map_ids(self) -> None:
        if self._map_range:
            self._map_range(self.pid)
            return
        if not self._as_root:
            linux.write(f"/proc/{self.pid}/setgroups", "deny")
        linux.write(f"/proc/{self.pid}/uid_map", f"{self.inside.uid} {self.outside.uid} 1")
        linux.write(f"/proc/{self.pid}/gid_map", f"{self.inside.gid} {self.outside.gid} 1")


def _spare_id(table: str) -> int:
    """A host id for one run, so that runs share no per-user quota and no files."""
    chosen = _SPARE_IDS[int.from_bytes(os.urandom(4), "big") % len(_SPARE_IDS)]
    ranges = [[*map(int, line.split())] for line in linux.read(f"/proc/self/{table}").splitlines()]
    for candidate in (chosen, _NOBODY):  # A container may have only 65,536 ids.
        if any(first <= candidate < first + count for first, _, count in ranges):
            return candidate
    raise SandboxError(
        "started by root, the sandbox needs an unprivileged id, and this user namespace maps none",
        "run as another user, or give the container a range of ids",
    )
