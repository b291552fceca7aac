"""Read the policy for `sandbox-run`: as `seals` kept it, or in a child while the parent imports.

YAML and pydantic take longer to import than all that the supervisor needs. This way they use
another core, and their memory is given back before the command starts.
"""

import argparse
import os
from collections.abc import Callable
from functools import partial

from sandbox_policy.errors import PolicyError
from sandbox_policy.sealed import Policy, from_json, to_json
from sandbox_runner.cli.seals import Source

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
    try:
        source = Source(path)
    except PolicyError as error:
        return partial(_refuse, error)
    if kept := source.kept():
        return lambda: kept
    if len(source.text) > _SMALL:
        return source.seal
    try:
        reader, writer = os.pipe()
        pid = os.fork()
    except OSError:  # Out of processes. Building the sandbox will say so, with a result file.
        return source.seal
    if pid == 0:
        try:
            os.close(reader)
            policy = source.seal()
            with open(writer, "wb", closefd=False) as pipe:
                pipe.write(to_json(policy).encode())
            os._exit(bool(policy.bases))  # The seal leaves them out, and the run must judge them.
        finally:
            os._exit(1)
    os.close(writer)
    return partial(_receive, source, reader, pid)


def _receive(source: Source, reader: int, pid: int) -> Policy:
    with open(reader, "rb") as pipe:
        text = pipe.read()
    if os.waitpid(pid, 0)[1]:
        return source.seal()  # To raise the same error here, or to learn its bases.
    return from_json(text)._replace(source=os.path.abspath(source.path))
