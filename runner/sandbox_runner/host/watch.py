"""Keep the guards in place while the host goes on working in the same directories.

The kernel detaches a mount when the host renames over its mount point or removes it, which is how
editors and git save. A protection is then put back. A secret may already have been read, so its
loss ends the run.
"""

import contextlib
import os
import stat
import struct
import time
from collections.abc import Callable, Iterable, Sequence

from sandbox_gateway.link.events import Event
from sandbox_policy.paths import nearest
from sandbox_runner import linux
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import paths, reserved, sockets
from sandbox_runner.host.guards import Guards
from sandbox_runner.plan.mounts import Mount

_APPEARED = 0x80 | 0x100  # IN_MOVED_TO, IN_CREATE
_ONLY_DIRECTORY = 0x1000000 | 0x2000000  # IN_ONLYDIR, IN_DONT_FOLLOW
_OVERFLOW = 0x4000
_HEADER = struct.Struct("iIII")
_FLAGS = os.O_NONBLOCK | os.O_CLOEXEC
_POLL_SECONDS = 0.2
_POLL_SHARE = 200  # On a host with very many sockets, spend at most 1/200 of a core.


class Watch:
    def __init__(
        self,
        steps: Sequence[Mount],
        names: set[str],
        guards: Guards,
        way_in: Callable[[], tuple[list[int], int]] | None,
        poll_sockets: bool,
    ) -> None:
        """`names` are reserved. With no way in to restore a mount, any loss ends the run."""
        self.restored: set[str] = set()
        self.locked: set[str] = set()  # Protected settings that a git set out to change.
        self.handlers: dict[int, Callable[[], Iterable[Event]]] = {}
        self._steps, self._guards, self._way_in = list(steps), guards, way_in
        self._names = names
        self._versions = {step.path: _version(step.path) for step in steps}
        self._directories: dict[int, str] = {}
        if poll_sockets:
            self._timer = linux.call("timerfd_create", time.CLOCK_MONOTONIC, _FLAGS)
            self.handlers[self._timer] = self._on_timer
            self._arm(_POLL_SECONDS)
        try:
            if steps or names:
                self._inotify = linux.call("inotify_init1", _FLAGS)
                self.handlers[self._inotify] = self._on_change
                self._add([*self._versions, *names])
        except OSError as error:
            self.close()
            raise SandboxError(
                f"cannot watch the protected paths: {error.strerror}",
                "raise the sysctls fs.inotify.max_user_instances and fs.inotify.max_user_watches",
            ) from None

    def close(self) -> None:
        while self.handlers:
            os.close(self.handlers.popitem()[0])

    def _add(self, watched: Iterable[str]) -> None:
        for directory in set(map(os.path.dirname, watched)):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                mask = _APPEARED | _ONLY_DIRECTORY
                watch = linux.call("inotify_add_watch", self._inotify, directory, mask)
                self._directories[watch] = directory

    def _on_change(self) -> list[Event]:
        try:
            data = os.read(self._inotify, 1 << 18)
        except BlockingIOError:
            return []
        appeared, offset, overflowed = set(), 0, False
        while offset < len(data):
            watch, mask, _, size = _HEADER.unpack_from(data, offset)
            offset += _HEADER.size + size
            if mask & _OVERFLOW:
                appeared |= {p for p, version in self._versions.items() if _version(p) != version}
                overflowed = True
            name = os.fsdecode(data[offset - size : offset].rstrip(b"\0"))
            appeared.add(os.path.join(self._directories.get(watch, ""), name))
        # The run ends, or the command would make it again until the host's git happened to run.
        if lines := reserved.disarm(
            self._names if overflowed else appeared & self._names, appeared
        ):
            raise SandboxError("; ".join(lines), "trust nothing that the run wrote")
        self.locked |= {path for path in self._guards.configs if f"{path}.lock" in appeared}
        appeared &= self._versions.keys()
        self._versions |= {path: _version(path) for path in appeared}
        lost = [step for step in self._steps if appeared and nearest(step.path, appeared)]
        self._add(step.path for step in lost)
        gone = self._guards.sockets.difference(sockets.live(self._guards.sockets & appeared))
        lost = [step for step in lost if step.path not in gone and paths.status(step.path)]
        self.restored.update(step.path for step in lost if step.kind == "rebind")
        return self._restore(lost)

    def _on_timer(self) -> list[Event]:
        with contextlib.suppress(BlockingIOError):
            os.read(self._timer, 8)
        start = time.thread_time()
        found = self._guards.table.new(polling=True)
        self._arm(max(_POLL_SECONDS, (time.thread_time() - start) * _POLL_SHARE))
        # A guest's kernel cannot connect to a socket of the host's.
        return self._restore([Mount("mask", path) for path in found]) if self._way_in else []

    def _arm(self, seconds: float) -> None:
        setting = struct.pack("llll", 0, 0, int(seconds), int(seconds % 1 * 1e9))
        linux.call("timerfd_settime", self._timer, 0, setting, None)

    def _restore(self, steps: list[Mount]) -> list[Event]:
        if not steps:
            return []
        from sandbox_runner.host.restore import restore  # noqa: PLC0415

        restore(steps, self._guards, self._way_in)
        return [
            {
                "domain": "filesystem",
                "decision": "allow",
                "kind": "guard",
                "path": step.path,
                "reason": "it appeared on the host during the run, and is now guarded",
            }
            for step in steps
            if step.kind != "pin"
        ]


def _version(path: str) -> tuple[int, int] | None:
    """For when events were lost. A file's inode number may be used again, so its time counts."""
    found = paths.status(path)
    return found and (found.st_ino, 0 if stat.S_ISDIR(found.st_mode) else found.st_ctime_ns)
