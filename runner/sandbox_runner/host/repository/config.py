"""Keep a repository's config and the sandbox's private copy of it in step.

Inside, the file is a link to the copy, and git follows a link before it takes its lock. What the
host changes goes in, less its tokens. What the command changes comes out if it is harmless.
"""

import os
from collections.abc import Iterator
from contextlib import suppress

from sandbox_runner import linux
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import git, paths, tools
from sandbox_runner.host.repository.folder import Folder
from sandbox_runner.host.repository.harmless import SKIPPED, Table, harmless, split
from sandbox_runner.inside.mounts import open_path

_MOST_CHANGES = 1000  # In one run. Each takes a git or two, and makes the host's file longer.


class PrivateConfig:
    def __init__(self, path: str, start: git.Config, folder: Folder, name: str) -> None:
        self.path, self._folder, self._name = path, folder, name
        self.held: Table = {}  # What the command changed, and the host has not been given.
        self.added: dict[str, str] = {}  # The URLs that it has been given, by key.
        self._first = self._host = start.text
        self._mine = start.shown
        self._left = _MOST_CHANGES

    def sync(self) -> None:
        """A step that meets a lock is left for the next call."""
        if (mine := self._folder.read(self._name)) != self._mine:
            old, new = _table(self._mine), _table(mine)
            changed = [key for key in {**old, **new} if old.get(key) != new.get(key)]
            self.held |= {key: new.get(key, []) for key in changed}
            self._mine = mine
        host = paths.read(self.path, git.MOST_CONFIG)
        if host != self._host:
            self._bring_in(git.examine(self.path))
        if self.held:
            self._send_out()

    def risky_on_host(self) -> list[str]:
        """The keys that have changed in the host's file, not by us, and are not harmless."""
        first, now = _table(self._first), _table(self._host)
        changes = {key: now.get(key, []) for key in first | now if first.get(key) != now.get(key)}
        if len(changes) > 3 * _MOST_CHANGES:
            return sorted(changes)
        fine = harmless(
            {k: it for k, it in changes.items() if split(k)[2] != SKIPPED}, first, first
        )
        ours = {f"remote.{split(key)[1]}.{SKIPPED}" for key in self.added}
        return sorted(changes.keys() - fine.keys() - ours)

    def held_text(self) -> str:
        unset = "".join(f"# unset: {key!r}\n" for key, values in self.held.items() if not values)
        return unset + git.config_text(_settings(self.held))

    def _bring_in(self, config: git.Config) -> None:
        text = config.shown
        if self.held:
            text = os.fsencode(git.config_text(_settings(_table(text) | self.held)))
        self._folder.create(lock := f"{self._name}.lock", text)
        if self._folder.read(self._name) == self._mine:
            self._folder.rename(lock, self._name)
            self._mine, self._host = text, config.text
        else:
            self._folder.remove(lock)

    def _send_out(self) -> None:
        now = _table(self._host)
        self.held = {key: it for key, it in self.held.items() if it != now.get(key, [])}
        # A URL that the user has set meanwhile is the user's too.
        theirs = {k: it for k, it in now.items() if k.endswith(".url") and k not in self.added}
        if len(self.held) > self._left:
            return
        if not (changes := harmless(self.held, _table(self._first) | theirs, now)):
            return
        self._left -= len(changes)
        urls = {key: values for key, values in changes.items() if split(key)[2] == "url"}
        marks = {
            f"remote.{split(key)[1]}.{SKIPPED}": ["true"] * len(values)
            for key, values in urls.items()
            if split(key)[0] == "remote"
        }
        self._write(self._edited(changes | marks))
        self.held = {key: values for key, values in self.held.items() if key not in changes}
        self.added = {key: url for key, url in self.added.items() if key not in urls}
        self.added |= dict(_settings(urls))

    def _edited(self, changes: Table) -> bytes:
        """git edits a copy that the sandbox cannot reach, so the user's comments stay."""
        copy = f"{self._folder.path}.config"
        with open(copy, "wb") as file:
            file.write(self._host)
        edit, purpose = ["git", "config", "--file", copy], f"change {self.path}"
        for key, values in changes.items():
            first = ["--replace-all", "--", key, values[0]] if values else ["--unset-all", key]
            tools.run([*edit, *first], purpose, fine=(0,) if values else (0, 5))
            for value in values[1:]:
                tools.run([*edit, "--add", "--", key, value], purpose)
        return paths.read(copy, git.MOST_CONFIG)

    def _write(self, text: bytes) -> None:
        """In place: a rename would detach the link, and so open the host's file to the command."""
        directory, name = os.path.split(self.path)
        with linux.closing(open_path(directory, os.O_PATH | os.O_DIRECTORY)) as parent:
            os.mknod(f"{name}.lock", dir_fd=parent)
            try:
                with open(paths.open_file(self.path, os.O_RDWR), "r+b", buffering=0) as file:
                    if file.read(git.MOST_CONFIG) != self._host or len(text) == git.MOST_CONFIG:
                        raise SandboxError(f"{self.path} has changed")
                    if len(text) > len(self._host):  # On a full disk, fail before any change.
                        file.write(b"\n" * (len(text) - len(self._host)))
                        if file.tell() != len(text):
                            raise SandboxError(f"there is no room for {self.path}")
                    os.pwrite(file.fileno(), text.ljust(len(self._host), b"\n"), 0)
                    file.truncate(len(text))
                self._host = text
            finally:
                with suppress(OSError):
                    os.unlink(f"{name}.lock", dir_fd=parent)


def _table(text: bytes) -> Table:
    table: Table = {}
    for key, value in git.parse(text):
        table.setdefault(key, []).append(value)
    return table


def _settings(table: Table) -> Iterator[git.Setting]:
    return ((key, value) for key, values in table.items() for value in values)
