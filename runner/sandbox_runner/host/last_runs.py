"""The latest runs that were refused something, as `sandbox-gateway widen` needs them."""

import contextlib
import json
import os
import sys
from typing import NamedTuple

from sandbox_policy.sealed import Policy, to_json
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import store

_RUNS = "refused-v1"
_KEPT = 50


class Run(NamedTuple):
    sandbox: str
    folder: str
    arguments: list[str]
    source: str | None  # The policy's file.
    sealed: str
    log: str


def record(sandbox: str, policy: Policy, log: str) -> str | None:
    """Return the id if it is recorded. An account with no state directory does without."""
    if not os.path.isfile(log):
        return None
    try:
        run = Run(sandbox, os.getcwd(), sys.argv[1:], policy.source, to_json(policy), log)
        with open(os.open(path_of(sandbox), os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
            json.dump(run._asdict(), file)
    except (OSError, SandboxError):
        return None
    for name in _newest_first()[_KEPT:]:
        with contextlib.suppress(OSError):
            os.unlink(name)
    return sandbox


def find(folder: str, sandbox: str = "") -> Run | None:
    """The newest of a folder whose id starts so."""
    for name in _newest_first():
        with contextlib.suppress(FileNotFoundError, TypeError, ValueError), open(name) as file:
            run = Run(**json.load(file))  # One that is torn, or being written, is passed over.
            if run.folder == folder and run.sandbox.startswith(sandbox):
                return run
    return None


def path_of(sandbox: str, suffix: str = "json") -> str:
    return os.path.join(store.directory(_RUNS), f"{sandbox}.{suffix}")


def _newest_first() -> list[str]:
    times = {}
    for name in store.names(_RUNS):
        with contextlib.suppress(FileNotFoundError):
            path = os.path.join(store.directory(_RUNS), name)
            times[path] = os.stat(path).st_mtime_ns
    return sorted(times, key=times.__getitem__, reverse=True)
