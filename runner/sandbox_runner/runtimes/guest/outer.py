"""The steps that pid 1 of the outer sandbox takes, around runsc or a VMM."""

import os
import socket
import threading
from collections.abc import Iterable, Sequence

from sandbox_gateway.link import wire
from sandbox_runner import linux
from sandbox_runner.errors import SandboxError
from sandbox_runner.inside import mounts
from sandbox_runner.inside.enter import enter, unshare
from sandbox_runner.inside.mounts import NODEV, NOEXEC, NOSUID, RDONLY, attach, clone, create
from sandbox_runner.inside.scaffold import make
from sandbox_runner.inside.steps import step
from sandbox_runner.runtimes.guest.bridge import Bridge
from sandbox_runner.runtimes.guest.layout import GUESTS_OWN

_MNT_DETACH = 2
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/ld.so.cache")
_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")
_TAIL = 2000


class Outer:
    def __init__(self, channel: socket.socket) -> None:
        """Wait for the supervisor's `plan`. It speaks once we are in the cgroup."""
        self._channel = channel
        self.plan, fds = wire.receive(channel)
        names = self.plan["descriptors"]
        self.fds = dict(zip(names, fds, strict=False))
        self._tree_fds = fds[len(names) :]
        self._said = b""
        self._reader, self.console = os.pipe()
        self._listening = threading.Thread(target=self._listen, daemon=True)
        linux.prctl(linux.PR_SET_NAME, "sandbox-outer")
        os.setsid()

    def build_root(self, root: str, programs: Iterable[str], devices: Iterable[str] = ()) -> None:
        """Make a root of the host's `programs` and `devices`, with the sandbox's own at `root`."""
        unshare()
        with step("bring the runtime's program into its sandbox"):
            wanted = [*filter(os.path.exists, _SYSTEM), *programs]
            trees = {
                path: mounts.restrict(clone(os.path.realpath(path)), RDONLY | NOSUID | NODEV)
                for path in wanted
                if not any(path.startswith(f"{other}/") for other in wanted)
            }
            for path in (*_DEVICES, *devices):
                trees[path] = mounts.restrict(clone(path), RDONLY | NOSUID | NOEXEC)
            trees["/proc"] = create("proc", NOSUID | NODEV | NOEXEC)

        files = {path: bytes.fromhex(data) for path, data in self.plan["files"].items()}
        enter(self.plan["tree"], self._tree_fds, files)

        with step("make the root that the runtime runs in"):
            # Every mount stays in our namespace: only then does the kernel refuse to rename one.
            shared_memory = clone("/dev/shm")
            attach(create("tmpfs", 0, mode="755"), "/dev/pts")
            os.chdir("/dev/pts")
            os.makedirs(f".{root}")
            for path, tree in trees.items():
                _attach_new(tree, f".{path}")
            linux.call("pivot_root", ".", f".{root}")
            os.chdir("/")
            # Through this /proc, a guest could reach the memory of the program that serves it.
            linux.call("umount2", f"{root}/proc", _MNT_DETACH)
            for path in GUESTS_OWN:
                if os.path.isdir(root + path):
                    attach(create("tmpfs", NOSUID | NODEV, mode="755"), root + path)
                    if path == "/dev":
                        _attach_new(shared_memory, f"{root}/dev/shm")
                    seal(root + path)

    def start(self, argv: Sequence[str], stdin: int = 0, keep: Iterable[int] = ()) -> int:
        """Start a program that writes to our console, and inherits the descriptors in `keep`."""
        if not self._listening.ident:
            self._listening.start()
        pairs = [(stdin, 0), (self.console, 1), (self.console, 2), *((fd, fd) for fd in keep)]
        actions = [(os.POSIX_SPAWN_DUP2, *pair) for pair in pairs]
        with step(f"start {argv[0]}"):
            return os.posix_spawn(argv[0], list(argv), {"PATH": "/tools"}, file_actions=actions)

    def run(self, argv: Sequence[str], stdin: int = 0, keep: Iterable[int] = ()) -> None:
        if os.waitpid(self.start(argv, stdin, keep), 0)[1]:
            raise self.failure(f"{argv[0]} failed")

    def carry(self, stream: int, changes: socket.socket) -> None:
        """Join the supervisor to the boot module, until one of them goes."""
        lanes = [socket.socket(fileno=self.fds[name]) for name in ("control", "refusals")]
        try:
            Bridge(stream, [self._channel, *lanes, changes], self.plan["ports"]).run()
        except ValueError as error:
            raise SandboxError(f"the guest broke the rules of its link: {error}") from None
        raise self.failure("the guest has stopped")

    def failure(self, what: str) -> SandboxError:
        """An error that ends with the last words on the console."""
        os.close(self.console)
        self._listening.join(0.5)
        lines = self._said.decode(errors="replace").strip().splitlines()
        return SandboxError("\n  ".join([what, *lines[-12:]]))

    def _listen(self) -> None:
        while data := os.read(self._reader, 1 << 16):
            # What a kernel says as it dies of the boot module's exit would push out the reason.
            if b"Attempted to kill init" not in self._said:
                self._said = (self._said + data)[-_TAIL:]


def seal(path: str) -> None:
    """Make the one mount at `path` read-only."""
    os.close(mounts.restrict(mounts.open_path(path), RDONLY, recursive=False))


def _attach_new(tree: int, path: str) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    make(path, os.path.isdir(tree))
    attach(tree, path)
