"""Names that must not appear in a repository, as each would swap git's settings or hooks.

No mount can guard a name that does not exist, and we put no placeholder there. So one that appears
is renamed, which leaves it harmless and whole.
"""

import contextlib
import os
import re
import stat
from collections.abc import Container, Iterable, Iterator

from sandbox_policy.paths import ancestors
from sandbox_runner import linux
from sandbox_runner.host import git, paths
from sandbox_runner.host.trusted import Survey
from sandbox_runner.inside.mounts import open_path

WHY = "would give the host's git other settings or hooks"
_DIRECTORY = os.O_PATH | os.O_DIRECTORY


def names(survey: Survey) -> Iterator[str]:
    """Those that git would heed, whether they exist or not."""
    for directory in survey.git_directories:
        common = git.common_directory(directory)
        if not os.path.lexists(f"{directory}/HEAD"):
            continue
        if common == directory:
            yield from (f"{directory}/{name}" for name in ("commondir", "config", "hooks"))
        if re.search(rb"(?i)worktreeconfig", paths.read(f"{common}/config", git.MOST_CONFIG)):
            yield f"{directory}/config.worktree"
    # With .git spoilt, git would take the work tree itself for its directory.
    yield from (f"{tree}/HEAD" for tree in survey.work_trees)


def disarm(reserved: Iterable[str], seen: Container[str] = ()) -> list[str]:
    """Rename those that exist. Return a sentence for each, and for each that was only `seen`."""
    lines = []
    for path in sorted(reserved):
        directory, name = os.path.split(path)
        if not os.access(directory, os.X_OK):
            for above in reversed(list(ancestors(path))):
                unlock(above, stat.S_IXUSR)
        beside = (os.path.lexists(f"{directory}/{other}") for other in ("commondir", "refs"))
        if name == "HEAD" and not any(beside):
            continue  # An ordinary file.
        if paths.status(path):
            lines.append(f"{path} appeared and {WHY}, {rename(directory, name)}")
        elif path in seen:
            lines.append(f"{path} appeared for a moment, and {WHY}")
    return lines


def rename(directory: str, name: str) -> str:
    new = f"{name}.untrusted-{os.urandom(4).hex()}"
    unlock(directory, stat.S_IWUSR)
    try:
        with linux.closing(open_path(directory, _DIRECTORY)) as parent:
            os.rename(name, new, src_dir_fd=parent, dst_dir_fd=parent)
    except OSError as error:
        return f"so see that it is gone: it could not be renamed ({error.strerror})"
    return f"so it is now named {new}"


def unlock(directory: str, right: int) -> None:
    """The command can take the owner's rights away, to keep us from its file."""
    with contextlib.suppress(OSError), linux.closing(open_path(directory, _DIRECTORY)) as fd:
        if not (mode := os.fstat(fd).st_mode) & right:
            os.chmod(f"/proc/self/fd/{fd}", stat.S_IMODE(mode) | right)
