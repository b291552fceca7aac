"""The template: a keeper that has only imported, and forks one for each sandbox of a program.

It starts with no variables, and is sent nothing but sockets to hand on. So it never holds a policy
or a key, and nothing of one sandbox is there for the next. `forked.py` is the other end.
"""

import os
import select
import signal
import socket
from contextlib import suppress

from sandbox_gateway.link import wire
from sandbox_runner import linux


def serve(orders: socket.socket, owner_fd: int) -> None:
    """Return only in a new keeper, where `orders` has become that keeper's own channel."""
    linux.prctl(linux.PR_SET_NAME, "sandbox-templ")
    signal.signal(signal.SIGCHLD, _reap)
    while owner_fd not in select.select([orders.fileno(), owner_fd], [], [])[0]:
        with socket.socket(fileno=wire.receive(orders)[1][0]) as channel:
            try:
                pid = os.fork()
            except OSError:  # The supervisor finds the channel closed.
                continue
            if pid == 0:
                os.dup2(channel.fileno(), orders.fileno(), inheritable=False)
                break
    else:
        raise EOFError
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setsid()
    with linux.closing(linux.pidfd_open(os.getpid())) as own:
        wire.send(orders, {"pid": os.getpid()}, [own])


def _reap(*_: object) -> None:
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
