"""Let a command rename a directory that comes from an image or a snapshot.

An overlay in a user namespace answers EXDEV for that, and package managers give up. So the filter
holds each rename while `lift` rebuilds such a directory in the writable layer, and then lets the
kernel decide the call as usual. Nothing here allows or refuses: a command that changes the path
after we have read it only gets its EXDEV.
"""

import ctypes
import os
import signal
import struct
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from sandbox_policy.paths import nearest
from sandbox_runner import linux
from sandbox_runner.host import paths
from sandbox_runner.host.lift import lift
from sandbox_runner.host.stand_in import join_user
from sandbox_runner.inside import notifications
from sandbox_runner.plan.mounts import Mount

_AT_FDCWD, _EXCHANGE = -100, 2
_OPENAT2, _RESOLVE_NO_MAGICLINKS, _RESOLVE_IN_ROOT = 437, 0x2, 0x10
_PATH_MAX = 4096

_Named = tuple[int, str]  # A path, after the caller's descriptor that it starts from.


class Renames:
    calls = ("rename", "renameat", "renameat2")

    def __init__(self, steps: Iterable[Mount], inside: Callable[[], Sequence[int]]) -> None:
        """`inside` gives the sandbox's scratch space, pins, and user and mount namespaces."""
        self._lowers = {step.path: [*filter(None, [step.source]), *step.above] for step in steps}
        self._inside = inside
        self.lifting = threading.Lock()  # Held while a directory is in two halves.
        self._state = threading.Lock()
        self._waiting: dict[int, tuple[int, list[_Named]]] = {}  # By thread: each has one call.
        self._worker: threading.Thread | None = None
        self._child = -1
        self._closed = False

    def serve(self, fd: int, cookie: int, pid: int, call: str, arguments: Sequence[int]) -> None:
        """Let a rename go on: at once, or from another thread when its directory can move."""
        named: list[_Named] = []
        try:
            named = _named(pid, call, arguments)
            wanted = any(self._lower_directory(pid, *each) for each in named)
        except PermissionError:  # Of another user inside, which only our child may look at.
            wanted = bool(named)
        except OSError:
            wanted = False
        if not wanted:
            notifications.answer(fd, cookie, 0, notifications.CONTINUE)
            return
        with self._state:
            self._waiting[pid] = cookie, named
            if not self._worker:
                self._worker = threading.Thread(target=self._work, args=[os.dup(fd)], daemon=True)
                self._worker.start()

    def close(self) -> None:
        with self._state, suppress(ProcessLookupError):
            self._closed, worker = True, self._worker
            if self._child >= 0:
                linux.pidfd_send_signal(self._child, signal.SIGKILL)
        if worker:
            worker.join()

    def _work(self, fd: int) -> None:
        with linux.closing(fd):
            while True:
                with self._state:
                    if self._closed or not self._waiting:
                        self._worker = None
                        return
                    pid = next(iter(self._waiting))
                    cookie, named = self._waiting.pop(pid)
                with self.lifting, suppress(OSError):
                    if notifications.waits(fd, cookie):
                        self._in_child(pid, named)
                notifications.answer(fd, cookie, 0, notifications.CONTINUE)

    def _in_child(self, pid: int, named: list[_Named]) -> None:
        """Only a process with one thread can join a namespace."""
        _, pins, user, mount = self._inside()
        with self._state:
            if self._closed:
                return
            if (child := os.fork()) == 0:
                try:
                    self._lift(pid, named, pins, user, mount)
                finally:
                    os._exit(0)
            self._child = linux.pidfd_open(child)
        with suppress(ChildProcessError):
            os.waitpid(child, 0)
        with self._state:
            os.close(self._child)
            self._child = -1

    def _lift(self, pid: int, named: list[_Named], pins: int, user: int, mount: int) -> None:
        # The host's root would lose its right to look at the layers by joining first.
        if unprivileged := os.geteuid() != 0:
            join_user(user)
        found = [self._lower_directory(pid, *each) for each in named]
        if not unprivileged:
            join_user(user)
        # From here, masks and read-only mounts bind us as they bind the command.
        linux.call("setns", mount, 0)
        owner = os.fstat(pins)
        linux.call("setfsgid", owner.st_gid)
        linux.call("setfsuid", owner.st_uid)
        linux.prctl(linux.PR_SET_PDEATHSIG, signal.SIGKILL)
        linux.close_range(0)  # Other sandboxes wait for the ends of their pipes.
        for path in filter(None, found):
            lift(path)

    def _lower_directory(self, pid: int, start: int, path: str) -> str:
        """The real name inside of a directory that a lower layer has too, or nothing."""
        if not path.startswith("/"):
            link = "cwd" if start == _AT_FDCWD else f"fd/{start}"
            path = f"{os.readlink(f'/proc/{pid}/{link}')}/{path}"
        flags = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW | os.O_CLOEXEC
        how = struct.pack("QQQ", flags, 0, _RESOLVE_IN_ROOT | _RESOLVE_NO_MAGICLINKS)
        with linux.closing(os.open(f"/proc/{pid}/root", os.O_PATH)) as root:
            try:
                fd = linux.syscall(_OPENAT2, root, path, how, len(how))
            except (FileNotFoundError, NotADirectoryError):
                return ""
        with linux.closing(fd):
            path = os.readlink(f"/proc/self/fd/{fd}")
        top = nearest(os.path.dirname(path), self._lowers)
        if top is None:
            return ""
        rest = path[len(top.rstrip("/")) :]
        return path if any(_may_have(lower + rest) for lower in self._lowers[top]) else ""


def _may_have(path: str) -> bool:
    """Whether a layer has that directory, or keeps us from seeing that it has not."""
    try:
        os.lstat(path)
    except OSError as error:
        return isinstance(error, PermissionError)
    return paths.is_directory(path)


def _named(pid: int, call: str, arguments: Sequence[int]) -> list[_Named]:
    """What the call would move."""
    if call == "rename":
        return [(_AT_FDCWD, _string(pid, arguments[0]))]
    places = (0, 2) if call == "renameat2" and arguments[4] & _EXCHANGE else (0,)
    return [(ctypes.c_int(arguments[at]).value, _string(pid, arguments[at + 1])) for at in places]


def _string(pid: int, address: int) -> str:
    """/proc/PID/mem would be closed to us where the caller has another uid."""
    buffer = ctypes.create_string_buffer(_PATH_MAX)
    ours = struct.pack("QQ", ctypes.addressof(buffer), _PATH_MAX)
    first = _PATH_MAX - address % _PATH_MAX  # The next page may not be mapped.
    theirs = struct.pack("4Q", address, first, (address + first) % (1 << 64), _PATH_MAX - first)
    linux.call("process_vm_readv", pid, ours, 1, theirs, 2, 0)
    return os.fsdecode(buffer.value)
