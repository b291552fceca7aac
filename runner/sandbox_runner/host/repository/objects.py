"""What the user's commits hold at some paths. The command can write the object store, so git only
fetches each object, with none of the repository's settings, and we check it against its hash.
"""

import collections
import hashlib
import os
import re
import subprocess
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache

from sandbox_runner.errors import SandboxError
from sandbox_runner.host import tools
from sandbox_runner.host.repository.tips import Tips

Version = tuple[str, str]  # A mode and a hash, as git spells them.

MOST_OBJECT = 1 << 24
_MOST_COMMITS = 5000
_SECONDS = 20  # For one object: a pipe may lie in its place.
_TREE = "40000"


def hash_of(kind: str, data: bytes, like: str) -> str:
    algorithm = "sha1" if len(like) == 40 else "sha256"
    return hashlib.new(algorithm, f"{kind} {len(data)}\0".encode() + data).hexdigest()


class Objects:
    def __init__(self, common: str, tips: Tips | None, tops: Sequence[str], scratch: str) -> None:
        """`tops` are relative to the work tree. `scratch` is a path that no sandbox can reach."""
        self._common, self._tips, self._scratch = common, tips, scratch
        self._git: subprocess.Popen[bytes] | None = None
        self._closed = False
        self._roots = self._root_trees()
        self._entries = lru_cache(256)(self._read_tree)
        self._listings: dict[str, dict[Version | None, dict[str, Version]]] = {t: {} for t in tops}

    def had(self, top: str, path: str, version: Version | None) -> bool:
        """Whether a commit of the user's has `version` at `path`, which lies at or under `top`."""
        if any(files.get(path) == version for files in self._listings[top].values()):
            return True
        for root in self._roots:
            for each, listings in self._listings.items():
                with suppress(LookupError):  # What cannot be read says nothing, not even "absent".
                    if (entry := self._find(root, each)) not in listings:
                        listings[entry] = dict(self._files(each, entry))
            if any(files.get(path) == version for files in self._listings[top].values()):
                return True
        return False

    def read(self, name: str) -> tuple[str, bytes]:
        """An object's type and content. LookupError if it is missing, too large, or forged."""
        if self._closed:
            raise LookupError(name)
        git = self._git = self._git or self._start(name)
        assert git.stdin
        assert git.stdout
        (timer := threading.Timer(_SECONDS, self.close)).start()
        try:
            os.write(git.stdin.fileno(), f"{name}\n".encode())
            match git.stdout.readline(200).decode().split():
                case [_, "missing"]:
                    raise LookupError(name)
                case [_, kind, size] if int(size) <= MOST_OBJECT:
                    data = git.stdout.read(int(size) + 1)[:-1]
                    if hash_of(kind, data, name) == name:
                        return kind, data
        except (OSError, ValueError):
            pass
        finally:
            timer.cancel()
        self.release()
        raise LookupError(name)

    def close(self) -> None:
        """Any thread may call this. It makes every read fail from now on."""
        self._closed = True
        if git := self._git:
            git.kill()

    def release(self) -> None:
        if git := self._git:
            self._git = None
            with git:
                git.kill()

    def _start(self, like: str) -> subprocess.Popen[bytes]:
        program = tools.find("git")
        if program is None:
            raise SandboxError("git is not installed")
        os.makedirs(f"{self._scratch}/refs", exist_ok=True)
        sha256 = "[core]\nrepositoryformatversion = 1\n[extensions]\nobjectformat = sha256\n"
        for name, text in (("HEAD", "ref: refs/heads/x\n"), ("config", sha256 * (len(like) > 40))):
            with open(f"{self._scratch}/{name}", "w") as file:
                file.write(text)
        env = {"GIT_DIR": self._scratch, "GIT_OBJECT_DIRECTORY": f"{self._common}/objects"}
        return subprocess.Popen(
            [program, "cat-file", "--batch"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env=env | {"GIT_CONFIG_NOSYSTEM": "1", "GIT_ALLOC_LIMIT": "256m"},
        )

    def _root_trees(self) -> Iterator[str]:
        """Of the user's commits, the nearest to a ref first, and never past a sandbox's."""
        if self._tips is None:
            return
        todo = collections.deque(self._tips.users[: _MOST_COMMITS // 2])
        seen = {*todo, *self._tips.others}
        for _ in range(_MOST_COMMITS):
            if not todo:
                return
            with suppress(LookupError):
                head = self.read(todo.popleft())[1].partition(b"\n\n")[0].decode("latin-1")
                for field, name in re.findall(r"(?m)^(tree|parent|object) ([0-9a-f]+)$", head):
                    if field == "tree":
                        yield name
                    elif name not in seen:
                        seen.add(name)
                        todo.append(name)

    def _read_tree(self, name: str) -> dict[str, Version]:
        entry = rb"(?s)(\d+) ([^\0]+)\0(.{%d})" % (len(name) // 2)
        found = re.findall(entry, self.read(name)[1])
        return {os.fsdecode(file): (mode.decode(), raw.hex()) for mode, file, raw in found}

    def _find(self, root: str, path: str) -> Version | None:
        entry: Version | None = (_TREE, root)
        for name in path.split("/"):
            entry = self._entries(entry[1]).get(name) if entry and entry[0] == _TREE else None
        return entry

    def _files(self, path: str, entry: Version | None) -> Iterator[tuple[str, Version]]:
        if entry and entry[0] == _TREE:
            for name, inner in self._entries(entry[1]).items():
                yield from self._files(f"{path}/{name}", inner)
        elif entry:
            yield path, entry
