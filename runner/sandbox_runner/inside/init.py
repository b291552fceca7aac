"""Init: a small server that starts commands, reaps them, and kills daemons.

It runs under the same controls as the commands. It is not dumpable, so they cannot read its memory
or take its descriptors, and as pid 1 it gets no signal from them that it has not asked for. It
returns when the supervisor hangs up, and any failure ends the sandbox.

The supervisor sends    and init answers, with the same `id`
  checklist               reply (results)
  spawn                   started (with the pty's master, if any), stopped, exit (status or errno)
  dial                    reply (with a socket, if something listens on that port)
  signal, resize          nothing
Unasked, init sends `event` for each daemon that it kills.

A message that carries descriptors says in `fds` how its receiver uses each ("r", "w" or "rw"), so
a bridge can carry them over a plain byte stream without knowing what the message means.
"""

import errno
import os
import select
import signal
import socket
import sys
import time
import warnings  # noqa: F401  (C code imports it on demand, when nothing can be imported.)
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from sandbox_gateway.link import wire
from sandbox_runner.inside import daemons, oom, spawn
from sandbox_runner.inside.probes import run_checklist
from sandbox_runner.inside.rlimits import scratch_is_full

if TYPE_CHECKING:
    from sandbox_runner.inside.messages import Checklist, Dial, Resize, Signal, Spawn


def _do_job(message: "Spawn") -> None:
    from sandbox_runner.inside import transfer  # noqa: PLC0415  (Loaded before init began.)

    transfer.JOBS[message["job"]](message["path"])


def _start(message: "Spawn", stdio: list[int], terminal: int | None) -> int:
    if "job" in message:
        return spawn.fork(partial(_do_job, message), stdio)
    if terminal is not None:
        if not (apart := message.get("apart", False)):
            spawn.take_terminal(terminal)
        return spawn.start_on_terminal(message["argv"], message["env"], stdio, terminal, apart)
    return spawn.start(message["argv"], message["env"], stdio)


class Server:
    def __init__(self, channel: socket.socket, allowed_daemons: Iterable[str] | None = ()) -> None:
        """With None for `allowed_daemons`, every program may detach."""
        self._channel, self._watch = channel, daemons.Watch(allowed_daemons or ())
        self._scans = allowed_daemons is not None
        self._running: dict[int, int] = {}  # A request's id, by pid.
        self._ptys: dict[int | None, tuple[int, int]] = {}  # By a request's id. None is init's.
        self._next_scan: float | None = None  # None while init has no child, and can sleep.

    def serve(self) -> None:
        """Call this with every control in place, in the process that orphans fall to."""
        # From here on the files are the command's, so nothing more may be imported from them.
        sys.path.clear()
        sys.meta_path.clear()
        with suppress(ConnectionError, EOFError):
            self._run()

    def _run(self) -> None:
        woken, waker = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        while True:
            pause = None if self._next_scan is None else max(0, self._next_scan - time.monotonic())
            readable = select.select([self._channel.fileno(), woken], [], [], pause)[0]
            if woken in readable:
                os.read(woken, 1 << 16)
                self._reap()
            if self._channel.fileno() in readable:
                message, fds = wire.receive(self._channel)
                getattr(self, f"on_{message['op']}")(message, fds)
                for fd in fds:
                    os.close(fd)
            if self._next_scan is not None and time.monotonic() >= self._next_scan:
                self._next_scan = time.monotonic() + daemons.INTERVAL
                for event in self._watch.scan():
                    wire.send(self._channel, {"op": "event", "event": event})

    def on_checklist(self, message: "Checklist", fds: list[int]) -> None:
        # A watch of its own: the policy's exceptions are not what is being tested.
        results = run_checklist(message["targets"], daemons.Watch().scan)
        wire.send(self._channel, {"op": "reply", "id": message["id"], "results": results})

    def on_spawn(self, message: "Spawn", fds: list[int]) -> None:
        number, stage, given = message["id"], "setup", iter(list(fds))
        try:
            opened = {}
            if "null" in message["stdio"]:
                opened["null"] = os.open(os.devnull, os.O_RDWR)
                fds.append(opened["null"])
            if "pty" in message["stdio"]:
                # Init keeps the slave open, or the master would read as hung up between jobs.
                master, opened["pty"] = pty = spawn.open_terminal(**message["terminal"])
                self._ptys[number if message.get("apart") else None] = pty
                started = {"op": "started", "id": number, "fds": ["rw"]}
                wire.send(self._channel, started, [master])
            stdio = [next(given) if kind == "fd" else opened[kind] for kind in message["stdio"]]
            stage = "cwd"
            os.chdir(message["cwd"])
            stage = "exec"
            with oom.expendable():
                pid = _start(message, stdio, opened.get("pty"))
        except (OSError, ValueError) as error:
            code = getattr(error, "errno", None) or errno.EINVAL
            self._exited(number, errno=code, stage=stage)
            return
        self._running[pid] = number
        if self._scans:
            self._watch.started(pid)
            self._next_scan = self._next_scan or time.monotonic() + daemons.INTERVAL

    def _reap(self) -> None:
        while True:
            try:
                pid, status, used = os.wait4(-1, os.WNOHANG | os.WUNTRACED)
            except ChildProcessError:
                self._next_scan = None
                return
            if pid == 0:
                return
            if pid not in self._running:
                continue
            if os.WIFSTOPPED(status):
                wire.send(self._channel, {"op": "stopped", "id": self._running[pid]})
                continue
            status = os.waitstatus_to_exitcode(status)
            cost = {"cpu": used.ru_utime + used.ru_stime, "peak_kib": used.ru_maxrss}
            self._exited(
                self._running.pop(pid), status=status, scratch_full=scratch_is_full(), **cost
            )

    def _exited(self, number: int, **how: object) -> None:
        wire.send(self._channel, {"op": "exit", "id": number, **how})
        for fd in self._ptys.pop(number, ()):
            os.close(fd)

    def on_signal(self, message: "Signal", fds: list[int]) -> None:
        pid = next((pid for pid, number in self._running.items() if number == message["id"]), 0)
        with suppress(ProcessLookupError):
            if pid and message["whom"] == "tree":
                spawn.kill_tree(pid)
            elif pid and message["whom"] == "group":
                os.killpg(os.getpgid(pid), message["signal"])
            elif pid:
                os.kill(pid, message["signal"])

    def on_resize(self, message: "Resize", fds: list[int]) -> None:
        if pty := self._ptys.get(message.get("id")):
            spawn.resize(pty[0], message["size"])

    def on_dial(self, message: "Dial", fds: list[int]) -> None:
        reply = {"op": "reply", "id": message["id"]}
        # Node and others bind "localhost" to ::1 alone.
        for family, host in ((socket.AF_INET, b"127.0.0.1"), (socket.AF_INET6, b"::1")):
            with suppress(OSError), socket.socket(family) as sock:
                # On loopback a refusal is known at once, so init need never wait.
                sock.setblocking(False)
                if sock.connect_ex((host, message["port"])) not in (0, errno.EINPROGRESS):
                    continue
                if not sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    wire.send(self._channel, {**reply, "fds": ["rw"]}, [sock.fileno()])
                    return
        wire.send(self._channel, reply)
