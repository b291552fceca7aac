"""Which commits of a repository are the user's, and which a sandbox could have made.

A command can write refs, and so could an earlier one. So a ref's commit is the user's only if it
first appeared while no sandbox could write there. Each run notes the refs that it leaves behind.
"""

import fcntl
import hashlib
import json
import os
import re
from contextlib import ExitStack, suppress

from sandbox_runner import linux
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import history, paths, store

_COMMITS = "commits-v1"
_HASH = re.compile(r"(?im)^([0-9a-f]{64}|[0-9a-f]{40})( refs/heads/sandbox/)?")
_MOST_PACKED = 1 << 24
_MOST_LOOSE = 20_000
_MOST_OLD = 1000  # Of the user's commits that no ref names any more.


class Tips:
    def __init__(self, common: str) -> None:
        """Call this before the run enters the history. With no state directory, none is known."""
        self.users: list[str] = []
        self.others: set[str] = set()
        self._common, self._held, self._record = common, ExitStack(), ""
        with suppress(OSError, SandboxError):
            name = hashlib.sha256(os.fsencode(common)).hexdigest()[:32]
            folder = store.directory(_COMMITS, name)
            self._lock = self._held.enter_context(linux.closing(os.open(folder, os.O_RDONLY)))
            self._record = f"{folder}/tips.json"
            alone = self._is_alone()
            fcntl.flock(self._lock, fcntl.LOCK_SH)
            users, others, closed = self._load()
            found, brought, _ = self._refs()
            self.others = others | (brought - set(users))
            if alone and history.last_run(f"{common}/refs/heads") <= closed:
                present = [tip for tip in found if tip not in self.others]
                old = [tip for tip in users if tip not in found]
                users = present + old[:_MOST_OLD]
            self.users = users
            self.others |= found.keys() - set(users)
            self._save(users, self.others, complete=False)  # We may be killed.

    def close(self) -> None:
        """Call this once the command is gone, and the history says so."""
        with self._held, suppress(OSError):
            if self._record:
                found, _, complete = self._refs()
                alone = self._is_alone()
                users, others, _ = self._load()
                users = self.users or users
                others = (others | self.others | found.keys()) - set(users)
                self._save(users, others, alone and complete)

    def _save(self, users: list[str], others: set[str], complete: bool) -> None:
        with open(new := f"{self._record}.{os.urandom(4).hex()}", "w") as file:
            json.dump([users, sorted(others), complete], file)
        os.rename(new, self._record)

    def _is_alone(self) -> bool:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _load(self) -> tuple[list[str], set[str], int]:
        """With them, when the last run that saw every ref ended."""
        with suppress(OSError, TypeError, ValueError), open(self._record, "rb") as file:
            users, others, complete = json.load(file)
            return list(users), set(others), os.fstat(file.fileno()).st_ctime_ns * bool(complete)
        return [], set(), 0

    def _refs(self) -> tuple[dict[str, None], set[str], bool]:
        """Every ref's hash, those that a workspace brought back, and whether none was missed."""
        files, missed = [f"{self._common}/HEAD"], list[str]()
        if paths.is_directory(top := f"{self._common}/refs"):
            for prefix, _, entries in paths.walk(top, missed.append):
                files += [prefix + e.name for e in entries if not e.is_dir(follow_symlinks=False)]
                if len(files) > _MOST_LOOSE:
                    missed.append(prefix)
                    break
        else:
            missed.append(top)
        if os.path.lexists(packed := f"{self._common}/packed-refs"):
            files = [*sorted(files[:_MOST_LOOSE]), packed]
        found: dict[str, None] = {}
        brought = set()
        for path in files:
            most = _MOST_PACKED if path == packed else 1024
            text = paths.read(path, most)
            if len(text) in (0, most):  # Such as a link, which the host's git would follow.
                missed.append(path)
            for tip, of_workspace in _HASH.findall(text.decode("latin-1")):
                found[tip.lower()] = None
                if of_workspace or path.startswith(f"{top}/heads/sandbox/"):
                    brought.add(tip.lower())
        return found, brought, not missed
