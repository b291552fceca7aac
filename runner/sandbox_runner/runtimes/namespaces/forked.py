"""Keepers for a program that makes many sandboxes: forked from a template, one ahead of need."""

import atexit
import os
import select
import signal
import socket
import threading
from contextlib import suppress

from sandbox_gateway.link import wire
from sandbox_runner import linux
from sandbox_runner.runtimes.namespaces import program
from sandbox_runner.runtimes.namespaces.handle import Keeper

_STATUS = ("Umask", "Tgid", "Uid", "Gid", "Groups", "Cap", "NoNewPrivs", "Seccomp", "Cpus", "Mems")
_FILES = ("limits", "cgroup", "oom_score_adj", "personality", "attr/current")
_NAMESPACES = ("user", "mnt", "net", "uts", "cgroup", "pid_for_children", "time_for_children")


class _Forked(Keeper):
    """It is the template's child, so we follow it by a pidfd."""

    def __init__(self, channel: socket.socket) -> None:
        self.channel = channel
        try:
            message, (self._fd,) = wire.receive(channel)
        except BaseException:
            channel.close()
            raise
        self.pid = message["pid"]

    def has_ended(self, milliseconds: int | None = 0) -> bool:
        poll = select.poll()
        poll.register(self._fd, select.POLLIN)
        return bool(poll.poll(milliseconds))

    def kill(self) -> None:
        linux.pidfd_send_signal(self._fd, signal.SIGKILL)

    def wait(self) -> None:
        with linux.closing(self._fd):
            self.has_ended(None)

    def prepare_next(self) -> None:
        with _lock, suppress(OSError):  # The next sandbox finds that out.
            if _template and not _template.spare:
                _template.spare = _template.order()


class _Template:
    def __init__(self, inherited: list[object]) -> None:
        self.inherited = inherited
        self.process = Keeper("namespaces", "template")
        self.spare: socket.socket | None = None

    def order(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs, suppress(ConnectionError):  # Then `ours` reads as closed.
            wire.send(self.process.channel, {}, [theirs.fileno()])
        return ours

    def take(self) -> Keeper:
        spare, self.spare = self.spare, None
        with suppress(EOFError):
            if keeper := spare and _Forked(spare):
                if not keeper.has_ended():  # What stopped it may be over by now.
                    return keeper
                keeper.wait()
                keeper.channel.close()
        return _Forked(self.order())

    def let_go(self) -> None:
        """Each of the two ends when its channel closes. Other keepers go on without a template."""
        for channel in filter(None, (self.spare, self.process.channel)):
            channel.close()


_lock = threading.Lock()
_template: _Template | None = None


def keeper() -> Keeper:
    global _template
    inherited = _inherited()
    with _lock:
        if _template and _template.inherited != inherited:
            _retire()
        _template = _template or _Template(inherited)
        try:
            return _template.take()
        except (EOFError, ValueError):  # It was killed, or is out of processes or descriptors.
            _retire()
    return Keeper("namespaces", "single")


def _retire() -> None:
    global _template
    old, _template = _template, None
    if old:
        old.process.channel.shutdown(socket.SHUT_RDWR)
        old.let_go()
        old.process.wait()


def _inherited() -> list[object]:
    """What a new child would have from this thread. A sandbox gets no right that we gave up."""
    me = "/proc/thread-self"
    status = [line for line in linux.read(f"{me}/status").splitlines() if line.startswith(_STATUS)]
    found: list[object] = [program.command(), status, os.stat("/")[1:3]]
    found += os.getpriority(os.PRIO_PROCESS, 0), os.sched_getscheduler(0)
    found += (linux.read(f"{me}/{name}") for name in _FILES)
    for name in _NAMESPACES:
        with suppress(OSError):  # A kernel need not have them all.
            found.append(os.readlink(f"{me}/ns/{name}"))
    return found


def _forget() -> None:
    """A child of the program may give up rights, so it keeps no way to the template."""
    global _lock, _template
    if _template:
        _template.let_go()
    _lock, _template = threading.Lock(), None


atexit.register(_retire)
os.register_at_fork(after_in_child=_forget)
