"""Bring what changed on a block image back to the host's directories.

The guest finds the changes and sends them: a line of JSON each, then a file's bytes. The receiver
must treat them as hostile. It runs with no capability, inside the sandbox's own root, so it can
change just what the command could have changed under the `namespaces` runtime.
"""

import contextlib
import json
import os
import stat
from collections.abc import Iterable, Iterator
from typing import IO

_CHUNK = 1 << 16
_MAX_FAILURES = 20


class Changes:
    """In the guest: the writable directories as they were when last sent."""

    def __init__(self, root: str, directories: Iterable[str]) -> None:
        self._root, self._directories = root, list(directories)
        self._known = dict(self._walk())

    def send(self, output: IO[bytes]) -> None:
        """Nothing may write to the directories meanwhile."""
        before, now = self._known, dict(self._walk())
        for path in sorted(before, reverse=True):  # Children first.
            if path not in now or stat.S_IFMT(now[path].st_mode ^ before[path].st_mode):
                output.write(_line("remove", path))
        changed = [path for path in sorted(now) if _mark(now[path]) != _mark(before.get(path))]
        for path in changed:
            status = now[path]
            if stat.S_ISDIR(status.st_mode):
                output.write(_line("directory", path))
            elif stat.S_ISLNK(status.st_mode):
                output.write(_line("link", path, os.readlink(self._root + path)))
            elif stat.S_ISREG(status.st_mode):
                output.write(
                    _line("file", path, status.st_mode, status.st_mtime_ns, status.st_size)
                )
                with open(self._root + path, "rb") as file:
                    _copy(file, output, status.st_size)
        for path in reversed(changed):  # Last, since a mode may forbid writing.
            if stat.S_ISDIR(now[path].st_mode):
                output.write(_line("mode", path, now[path].st_mode))
        self._known = now

    def _walk(self) -> Iterator[tuple[str, os.stat_result]]:
        pending = list(self._directories)
        while pending:
            path = pending.pop()
            status = os.lstat(self._root + path)
            yield path, status
            if stat.S_ISDIR(status.st_mode):
                pending += (os.path.join(path, name) for name in os.listdir(self._root + path))


def apply(source: IO[bytes]) -> list[str]:
    """In the outer sandbox: apply what `Changes.send` wrote. Return a line for each failure."""
    failures: list[str] = []
    while line := source.readline(_CHUNK):
        kind, path, *details = json.loads(line)
        try:
            if kind == "file":
                _write(source, path, *details)
            elif kind == "remove":
                with contextlib.suppress(FileNotFoundError):
                    (os.rmdir if stat.S_ISDIR(os.lstat(path).st_mode) else os.unlink)(path)
            elif kind == "directory":
                os.makedirs(path, exist_ok=True)
                if not os.access(path, os.W_OK | os.X_OK):
                    os.chmod(path, os.stat(path).st_mode & 0o777 | 0o700)
            elif kind == "link":
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(path)
                os.symlink(details[0], path)
            elif kind == "mode" and (os.stat(path).st_mode ^ details[0]) & 0o777:
                os.chmod(path, details[0] & 0o777)
        except OSError as error:
            if len(failures) < _MAX_FAILURES:
                failures.append(f"{path}: {error.strerror}")
    return failures


def _write(source: IO[bytes], path: str, mode: int, modified: int, size: int) -> None:
    """Replace the file in one step, so that a copy cut short leaves the old one whole."""
    new = os.path.join(os.path.dirname(path), f".sandbox-copy-{os.urandom(6).hex()}")
    try:
        try:
            file = open(new, "xb", buffering=0)
        except OSError:  # A grant of one file: its directory is read-only.
            new, file = path, open(path, "wb", buffering=0)
    except OSError:
        _copy(source, None, size)
        raise
    try:
        with file:
            _copy(source, file, size)
            os.fchmod(file.fileno(), mode & 0o777)
            os.utime(file.fileno(), ns=(modified, modified))
        if new != path:
            os.rename(new, path)
    except (EOFError, OSError):
        if new != path:
            os.unlink(new)
        raise


def _copy(source: IO[bytes], target: IO[bytes] | None, size: int) -> None:
    """Take all `size` bytes from `source` even if `target` fails, to stay in step with it."""
    failure = None
    while size > 0:
        if not (data := source.read(min(size, _CHUNK))):
            raise EOFError("the copy was cut short")
        size -= len(data)
        try:
            while target and data and not failure:
                data = data[target.write(data) :]
        except OSError as error:
            failure = error
    if failure:
        raise failure


def _line(*fields: object) -> bytes:
    return json.dumps(fields).encode() + b"\n"


def _mark(status: os.stat_result | None) -> tuple[int, ...] | None:
    """A command can set a file's mtime, but not its ctime."""
    return status and (status.st_ino, status.st_ctime_ns, status.st_size, status.st_mode)
