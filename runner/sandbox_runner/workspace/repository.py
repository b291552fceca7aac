"""The user's own repository: where it is, and how the host's git is asked about it."""

import os
import re
import subprocess
from typing import BinaryIO, NamedTuple

from sandbox_policy.paths import ancestors
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import git, paths, tools

_SECONDS = 600
# Plumbing runs nothing that a repository names, but for these, and a partial clone's fetch.
_INERT = ("-c", "core.hooksPath=/dev/null", "-c", "core.fsmonitor=false")


class Repository(NamedTuple):
    top: str  # Of the work tree.
    directory: str  # git's, for this work tree.
    common: str  # git's, for all of them.

    def git(self, *words: str, data: bytes | BinaryIO = b"", fine: int = 0) -> bytes:
        """Root runs it as the repository's owner, whose files it writes."""
        program = tools.find("git")
        if program is None:
            raise SandboxError("git is not installed", "install git")
        env = {name: os.environ[name] for name in ("HOME", "XDG_CONFIG_HOME") if name in os.environ}
        env |= {"GIT_DIR": self.directory, "GIT_WORK_TREE": self.top, "GIT_ALLOW_PROTOCOL": ""}
        try:
            owner = os.stat(self.common)
            switch = os.geteuid() == 0 and owner.st_uid != 0
            done = subprocess.run(
                [program, *_INERT, "--no-replace-objects", *words],
                input=data if isinstance(data, bytes) else None,
                stdin=None if isinstance(data, bytes) else data,
                capture_output=True,
                cwd=self.top,
                env={"LC_ALL": "C"}
                | env
                | ({"HOME": "/", "XDG_CONFIG_HOME": ""} if switch else {}),
                timeout=_SECONDS,
                user=owner.st_uid if switch else None,
                group=owner.st_gid if switch else None,
                extra_groups=[] if switch else None,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise SandboxError(f"cannot run git in {self.top}: {error}") from None
        if done.returncode not in (0, fine):
            said = " ".join(os.fsdecode(done.stderr).split())[:400]
            raise SandboxError(f"git {words[0]} failed in {self.top}: {said}")
        return done.stdout

    def ask(self, *words: str, data: bytes | BinaryIO = b"", fine: int = 0) -> str:
        return os.fsdecode(self.git(*words, data=data, fine=fine)).strip()


def find(workdir: str) -> Repository | None:
    """A sandbox may have written a `.git`, so it counts only if what it names names it too."""
    top = next((p for p in (workdir, *ancestors(workdir)) if os.path.lexists(f"{p}/.git")), None)
    directory = git.directory_of(top) if top else None
    if not (top and directory and paths.status(f"{directory}/HEAD")):
        return None
    common = git.common_directory(directory)
    if common != directory:
        is_listed = os.path.dirname(directory) == f"{common}/worktrees"
        honest = is_listed and git.pointer(f"{directory}/gitdir") == f"{top}/.git"
    else:
        named = re.search(rb"(?m)^[ \t]*worktree = (.+)$", paths.read(f"{directory}/config"))
        back = named and os.path.normpath(os.path.join(directory, os.fsdecode(named[1])))
        honest = directory == f"{top}/.git" or back == top
    found = paths.status(common)  # Another user could have put one in /tmp.
    is_ours = found and os.geteuid() in (0, found.st_uid)
    return Repository(top, directory, common) if honest and is_ours else None
