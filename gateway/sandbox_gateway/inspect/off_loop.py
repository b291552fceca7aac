"""Slow work on a body, kept off the event loop that sandboxes share.

A thread is not enough for a large body: one call into the JSON parser, a regular expression or
the collector holds the GIL for as long as it takes, and cannot be stopped when the client leaves.
"""

import asyncio
import contextlib
import os
import pickle
import socket
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import Executor
from contextvars import ContextVar
from typing import Any, TypeVar

from sandbox_gateway.http.messages import Refusal
from sandbox_gateway.inspect import porter
from sandbox_gateway.proxy.box import confine

_ON_LOOP, _IN_THREAD = 32 << 10, 1 << 20  # Bytes of JSON.

# Set for the task that admits a request. In a common pool, one sandbox could take every thread.
thread: ContextVar[Executor | None] = ContextVar("thread", default=None)

_Result = TypeVar("_Result")


async def in_thread(work: Callable[..., _Result], *values: Any) -> _Result:
    return await asyncio.get_running_loop().run_in_executor(thread.get(), work, *values)


async def by_size(size: int, work: Callable[..., _Result], *values: Any) -> _Result:
    """`work` may run in another process, so it must change nothing, and return little to read."""
    if size <= _ON_LOOP:
        return work(*values)
    if size <= _IN_THREAD:
        return await in_thread(work, *values)
    ours, theirs = socket.socketpair()
    try:
        result: _Result = await in_thread(_in_process, ours, theirs, (work, values))
    finally:
        with contextlib.suppress(OSError):  # If the client has left, this wakes the thread.
            ours.shutdown(socket.SHUT_RDWR)
    return result


def _in_process(ours: socket.socket, theirs: socket.socket, job: object) -> Any:
    """Runs on the sandbox's thread, so that a sandbox has one such process at a time."""
    start = porter.current.start_checker if porter.current else Checker
    with ours, contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
        with theirs:
            checker = start(theirs)
        with contextlib.closing(checker), ours.makefile("rwb") as stream:
            pickle.dump(job, stream)
            stream.flush()
            result, refusal = pickle.load(stream)
        if refusal:
            raise Refusal(**refusal)
        return result
    raise Refusal("the process that reads large bodies failed", 503, violation=False)


class Checker:
    """The process. It takes one job from `stream`, and answers there."""

    def __init__(self, stream: socket.socket) -> None:
        argv, fd = [sys.executable, "-I", "-m", __name__], stream.fileno()
        # In a session of its own, Ctrl-C at the terminal is the command's alone.
        self._child = subprocess.Popen(
            argv, stdin=fd, stdout=fd, env=_env(), start_new_session=True
        )

    def close(self) -> None:
        self._child.kill()
        self._child.wait()


def _env() -> dict[str, str]:
    """What Python needs to start, and so no key."""
    return {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"}


def _main() -> None:
    confine()
    work, values = pickle.load(sys.stdin.buffer)
    answer: tuple[object, object]
    try:
        answer = work(*values), None
    except Refusal as refusal:  # A compiled exception would be pickled without its fields.
        names = "reason", "status", "body", "headers", "violation", "event"
        answer = None, {name: getattr(refusal, name) for name in names}
    pickle.dump(answer, sys.stdout.buffer)


if __name__ == "__main__":
    _main()
