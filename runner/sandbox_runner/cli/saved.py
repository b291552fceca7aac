"""The policy that `init --save` keeps for a project, where no sandbox can see it.

The folder's real path picks it, and no file in a project does, unless `worktree` vouches for one.
"""

import hashlib
import os
from contextlib import suppress

from sandbox_policy.builtin import working_directory
from sandbox_policy.errors import PolicyError, printable
from sandbox_policy.paths import ancestors, within
from sandbox_runner.host import history, paths, rundir, worktree

FOLDER = "policies-v1"


def place(project: str) -> str:
    """Where the policy of `project`, a real path, is kept. It need not exist."""
    digest = hashlib.sha256(os.fsencode(project)).hexdigest()[:32]
    name = f"{os.path.basename(project)[:40]}-{digest}.yaml"
    return os.path.join(rundir.state_directory(), FOLDER, name)


def project_of(folder: str) -> str | None:
    """The nearest folder with a saved policy: this one, or one above."""
    return next((top for top in (folder, *ancestors(folder)) if os.path.lexists(place(top))), None)


def find() -> str | None:
    """The saved policy for the working directory, if it has one. The user is told which."""
    here = working_directory(None)
    top = project = project_of(here)
    for claimed, repository, sure in () if project else worktree.claimed(here):
        main = repository.removesuffix("/.git")
        if not os.path.lexists(place(main)):
            continue
        if sure:
            top, project = claimed, main
            break
        _say(
            f"not using the policy of {main}, since a sandbox could have written {claimed}/.git; "
            f"to give it one of its own, run `sandbox-gateway init --save` in {claimed}"
        )
    if not top or not project:
        return None
    _check_the_way(here, top)
    _say(f"using the policy saved for {project}: {place(project)}")
    return place(project)


def _check_the_way(here: str, top: str) -> None:
    """After `cd docs`, a planted link would have the user in another project, unawares."""
    way = paths.resolve(os.environ.get("PWD", ""))
    for link in way.links if way.path == here else ():
        if not within(link, top) and history.could_have_made(link):
            raise PolicyError(
                f"you came to {here} through the link {link}, which a sandbox could have made",
                "if you mean to use that project's saved policy, run `cd -P .` first",
            )


def _say(text: str) -> None:
    with suppress(OSError):  # Nobody is listening.
        os.write(2, f"sandbox-run: {printable(text)}\n".encode(errors="backslashreplace"))
