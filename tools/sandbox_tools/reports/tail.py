"""Read what is new in a log and in the files that it was rotated to, however far behind we are.

A file is known by its first line, which neither a new name nor gzip changes.
"""

import contextlib
import glob
import hashlib
import json
import os
from collections.abc import Iterator
from typing import BinaryIO

from sandbox_gateway.link.audit import reader
from sandbox_gateway.link.events import Event
from sandbox_policy.errors import PolicyError

_VERSION = 1
_MOST_FILES = 10_000
_LARGEST_CURSOR = 4 << 20


class Tail:
    def __init__(self, path: str, *, older: bool = True) -> None:
        """Without `older`, the files that were rotated before now are passed over."""
        self._path = path
        self._places: dict[str, tuple[int, int]] = {}  # The bytes and lines read of each file.
        self._finished: set[tuple[int, int, int]] = set()  # Not to unpack the same file again.
        self._since = ""
        os.stat(path)
        if not older:
            for name in self._names()[1:]:
                with contextlib.suppress(OSError), reader.open_any(name) as file:
                    self._since = max(self._since, _identity(file))

    def events(self) -> Iterator[Event]:
        """All that has not been given yet, the oldest file first."""
        finished, self._finished = self._finished, set()
        with contextlib.ExitStack() as opened:
            found = []
            for name in self._names():
                # It may be on its way to another name, or into gzip. The next pass finds it.
                with contextlib.suppress(FileNotFoundError, IsADirectoryError, EOFError):
                    if (version := _version(os.stat(name))) in finished:
                        self._finished.add(version)
                        continue
                    file = opened.enter_context(reader.open_any(name))
                    version = _version(os.fstat(file.fileno()))
                    if (identity := _identity(file)) > self._since or name == self._path:
                        found.append((identity, name, file, version))
            for identity, name, file, version in sorted(found, key=lambda each: each[:2]):
                with contextlib.suppress(EOFError):
                    yield from self._read(identity, name, file)
                    self._finished.add(version)

    def load(self, cursor: str) -> None:
        try:
            with open(cursor, "rb") as file:
                saved = json.loads(file.read(_LARGEST_CURSOR))
            if saved["v"] != _VERSION:
                raise ValueError
            self._places = {name: (int(a), int(b)) for name, (a, b) in saved["files"].items()}
        except FileNotFoundError:
            pass
        except (AttributeError, KeyError, TypeError, ValueError):
            fix = "name a new file, and all is sent again"
            raise PolicyError("this is no cursor of this release's", fix, cursor) from None

    def save(self, cursor: str) -> None:
        """Call it once all that `events` has given is safe."""
        with open(f"{cursor}.new", "w") as file:
            json.dump(
                {"v": _VERSION, "files": dict(sorted(self._places.items())[-_MOST_FILES:])}, file
            )
            file.flush()
            os.fsync(file.fileno())
        os.rename(file.name, cursor)

    def _names(self) -> list[str]:
        rotated = glob.glob(f"{glob.escape(self._path)}[.-]*")
        return [self._path, *filter(os.path.isfile, rotated)]

    def _read(self, identity: str, name: str, file: BinaryIO) -> Iterator[Event]:
        offset, before = self._places.get(identity, (0, 0))
        file.seek(offset)
        for number, line in reader.lines_of(file):
            if not line.endswith(b"\n"):
                return
            self._places[identity] = file.tell(), before + number
            try:
                yield reader.parse_event(line, name, before + number)
            except PolicyError as error:
                reader.skip(error)


def _identity(file: BinaryIO) -> str:
    """It sorts by the first event's time, and is empty for a file that does not begin as a log."""
    for _, line in reader.lines_of(file):
        with contextlib.suppress(PolicyError):
            return f"{reader.parse_event(line)['time']} {hashlib.sha256(line).hexdigest()[:16]}"
        if not line.startswith(b'{"v":1,"time"'):
            break
    return ""


def _version(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns
