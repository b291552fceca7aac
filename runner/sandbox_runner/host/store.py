"""What is kept in the state directory: each kind in a directory of its own."""

import hashlib
import os

from sandbox_runner.errors import SandboxError
from sandbox_runner.host import rundir

LAYERS = "layers-v1"  # Whatever is here goes when its last user does.
WORKSPACES = "workspaces-v1"  # Whatever is here stays until the user applies or drops it.
HOMES, IMAGES = "homes-v1", "images-v1"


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


def control_address(sandbox: str) -> str:
    """The abstract socket of `run.control`. Runs with another state directory are not listed."""
    state = hashlib.sha256(os.fsencode(os.path.realpath(rundir.state_directory()))).hexdigest()
    return f"\0sandbox-gateway-run-v1/{os.geteuid()}/{state[:16]}/{sandbox}"
