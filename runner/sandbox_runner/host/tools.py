"""Run one of the host's own programs. PATH is not asked: it may lead into a workspace."""

import os
import subprocess
from collections.abc import Mapping, Sequence

from sandbox_runner.errors import SandboxError

SYSTEM_PATH = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")


def find(name: str, directories: Sequence[str] = SYSTEM_PATH) -> str | None:
    for directory in directories:
        path = os.path.join(directory, name)
        if os.path.isabs(path) and os.path.isfile(path) and os.access(path, os.X_OK):
            return path
    return None


def run(
    argv: Sequence[str],
    purpose: str,
    *,
    fine: Sequence[int] = (0,),
    cwd: str = "/",
    env: Mapping[str, str] | None = None,
    data: bytes = b"",
    fds: Sequence[int] = (),
    seconds: float | None = None,
) -> bytes:
    """Return the program's output. `purpose` completes "cannot ..." if it fails."""
    program = find(argv[0])
    if program is None:
        raise SandboxError(f"cannot {purpose}: {argv[0]} is not installed", f"install {argv[0]}")
    try:
        done = subprocess.run(
            [program, *argv[1:]],
            input=data,
            capture_output=True,
            cwd=cwd,
            env={"PATH": ":".join(SYSTEM_PATH), "LC_ALL": "C", **(env or {})},
            pass_fds=fds,
            timeout=seconds,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SandboxError(f"cannot {purpose}: {error}") from None
    if done.returncode not in fine:
        said = os.fsdecode(done.stderr).strip().rpartition("\n")[2][:400]
        raise SandboxError(f"cannot {purpose}: {argv[0]} said: {said}")
    return done.stdout
