"""Runs a key's command on the host, out of reach of whatever a sandbox can write."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import PurePath

from sandbox_policy.errors import PolicyError

_COMMAND_SECONDS = 60.0
_ABSOLUTE = re.compile(r"""(?<![\w/:.~}])/[^\s'";|&)]+""")


def run(command: tuple[str, ...], environ: Mapping[str, str], writable: Sequence[str]) -> bytes:
    fix = "run it by hand to see why: it must print the key without asking anything"
    folders = environ.get("PATH", os.defpath).split(":")
    path = [part for part in folders if part.startswith("/") and not _within(part, writable)]
    program = shutil.which(
        os.path.join("/", command[0]) if "/" in command[0] else command[0], path=":".join(path)
    )
    for named in filter(None, (program, *_ABSOLUTE.findall(" ".join(command)))):
        if _within(named, writable):
            raise PolicyError(
                f"the key command uses {named}, which the sandbox can write",
                "move it out of `filesystem.write`",
            )
    try:
        child = subprocess.Popen(
            command,
            cwd="/",
            env={**environ, "PATH": ":".join(path)},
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


def _within(path: str, writable: Sequence[str]) -> bool:
    """Whether `path`, or any link on the way to what it names, lies under a writable grant."""
    grants = {form for grant in writable for form in (grant, os.path.realpath(grant))}
    steps = [PurePath(path), *PurePath(path).parents]
    for _ in range(40):  # The kernel's own limit on links.
        real = [PurePath(os.path.realpath(step.parent), step.name) for step in steps]
        places = {str(place) for step in real for place in (step, *step.parents)}
        if any(place == grant or fnmatchcase(place, grant) for place in places for grant in grants):
            return True
        targets = [step.parent / os.readlink(step) for step in real if os.path.islink(step)]
        if not targets:
            return False
        steps = [step for target in targets for step in (target, *target.parents)]
    return True
