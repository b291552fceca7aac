"""Runs a key's command on the host, out of reach of whatever a sandbox can write."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from string import Template

from sandbox_policy.errors import PolicyError
from sandbox_policy.paths import Pattern

_COMMAND_SECONDS = 60.0
_ABSOLUTE = re.compile(r"""(?<![\w/:.~}])/[^\s'";|&)]+""")


def without(path: str, writable: Sequence[str]) -> str:
    """A PATH less its relative and writable folders."""
    folders = (part for part in path.split(":") if part.startswith("/"))
    return ":".join(part for part in folders if not within(part, writable)) or os.devnull


def check(command: tuple[str, ...], environ: Mapping[str, str], writable: Sequence[str]) -> None:
    program = os.path.join("/", command[0]) if "/" in command[0] else command[0]
    text = re.sub(r"(?<![\w/])~(?=/)", "$HOME", " ".join(command))
    # As a shell would, for `sh -c`.
    named = _ABSOLUTE.findall(Template(text).safe_substitute(environ))
    for path in filter(None, (shutil.which(program, path=environ["PATH"]), *named)):
        if within(path, writable):
            raise PolicyError(
                f"the key command uses {path}, which the sandbox can write",
                "move it out of `filesystem.write`",
            )


def run(command: tuple[str, ...], environ: Mapping[str, str], writable: Sequence[str]) -> bytes:
    fix = "run it by hand to see why: it must print the key without asking anything"
    environ = {**environ, "PATH": without(environ["PATH"], writable)}
    check(command, environ, writable)
    try:
        child = subprocess.Popen(
            command,
            cwd="/",
            env=environ,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # It could quote the key.
            start_new_session=True,
        )
    except OSError as error:
        raise PolicyError(
            f"the key command `{command[0]}` cannot start ({error.strerror})", fix
        ) from None
    with child:
        try:
            output, _ = child.communicate(timeout=_COMMAND_SECONDS)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            raise PolicyError(
                f"the key command `{command[0]}` ran for over {_COMMAND_SECONDS:.0f} s", fix
            ) from None
    if child.returncode:
        raise PolicyError(f"the key command `{command[0]}` exited with {child.returncode}", fix)
    return output


def within(path: str, granted: Sequence[str]) -> bool:
    """Whether `path`, or any link on the way to what it names, lies under a grant."""
    grants = [(grant, os.path.realpath(grant.base)) for grant in map(Pattern, granted)]
    steps = [PurePath(path), *PurePath(path).parents]
    for _ in range(40):  # The kernel's own limit on links.
        real = [PurePath(os.path.realpath(step.parent), step.name) for step in steps]
        if any(g.covers(p) or g.covers(p, base) for p in map(str, real) for g, base in grants):
            return True
        targets = [step.parent / os.readlink(step) for step in real if os.path.islink(step)]
        if not targets:
            return False
        steps = [step for target in targets for step in (target, *target.parents)]
    return True
