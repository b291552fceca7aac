"""Per-process limits, set in init so that every command inherits them."""

import os
import resource

_KINDS = {"open_files": resource.RLIMIT_NOFILE, "pids": resource.RLIMIT_NPROC}


def apply_rlimits(rlimits: dict[str, int]) -> None:
    """Apply `Caps.rlimits`. Call it inside the user namespace, whose tasks RLIMIT_NPROC counts."""
    for name, value in rlimits.items():
        _lower(_KINDS[name], value)
    # A piped core_pattern starts a helper as the host's root, on bytes that the command chose.
    # The kernel ignores a limit of 0 for those, and reads 1 as "never".
    _lower(resource.RLIMIT_CORE, 1)


def _lower(kind: int, value: int) -> None:
    hard = resource.getrlimit(kind)[1]
    if hard != resource.RLIM_INFINITY:
        value = min(value, hard)
    resource.setrlimit(kind, (value, value))


def scratch_is_full(path: str = "/tmp") -> bool:
    """Whether the scratch mount at `path` has run out of space or of inodes."""
    try:
        status = os.statvfs(path)
    except OSError:
        return False
    return bool(status.f_blocks and not status.f_bavail or status.f_files and not status.f_favail)
