"""Call a function with the rights of a user namespace, over files that its users own."""

import json
import os
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from sandbox_runner import linux
from sandbox_runner.errors import SandboxError


def call(namespace: int, job: Callable[[], Any], fds: Sequence[int] = ()) -> Any:
    """`job` runs in a child, which keeps only `fds`. Its result comes back as JSON."""
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:  # Only a process with one thread can join a namespace.
        try:
            with open(writer, "w") as out:
                json.dump(_attempt(namespace, job, [writer, *fds]), out)
        finally:
            os._exit(0)
    os.close(writer)
    try:
        with open(reader) as answer:
            done = json.load(answer)
    except ValueError:
        raise SandboxError("the process that reads a sandbox's files has died") from None
    except BaseException:
        os.kill(child, signal.SIGKILL)
        raise
    finally:
        with suppress(ChildProcessError):
            os.waitpid(child, 0)
    if "errno" in done:
        raise OSError(*done["errno"])
    if "cause" in done:
        raise SandboxError(done["cause"], done["fix"])
    return done["result"]


def _attempt(namespace: int, job: Callable[[], Any], keep: list[int]) -> dict[str, Any]:
    try:
        linux.call("setns", namespace, linux.CLONE_NEWUSER)
        linux.prctl(linux.PR_SET_PDEATHSIG, signal.SIGKILL)
        # Other sandboxes wait for the ends of their pipes.
        for low, high in zip([2, *sorted(keep)], [*sorted(keep), 1 << 31], strict=True):
            linux.close_range(low + 1, high - 1)
        return {"result": job()}
    except OSError as error:
        return {"errno": [error.errno, error.strerror, error.filename]}
    except SandboxError as error:
        return {"cause": error.cause, "fix": error.fix}
