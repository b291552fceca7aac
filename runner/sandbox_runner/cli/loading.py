"""Read the policy for `sandbox-run`, in a child, while the parent imports the supervisor.

YAML and pydantic take longer to import than all that the supervisor needs. This way they use
another core, and their memory is given back before the command starts.
"""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from sandbox_policy.errors import PolicyError

if TYPE_CHECKING:
    from sandbox_policy.sealed import Policy

_SMALL = 1 << 17  # Past this size, parsing the rules a second time costs more than is saved.


def start_loading(args: argparse.Namespace) -> Callable[[], Policy] | None:
    """Return a function that waits for the policy. Call this while there is only one thread.

    With no --policy, that becomes the working directory's saved policy, if it has one.
    """
    if not args.policy:
        from sandbox_runner.cli import saved  # noqa: PLC0415

        try:
            args.policy = saved.find()
        except PolicyError as error:
            return partial(_refuse, error)  # Reported as a fault in a policy is, in a result file.
    return _start(args.policy) if args.policy else None


def _refuse(error: PolicyError) -> Policy:
    raise error


def _start(path: str) -> Callable[[], Policy]:
    # Only a regular file can be read again to report an error.
    if not os.path.isfile(path) or os.path.getsize(path) > _SMALL:
        return lambda: _load(path)
    try:
        reader, writer = os.pipe()
        pid = os.fork()
    except OSError:  # Out of processes. Building the sandbox will say so, with a result file.
        return lambda: _load(path)
    if pid == 0:
        try:
            from sandbox_policy.sealed import to_json  # noqa: PLC0415

            os.close(reader)
            with open(writer, "wb", closefd=False) as pipe:
                pipe.write(to_json(_load(path)).encode())
            os._exit(0)
        finally:
            os._exit(1)
    os.close(writer)
    return lambda: _receive(path, reader, pid)


def _receive(path: str, reader: int, pid: int) -> Policy:
    # Needed next, and there is nothing else to do yet.
    import sandbox_runner.runtimes.namespaces.network  # noqa: F401, PLC0415
    from sandbox_policy.sealed import from_json  # noqa: PLC0415

    with open(reader, "rb") as pipe:
        text = pipe.read()
    if os.waitpid(pid, 0)[1]:
        return _load(path)  # To raise the same error here.
    return from_json(text)._replace(source=os.path.abspath(path))


def _load(path: str) -> Policy:
    from sandbox_policy.builtin import working_directory  # noqa: PLC0415
    from sandbox_policy.load.loader import load_policy  # noqa: PLC0415
    from sandbox_policy.load.project import Worktree  # noqa: PLC0415
    from sandbox_runner.cli.worktree import believed  # noqa: PLC0415

    found = believed(working_directory(None))
    return load_policy(path, worktree=found and Worktree(*found))
