"""The policy of a run that names none: system programs, the working directory, no network."""

import os

from sandbox_policy.errors import PolicyError
from sandbox_policy.paths import sealed_entry, within
from sandbox_policy.sealed import Filesystem, Policy, Process, seal

SYSTEM_PATHS = ("/usr",)
_TERMINAL_VARIABLES = ("COLORTERM", "LANG", "LC_ALL", "NO_COLOR", "TERM", "TZ")


def builtin_policy(workdir: str | None = None) -> Policy:
    workdir = working_directory(workdir)
    home = os.path.realpath(os.path.expanduser("~"))
    if within(home, workdir):
        raise PolicyError(
            f"the built-in policy would make {workdir} writable, and your home directory with it",
            "change to a project's directory, or name a policy with --policy",
        )
    filesystem = Filesystem(read=SYSTEM_PATHS, write=(sealed_entry(workdir, workdir),))
    return seal(Policy(workdir, filesystem=filesystem, process=Process(env=_TERMINAL_VARIABLES)))


def working_directory(workdir: str | os.PathLike[str] | None) -> str:
    """The real path that a policy's relative paths start at."""
    try:
        return os.path.realpath(os.getcwd() if workdir is None else workdir)
    except FileNotFoundError:
        raise PolicyError("the working directory is gone", "change to one that exists") from None
