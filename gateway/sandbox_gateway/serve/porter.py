"""The porter: a worker's child that stays outside its confinement, and reads no sandbox's bytes.

It is forked with the sealed policy's keys in hand, and takes the worker for hostile.
"""

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Callable

from sandbox_gateway.inspect import off_loop, porter
from sandbox_gateway.inspect.keys import Key, Keys
from sandbox_gateway.link import kernel, wire
from sandbox_policy.errors import PolicyError
from sandbox_policy.sealed import Policy

_CLOSE_RANGE = 436


def start(policy: Policy) -> Callable[[], None]:
    """Call it with no thread running. The result ends the porter, as the caller's end does."""
    ours, theirs = socket.socketpair()
    if (pid := os.fork()) == 0:
        try:
            _detach(theirs.fileno())
            _serve(socket.socket(fileno=0), list(Keys(policy)))
        finally:
            os._exit(0)
    theirs.close()
    porter.current = porter.Porter(ours)

    def end() -> None:
        ours.close()
        with contextlib.suppress(OSError):
            os.waitpid(pid, 0)

    return end


def _detach(fd: int) -> None:
    """Keep none of the worker's listeners or logs, and leave signals to the worker."""
    os.setsid()
    os.dup2(fd, 0)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    try:
        kernel.syscall(_CLOSE_RANGE, 3, 0xFFFFFFFF, 0)
    except OSError:  # Before Linux 5.9.
        os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def _serve(sock: socket.socket, keys: list[Key]) -> None:
    """Any order that no honest worker gives ends the porter."""
    while True:
        order, fds = wire.receive(sock)
        line, *more = (socket.socket(fileno=fd) for fd in fds)
        if order["op"] == "key":
            threading.Thread(target=_read, args=(line, keys[order["index"]])).start()
        elif order["op"] == "check":
            threading.Thread(target=_check, args=(line, *more)).start()
        else:
            for key in keys:
                key.narrow(order["writable"])
            line.close()


def _read(line: socket.socket, key: Key) -> None:
    try:
        answer = {"value": key.fetch().hex()}
    except PolicyError as error:
        answer = {"cause": error.cause, "fix": error.fix}
    with line, contextlib.suppress(OSError):
        wire.send(line, answer)


def _check(line: socket.socket, stream: socket.socket) -> None:
    with line, contextlib.suppress(OSError):
        with stream:
            child = off_loop.Checker(stream)
        with contextlib.closing(child):
            line.recv(1)
