"""Names that must not appear in a repository, as each would swap git's settings or hooks.

No mount can guard a name that does not exist, and we put no placeholder there. So one that appears
is renamed, which leaves it harmless and whole.
"""

import os
import re
import stat
from collections.abc import Iterable, Iterator

from sandbox_runner.filesystem import git, paths
from sandbox_runner.filesystem.mounts import open_path
from sandbox_runner.filesystem.trusted import Survey

WHY = "would give the host's git other settings or hooks"


def names(survey: Survey) -> Iterator[str]:
    """Those that git would heed, whether they exist or not."""
    for directory in survey.git_directories:
        common = git.common_directory(directory)
        if not os.path.lexists(f"{directory}/HEAD"):
            continue
        if common == directory:
            yield from (f"{directory}/{name}" for name in ("commondir", "config", "hooks"))
        if re.search(rb"(?i)worktreeconfig", paths.read(f"{common}/config")):
            yield f"{directory}/config.worktree"
    # With .git spoilt, git would take the work tree itself for its directory.
    yield from (f"{tree}/HEAD" for tree in survey.work_trees)


def set_aside(reserved: Iterable[str]) -> list[str]:
    """Rename those that exist, and return a sentence for each."""
    lines = []
    for path in sorted(filter(_is_heeded, reserved)):
        new = f"{os.path.basename(path)}.untrusted-{os.urandom(4).hex()}"
        try:
            _rename(path, new)
            lines.append(f"{path} appeared and {WHY}, so it is now named {new}")
        except FileNotFoundError:
            lines.append(f"{path} appeared for a moment, and {WHY}")
        except OSError as error:
            lines.append(f"{path} {WHY}: remove it (renaming it failed: {error.strerror})")
    return lines


def _is_heeded(path: str) -> bool:
    directory, name = os.path.split(path)
    if name == "HEAD" and not any(
        os.path.lexists(f"{directory}/{n}") for n in ("commondir", "refs")
    ):
        return False
    return paths.status(path) is not None


def _rename(path: str, new: str) -> None:
    parent = open_path(os.path.dirname(path), os.O_PATH | os.O_DIRECTORY)
    try:
        if not (mode := os.fstat(parent).st_mode) & stat.S_IWUSR:  # The command may have locked it.
            os.chmod(f"/proc/self/fd/{parent}", stat.S_IMODE(mode) | stat.S_IWUSR)
        os.rename(os.path.basename(path), new, src_dir_fd=parent, dst_dir_fd=parent)
    finally:
        os.close(parent)
