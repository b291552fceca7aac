"""Whether a file may bind a run: a base or a ceiling is worth nothing if a sandbox chose it."""

import os
import stat

from sandbox_policy.errors import PolicyError
from sandbox_policy.paths import ancestors, nearest
from sandbox_policy.sealed import Policy
from sandbox_runner.host import history, paths


def refuse_writable(file: str, role: str, policy: Policy | None) -> None:
    """Raise if `policy` could change `file`, or a link to it, or an earlier run could have."""
    found = paths.resolve(os.path.join(os.getcwd(), file))
    tops = history.writable_tops(policy) if policy else set()
    mounts = policy.filesystem.mounts if policy else ()
    tops.update(os.path.realpath(it.source) for it in mounts if it.write)
    for path in (*found.links, found.path):
        if top := nearest(path, tops):
            why = f"it lies in {top}, where a sandbox may write"
        elif _changed_since_a_run(path):
            why = f"a sandbox could have written {path}"
        else:
            continue
        fix = "read it, and move it to a folder that no sandbox writes"
        raise PolicyError(f"this cannot be a {role}: {why}", fix, file)


def _changed_since_a_run(path: str) -> bool:
    """A folder that is moved into place brings its files along, with their old times."""
    return any(map(history.could_have_made, (path, *ancestors(path))))


def refuse_unless_roots(file: str) -> None:
    """Raise if anyone but root could change `file`, or put another in its folder."""
    found = paths.resolve(file)
    for path in (*found.links, found.path):
        for part in (path, os.path.dirname(path)):
            status = os.lstat(part)
            is_open = status.st_mode & 0o022 and not stat.S_ISLNK(status.st_mode)
            if status.st_uid or is_open:
                cause = f"the machine's ceiling must be root's alone, and {part} is not"
                raise PolicyError(cause, f"as root: chown -h root {part}; chmod go-w {part}", file)
