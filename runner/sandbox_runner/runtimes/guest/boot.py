"""What the boot module of either kind of guest does, once the sandbox's files are at ROOT.

It is the guest's pid 1 and keeps its privileges. Init and the commands get a pid namespace
and a root of their own, from which they cannot see it.
"""

import contextlib
import os
import signal
import socket
import stat
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

from sandbox_gateway.link import wire
from sandbox_runner import linux
from sandbox_runner.inside import init, processes, root, transfer  # noqa: F401  (For init's jobs.)
from sandbox_runner.inside.confine import confine
from sandbox_runner.inside.mounts import DEV_LINKS, NODEV, NOEXEC, NOSUID, RDONLY
from sandbox_runner.runtimes.guest.bridge import Bridge
from sandbox_runner.runtimes.guest.layout import ROOT

CGROUP = "/cgroup/sandbox"

_NODES = {"null": (1, 3), "zero": (1, 5), "full": (1, 7), "random": (1, 8), "urandom": (1, 9)}
_NODES["tty"] = (5, 0)


class Lanes(NamedTuple):
    """The conversations that the bridge carries, in its order."""

    init: socket.socket
    control: socket.socket  # The supervisor asks, and the guest answers.
    refusals: socket.socket  # The guest asks what to do with a refused system call.
    changes: socket.socket  # The guest sends changed files to the outer sandbox.


class Guest:
    def __init__(self, stream: int) -> None:
        """Join the outer sandbox through `stream`, and wait for the supervisor's `plan`."""
        pairs = [socket.socketpair() for _ in Lanes._fields]
        self.lanes = Lanes(*(pair[0] for pair in pairs))
        self._bridge = Bridge(stream, [pair[1] for pair in pairs])
        self._bridge.run_until(self.lanes.control)
        self.plan = wire.receive(self.lanes.control)[0]
        self._init = 0

    def start_init(self, become: Callable[[], None]) -> int:
        """Start init, which calls `become` to take the command's user.

        Return the seccomp listener, if the plan asks for one.
        """
        _furnish_dev()
        if os.path.isdir(f"{ROOT}/sys"):
            mount("sysfs", f"{ROOT}/sys", RDONLY | NOSUID | NODEV | NOEXEC)
        socket.sethostname(self.plan["hostname"])
        ours, its = socket.socketpair()
        # Between us and init, so that we can still start threads: a process whose children go to
        # another pid namespace cannot.
        if (child := os.fork()) == 0:
            linux.unshare(linux.CLONE_NEWPID)
            if (pid := os.fork()) == 0:
                self._be_init(become, its)
            os.closerange(3, 1 << 10)
            # gVisor lets a command stop pid 1. Nothing may run unwatched, so that ends the run.
            if os.WIFSTOPPED(os.waitpid(pid, os.WUNTRACED)[1]):
                os.kill(pid, signal.SIGKILL)
            os._exit(0)
        self._init = child
        its.close()
        self.lanes.init.close()
        with ours, contextlib.suppress(EOFError):  # If it failed, it has told the supervisor why.
            return next(iter(wire.receive(ours)[1]), -1)
        return -1

    def processes(self) -> list[dict[str, object]]:
        tasks = processes.all_tasks()
        below = processes.with_descendants(
            [task for task in tasks if task.parent == self._init], tasks
        )
        return [{**task._asdict(), "argv": processes.command_line(task.pid)} for task in below]

    def serve(
        self, answer: Callable[[str], wire.Message], others: Sequence[Callable[[], None]] = ()
    ) -> None:
        """Carry everything until either end goes. `answer` and `others` get a thread each."""

        def control() -> None:
            while True:
                question = wire.receive(self.lanes.control)[0]
                try:
                    reply = answer(question["op"])
                except OSError as error:
                    reply = {"failures": [str(error)]}
                wire.send(self.lanes.control, {**reply, "id": question["id"]})

        for port in self.plan["ports"]:
            self._bridge.listen(socket.create_server(("127.0.0.1", port), backlog=1024))
        for job in (control, *others):
            threading.Thread(target=job, daemon=True).start()
        self._bridge.run()

    def _be_init(self, become: Callable[[], None], parent: socket.socket) -> NoReturn:
        channel, plan = self.lanes.init, self.plan
        try:
            os.setsid()
            linux.write(f"{CGROUP}/cgroup.procs", 0)
            mount("proc", f"{ROOT}/proc", NOSUID | NODEV | NOEXEC)
            null = os.open(f"{ROOT}/dev/null", os.O_RDWR)
            for fd in range(3):
                os.dup2(null, fd)
            for fd in map(int, os.listdir("/proc/self/fd")):
                if fd > 2 and fd not in (channel.fileno(), parent.fileno()):
                    with contextlib.suppress(OSError):  # The listing's own is closed already.
                        os.close(fd)
            become()
            os.chroot(ROOT)
            os.chdir("/")
            listeners = confine(plan["controls"])
            wire.send(parent, {}, listeners)
            for fd in listeners:
                os.close(fd)
            parent.close()
            wire.send(channel, {"op": "confined"})
            server = init.Server if plan["uid"] else root.Server
            server(channel, plan["daemons"]).serve()
        except Exception as error:
            wire.send(channel, {"op": "error", "cause": f"the guest's init failed: {error!r}"})
        finally:
            os._exit(0)


def mount(kind: str, path: str, flags: int = 0, options: str = "", source: str = "") -> None:
    os.makedirs(path, exist_ok=True)
    try:
        linux.call("mount", source or kind, path, kind, flags, options)
    except OSError as error:
        raise OSError(error.errno, f"cannot mount {kind}: {error.strerror}", path) from None


def _furnish_dev() -> None:
    """Fill ROOT/dev. It goes to a user who runs nothing, so no command can add to it."""
    dev, umask = f"{ROOT}/dev", os.umask(0)
    for name, number in _NODES.items():
        os.mknod(f"{dev}/{name}", stat.S_IFCHR | 0o666, os.makedev(*number))
    os.umask(umask)
    for name, target in DEV_LINKS.items():
        os.symlink(target, f"{dev}/{name}")
    os.chmod(dev, 0o755)
    os.chown(dev, 1, 1)
