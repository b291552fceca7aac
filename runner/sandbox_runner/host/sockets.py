"""Find the host's Unix sockets. A read-only mount does not stop `connect`, so they are masked."""

import contextlib
import errno
import os
import re
import socket
import stat
import time
from collections.abc import Callable, Iterable
from functools import lru_cache

from sandbox_runner import linux
from sandbox_runner.host import paths
from sandbox_runner.inside.mounts import open_path

# A named socket that is not connected. Names that start with @ are abstract.
_BOUND = re.compile(rb"(?m) 01 +(\d+) ([^@\n].*)$")
_SHARED_SECONDS = 0.05
_Listing = frozenset[tuple[bytes, bytes]]


class Table:
    """The kernel's list of bound sockets, which costs no walk of any grant."""

    def __init__(self, visible: Callable[[str], bool]) -> None:
        self._visible = visible
        self._seen: _Listing = frozenset()

    def new(self, polling: bool = False) -> list[str]:
        """The sockets bound in a visible place since the last call."""
        bound = _recent_listing(time.monotonic() // _SHARED_SECONDS) if polling else _listing()
        names = {os.fsdecode(name) for _, name in bound - self._seen}
        self._seen = bound
        relative = {name for name in names if not name.startswith("/")}
        found = []
        for name in names - relative:
            path = paths.resolve(name).path
            if self._visible(path):
                # Some servers bind a temporary name, and then rename it.
                found += [path] if os.path.lexists(path) else _beside(path)
        for directory in _working_directories() if relative else ():
            places = (os.path.normpath(f"{directory}/{name}") for name in relative)
            found += filter(self._visible, places)
        return live(found)


def _listing() -> _Listing:
    with open("/proc/net/unix", "rb") as file:
        return frozenset(_BOUND.findall(file.read()))


@lru_cache(maxsize=1)
def _recent_listing(moment: float) -> _Listing:
    """The list grows with every sandbox, so those of one process share a reading of it."""
    return _listing()


def live(candidates: Iterable[str]) -> list[str]:
    """Those that are sockets with a server. A dead one never revives, and may be removed."""
    return [path for path in set(candidates) if _is_live(path)]


def _is_live(path: str) -> bool:
    found = paths.status(path)
    if not found or not stat.S_ISSOCK(found.st_mode):
        return False
    # No server sees this: a stream's is never reached, and a datagram's is sent nothing.
    with contextlib.suppress(OSError), linux.closing(open_path(path)) as fd:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
            return probe.connect_ex(f"/proc/self/fd/{fd}") != errno.ECONNREFUSED
    return True


def _beside(path: str) -> list[str]:
    try:
        with os.scandir(os.path.dirname(path)) as entries:
            return [entry.path for entry in entries if not (entry.is_file() or entry.is_dir())]
    except OSError:
        return []


def _working_directories() -> set[str]:
    found = set()
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            found.add(os.readlink(f"/proc/{pid}/cwd"))
    return found
