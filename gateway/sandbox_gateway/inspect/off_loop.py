"""Slow work on a body, kept off the event loop that sandboxes share.

A thread is not enough for a large body: one call into the JSON parser, a regular expression or
the collector holds the GIL for as long as it takes, and cannot be stopped when the client leaves.
"""

import asyncio
import contextlib
import pickle
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextvars import ContextVar
from typing import Any, TypeVar

from sandbox_gateway.http.messages import Refusal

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
    started: Future[subprocess.Popen[bytes]] = Future()
    try:
        result: _Result = await in_thread(_in_process, started, (work, values))
    finally:
        started.add_done_callback(lambda child: child.result().kill())
    return result


def _in_process(started: Future[subprocess.Popen[bytes]], job: object) -> Any:
    """Runs on the sandbox's thread, so that a sandbox has one such process at a time."""
    argv, pipe = [sys.executable, "-I", "-m", __name__], subprocess.PIPE
    with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
        # In a session of its own, Ctrl-C at the terminal is the command's alone.
        with subprocess.Popen(argv, stdin=pipe, stdout=pipe, start_new_session=True) as child:
            started.set_result(child)
            assert child.stdin and child.stdout
            pickle.dump(job, child.stdin)
            child.stdin.close()
            result, refusal = pickle.load(child.stdout)
        if refusal:
            raise Refusal(**refusal)
        return result
    raise Refusal("the process that reads large bodies failed", 503, violation=False)


def _main() -> None:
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
