"""Sealed policies, kept in the state directory so that the next run needs no YAML or pydantic.

An entry is used only if all that went into it is the same: the file's text, the folders that its
paths start at, and the code that sealed it. A policy that depends on more than that is not kept.

No sandbox sees its own state directory, but a run with another might. So an entry is also signed,
with a secret on the directory of runs, which is hidden whatever the state directory is.
"""

import contextlib
import hashlib
import hmac
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

from sandbox_policy.builtin import working_directory
from sandbox_policy.errors import PolicyError
from sandbox_policy.load.source import read_text
from sandbox_policy.sealed import Policy, from_json, to_json
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import paths, rundir, store
from sandbox_runner.host.worktree import believed

FOLDER = "seals-v1"
_MOST, _LARGEST = 128, 64 << 20
_SECRET = "user.sandbox-gateway.seals-v1"
_LIBRARIES = "yaml", "pydantic", "pydantic_core"


class Source:
    """A policy file, read once."""

    def __init__(self, path: str) -> None:
        self.path, self.text = path, read_text(path)
        self._worktree = believed(here := working_directory(None))
        self._name = _hash(os.path.abspath(path), here)  # So an edit replaces the entry.
        self._key = self._inputs()

    def kept(self) -> Policy | None:
        folder = os.path.join(os.path.realpath(rundir.state_directory()), FOLDER)
        with contextlib.suppress(OSError, ValueError, PolicyError, SandboxError):
            with open(paths.open_file(f"{folder}/{self._name}"), encoding="ascii") as file:
                signature, text = file.read(_LARGEST).split("\n")
            if hmac.compare_digest(signature, self._sign(text)):
                return from_json(text)._replace(source=os.path.abspath(self.path))
        return None

    def seal(self) -> Policy:
        from sandbox_policy.load.loader import parse_policy  # noqa: PLC0415
        from sandbox_policy.load.project import Worktree  # noqa: PLC0415

        seen: list[dict[str, Any]] = []
        worktree = self._worktree and Worktree(*self._worktree)
        policy = parse_policy(self.text, name=self.path, worktree=worktree, amend=seen.append)
        locks = any(rule.lock for rule in policy.network.rules)
        reads_more = locks or policy.bases or _names_a_user(seen)
        if not reads_more and os.path.isfile(self.path) and self._inputs() == self._key:
            with contextlib.suppress(OSError, SandboxError):  # The next run seals it again.
                self._keep(to_json(policy))
        return policy._replace(source=os.path.abspath(self.path))

    def _inputs(self) -> str:
        folders = working_directory(None), self._worktree, os.path.expanduser("~"), paths.home()
        return _hash(self.text, folders, sys.version, os.uname().machine, sorted(_code()))

    def _sign(self, text: str) -> str:
        return hmac.new(_secret(), (self._key + text).encode(), "sha256").hexdigest()

    def _keep(self, text: str) -> None:
        signed, folder = f"{self._sign(text)}\n{text}", store.directory(FOLDER)
        entries = sorted(os.scandir(folder), key=lambda entry: entry.stat().st_mtime_ns)
        for entry in entries[: 1 - _MOST]:
            os.unlink(entry)
        new = f"{folder}/{os.urandom(8).hex()}.new"
        with open(os.open(new, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(signed)
        os.rename(new, f"{folder}/{self._name}")


def _hash(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def _secret() -> bytes:
    """An attribute, since a sweep would remove a file. Where there are none, nothing is kept."""
    runs = rundir.private_runs()
    with contextlib.suppress(FileExistsError):
        os.setxattr(runs, _SECRET, os.urandom(32), os.XATTR_CREATE)
    return os.getxattr(runs, _SECRET)


def _names_a_user(data: object) -> bool:
    """`~name` is looked up among the host's accounts."""
    if isinstance(data, dict | list):
        return any(map(_names_a_user, data.values() if isinstance(data, dict) else data))
    return isinstance(data, str) and bool(re.match("~[^/]", data))


def _code() -> Iterator[tuple[str, int, int]]:
    """Each file of ours that seals, and one of each library. Nobody can set a change time back."""
    top = sys.modules["sandbox_policy"].__path__[0]
    files = [__file__]
    for folder, inner, names in os.walk(top):
        inner[:] = set(inner) - {"__pycache__"}
        files += (f"{folder}/{name}" for name in names)
    files += (spec.origin or "" for spec in map(importlib.util.find_spec, _LIBRARIES) if spec)
    for path in files:
        with contextlib.suppress(OSError):  # An editor's file, which has gone since.
            found = os.stat(path)
            yield path, found.st_ino, found.st_ctime_ns
