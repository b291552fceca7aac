"""At exit: disarm a repository that the command left where the host's git would enter it unasked.

`git status` runs in each submodule, with that submodule's settings. No mount guards one that did
not exist at the start.
"""

import os
import re
from collections.abc import Callable, Iterator

from sandbox_policy.paths import ancestors
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import git, paths, reserved
from sandbox_runner.host.git_index import tracked
from sandbox_runner.host.grants import Grants
from sandbox_runner.host.guards import Guards
from sandbox_runner.host.repository import astray
from sandbox_runner.host.repository.harmless import Table, harmless

# What `git init` and `git clone` write, and what shapes only this repository's own commits.
_OWN = re.compile(
    r"core\.(repositoryformatversion|filemode|bare|logallrefupdates|symlinks|ignorecase)"
    r"|extensions\.(objectformat|refstorage)|user\.(name|email)"
)
_MOST_KEYS = 1000


def disarm(
    trees: set[str], grants: Grants, guards: Guards, changed: Callable[[str], bool], since: int
) -> Iterator[str]:
    for tree in sorted(filter(grants.writable, trees)):
        if (directory := git.directory_of(tree)) in guards.survey.git_directories:
            continue
        if not any(_is_tracked(above, tree) for above in ancestors(tree) if above in trees):
            continue
        common = directory and git.common_directory(directory)
        if common in guards.survey.git_directories:  # A worktree, which shares guarded settings.
            if not os.path.lexists(f"{directory}/config.worktree"):
                continue
        names = ("config", "config.worktree", "commondir", "hooks") if directory else ()
        pointer = [] if directory == f"{tree}/.git" else [f"{tree}/.git"]
        if not any(map(changed, [*pointer, *(f"{directory}/{name}" for name in names)])):
            if directory and grants.writable(directory):
                yield from astray.disarm(directory, since)
            continue
        # Nothing is renamed where the command could not write.
        if not (directory and grants.writable(directory) and _is_plain(directory, tree)):
            yield f"{tree}/.git {reserved.WHY}, {reserved.rename(tree, '.git')}"
            continue
        if _has_hooks(f"{directory}/hooks"):
            yield f"{directory}/hooks {reserved.WHY}, {reserved.rename(directory, 'hooks')}"
        yield from astray.disarm(directory, since)


def _is_tracked(above: str, tree: str) -> bool:
    """A split index keeps its names elsewhere, so it may have any."""
    for _, _, entries in paths.walk(git.directory_of(above) or above, lambda _: None):
        if any(entry.name.startswith("sharedindex.") for entry in entries):
            return True
        break
    index = f"{git.directory_of(above)}/index"
    return bool(tracked(above, [tree])) or (os.path.lexists(index) and not paths.read(index, 1))


def _is_plain(directory: str, tree: str) -> bool:
    if any(os.path.lexists(f"{directory}/{name}") for name in ("commondir", "config.worktree")):
        return False
    text = paths.read(f"{directory}/config", git.MOST_CONFIG)
    table: Table = {}
    try:
        for key, value in git.parse(text):
            own_tree = key == "core.worktree" and os.path.realpath(os.path.join(directory, value))
            if not _OWN.fullmatch(key) and own_tree != tree:
                table.setdefault(key, []).append(value)
    except SandboxError:
        return False
    if len(text) in (0, git.MOST_CONFIG) or len(table) > _MOST_KEYS:
        return False
    urls = {key: table.pop(key) for key in list(table) if key.endswith(".url")}
    return harmless(urls, {}, {}) == urls and harmless(table, urls, urls) == table


def _has_hooks(path: str) -> bool:
    if not paths.is_directory(path):
        return os.path.lexists(path)
    try:
        return not all(name.endswith(".sample") for name in os.listdir(path))
    except OSError:
        return True
