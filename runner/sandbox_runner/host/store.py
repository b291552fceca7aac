"""What is kept in the state directory: each kind in a directory of its own."""

import hashlib
import os
import re

from sandbox_runner.errors import SandboxError
from sandbox_runner.host import rundir

LAYERS = "layers-v1"  # Whatever is here goes when its last user does.
WORKSPACES = "workspaces-v1"  # Whatever is here stays until the user applies or drops it.


def directory(*names: str) -> str:
    """A directory of the state directory, made if need be. Its name carries its version."""
    path = rundir.state_directory()
    try:
        os.makedirs(path, 0o700, exist_ok=True)
        path = os.path.realpath(path)
        for name in names:
            path = os.path.join(path, name)
            os.makedirs(path, 0o700, exist_ok=True)
    except OSError as error:
        raise SandboxError(
            f"cannot make {path}: {error.strerror}", "set XDG_STATE_HOME to a directory of yours"
        ) from None
    return path


def names(kind: str) -> list[str]:
    """What one of those directories holds. This makes none."""
    try:
        return os.listdir(os.path.join(rundir.state_directory(), kind))
    except OSError:
        return []


def new_layers() -> rundir.Lease:
    """A directory for layers, which lasts for as long as something uses it."""
    return rundir.Lease(os.path.join(directory(LAYERS), os.urandom(8).hex()))


def persistent_home(name: str, workdir: str) -> str:
    """One for each project and name, so that no project's command reaches another's."""
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise SandboxError(f"filesystem.home is {name!r}", "use a plain name, such as `dev`")
    digest = hashlib.sha256(os.fsencode(workdir)).hexdigest()[:16]
    return directory("homes-v1", f"{os.path.basename(workdir)[:40]}-{digest}", name)
