"""Check out a guarded file on the host, when the sandbox's git has moved to another version of it.

Every request may be a lie. So a file is only ever changed from one version that a commit of the
user's has at that path to another such version: nothing new is written, and nothing is lost.
"""

import os
import re
import stat
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from sandbox_policy.paths import ancestors, nearest
from sandbox_runner import linux
from sandbox_runner.host import paths
from sandbox_runner.host.guards import Guards
from sandbox_runner.host.repository.objects import MOST_OBJECT, Objects, Version, hash_of
from sandbox_runner.inside.mounts import open_path

_ENTRY = re.compile(r"(?s)(\d{6}) ([0-9a-f]{40}|[0-9a-f]{64}) (\d)\t(.+)")
# No link: it could lead to a file that the command writes.
_MODES = {"100644": 0o666, "100755": 0o777}
_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY
_MOST_BEHIND = 10_000


class Checkout:
    def __init__(self, tree: str, tops: Sequence[str], guards: Guards, objects: Objects) -> None:
        self.tree, self.objects = tree, objects
        self._tops, self._guards = set(tops), guards
        self.behind: set[str] = set()  # Paths whose file is not what the index has.
        self._first: dict[str, Version | None] = {}  # Of the files that we have changed.
        self._last: dict[str, Version | None] = {}

    def changed(self) -> list[str]:
        return sorted(path for path, version in self._last.items() if version != self._first[path])

    def follow(self, before: bytes, after: bytes) -> None:
        """Each is what `git ls-files -sz` said of the guarded paths."""
        old, new = self._listing(before), self._listing(after)
        moved = {path for path in old.keys() | new.keys() if old.get(path) != new.get(path)}
        like = next(iter((new | old).values()), ("", ""))[1]
        # Removals first: a file may be taking a directory's place.
        for path in sorted(moved | self.behind, key=lambda path: path in new)[:_MOST_BEHIND]:
            if len(self.behind) < _MOST_BEHIND:
                self.behind.add(path)
            with suppress(OSError, LookupError):
                if self._bring(path, new.get(path), like):
                    self.behind.discard(path)
        self.objects.release()

    def _listing(self, data: bytes) -> dict[str, Version]:
        found = {}
        for entry in filter(None, map(_ENTRY.fullmatch, os.fsdecode(data).split("\0"))):
            mode, name, stage, path = entry.groups()
            plain = {"", ".", "..", ".git"}.isdisjoint(path.lower().split("/"))
            if plain and nearest(f"{self.tree}/{path}", self._tops):
                found[f"{self.tree}/{path}"] = (mode if stage == "0" else "conflict", name)
        return found

    def _bring(self, path: str, wanted: Version | None, like: str) -> bool:
        top, start = nearest(path, self._tops) or "", len(self.tree) + 1

        def had(version: Version | None) -> bool:
            return self.objects.had(top[start:], path[start:], version)

        # Or the command could test a guess at what a hidden file holds.
        unseen = nearest(path, self._guards.hidden) or path in self._guards.replaced
        if unseen and not had(wanted):
            return False
        present = _version(path, like)
        if present == wanted:
            return True
        if not _may_follow(self._guards, path) or (wanted and wanted[0] not in _MODES):
            return False
        # With its name free, the command could make a guarded path anew.
        if wanted is None and (path == top or path in self._guards.hidden):
            return False
        if not had(wanted) or (present and not had(present)):
            return False
        if wanted:
            data = self.objects.read(wanted[1])[1]
            if data.startswith(b"version https://git-lfs"):
                return False
            _write(path, top, data, _MODES[wanted[0]])
        else:
            _remove(path, top)
        self._first.setdefault(path, present)
        self._last[path] = wanted
        return True


def _version(path: str, like: str) -> Version | None:
    found = paths.status(path)
    if found is None:
        return None
    if stat.S_ISLNK(found.st_mode):
        return "120000", hash_of("blob", os.fsencode(os.readlink(path)), like)
    with open(paths.open_file(path), "rb") as file:
        name = hash_of("blob", file.read(MOST_OBJECT + 1), like)
    return "100755" if found.st_mode & stat.S_IXUSR else "100644", name


def _write(path: str, top: str, data: bytes, mode: int) -> None:
    """In place, as a rename would detach the guard. What is new belongs to its folder's owner."""
    *folders, name = path[len(os.path.dirname(top)) + 1 :].split("/")
    with ExitStack() as opened:
        parent = opened.enter_context(linux.closing(open_path(os.path.dirname(top), _DIRECTORY)))
        for depth, folder in enumerate(folders):
            if depth:
                with suppress(FileExistsError):
                    os.mkdir(folder, dir_fd=parent)
                    _inherit_owner(folder, parent)
            parent = opened.enter_context(linux.closing(open_path(folder, _DIRECTORY, parent)))
        if folders:
            with suppress(FileExistsError):
                os.mknod(name, stat.S_IFREG | mode, dir_fd=parent)
                _inherit_owner(name, parent)
    with open(paths.open_file(path, os.O_WRONLY), "wb") as file:
        found = os.fstat(file.fileno())
        if found.st_nlink > 1:
            raise LookupError(path)  # Its other name may be any file.
        file.write(data)
        file.truncate()
        plain = found.st_mode & 0o666
        os.fchmod(file.fileno(), plain | (plain >> 2 & mode & 0o111))


def _inherit_owner(name: str, parent: int) -> None:
    if os.geteuid() == 0:
        owner = os.fstat(parent)
        os.chown(name, owner.st_uid, owner.st_gid, dir_fd=parent, follow_symlinks=False)


def _remove(path: str, top: str) -> None:
    with linux.closing(open_path(os.path.dirname(path), _DIRECTORY)) as parent:
        os.unlink(os.path.basename(path), dir_fd=parent)
    with suppress(OSError):  # It is not empty.
        for folder in ancestors(path):
            if folder == top:
                break
            with linux.closing(open_path(os.path.dirname(folder), _DIRECTORY)) as parent:
                os.rmdir(os.path.basename(folder), dir_fd=parent)


def _may_follow(guards: Guards, path: str) -> bool:
    """Whether the guarded `path` may be given a version from one of the user's commits."""
    top = nearest(path, guards.rights) or ""
    if path in guards.configs or nearest(path, guards.private) or nearest(path, guards.fixed):
        return False
    return top in guards.protected or guards.rights.get(top, False)
