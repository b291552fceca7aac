"""Keep the guards in place while the host goes on working in the same directories.

The kernel detaches a mount when the host renames over its mount point or removes it, which is how
editors and git save. The guard is then put back. If a secret may have been read meanwhile, the run
ends.
"""

import contextlib
import fcntl
import os
import stat
import struct
import sys
import termios
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from sandbox_gateway.link.events import Event
from sandbox_policy.paths import nearest
from sandbox_runner import linux
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import exposure, paths, reserved, sockets
from sandbox_runner.host.guards import Guards
from sandbox_runner.plan.mounts import Mount

_APPEARED = exposure.MOVED_TO | exposure.CREATED
_SAVED = exposure.MOVED_TO | exposure.CLOSED_WRITE
_MASK_ADD = 0x20000000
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
        self.uncovered: set[str] = set()  # Secrets that had no mask for a moment.
        self.locked: set[str] = set()  # Protected settings that a git set out to change.
        self.handlers: dict[int, Callable[[], Iterable[Event]]] = {}
        self._steps, self._guards, self._way_in = list(steps), guards, way_in
        self._names = names
        self._versions = {step.path: _version(step.path) for step in steps}
        self._directories: dict[int, str] = {}
        self._secrets = guards.secret & self._versions.keys() if way_in else set()
        self._exposure = exposure.Exposure(self._secrets)
        self._inotify = -1
        self._followed: set[str] = set()
        self._on_save: Callable[[str], None] = lambda path: None
        if poll_sockets:
            self._timer = linux.call("timerfd_create", time.CLOCK_MONOTONIC, _FLAGS)
            self.handlers[self._timer] = self._on_timer
            self._arm(_POLL_SECONDS)
        try:
            self._add([*self._versions, *names], _APPEARED)
            self._add(self._secrets, exposure.EVENTS)
        except SandboxError:
            self.close()
            raise

    def follow(self, files: Sequence[str], on_save: Callable[[str], None]) -> None:
        """Call `on_save` with each file that is saved beside one of `files`; with "" for any."""
        self._followed, self._on_save = set(map(os.path.dirname, files)), on_save
        self._add(files, _SAVED)

    def report(self, writable: Callable[[str], bool], detours: set[str]) -> Iterator[str]:
        for path in sorted(self.uncovered):
            yield f"{path} was saved during the run, and had no mask for a moment: no open was seen"
        for path in sorted(self.locked - self.restored - detours):
            if not writable(path):
                yield (
                    f"git could not change {path}, which is protected: make that change on the host"
                )

    def close(self) -> None:
        while self.handlers:
            os.close(self.handlers.popitem()[0])

    def _add(self, watched: Iterable[str], events: int) -> None:
        try:
            for directory in set(map(os.path.dirname, watched)):
                if self._inotify < 0:
                    self._inotify = linux.call("inotify_init1", _FLAGS)
                    self.handlers[self._inotify] = self._on_change
                with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                    mask = events | _ONLY_DIRECTORY | _MASK_ADD
                    watch = linux.call("inotify_add_watch", self._inotify, directory, mask)
                    self._directories[watch] = directory
        except OSError as error:
            raise SandboxError(
                f"cannot watch the protected paths: {error.strerror}",
                "raise the sysctls fs.inotify.max_user_instances and fs.inotify.max_user_watches",
            ) from None

    def _on_change(self) -> list[Event]:
        events: list[Event] = []
        saved: set[str] = set()
        masked: set[str] = set()
        while True:
            appeared = self._read(saved)
            for path in masked - appeared:
                self._exposure.covered(path)
            for path in self._exposure.read:
                from sandbox_runner.host.restore import ended  # noqa: PLC0415

                raise ended(path, "something opened the new one before it was hidden again")
            lost = self._lost(appeared)
            events += self._restore(lost)
            # What happened to a secret until now still counts.
            if not (masked := self._secrets.intersection(step.path for step in lost)):
                break
            self.uncovered |= masked
        for path in saved:
            self._on_save(path)
        return events

    def _read(self, saved: set[str]) -> set[str]:
        """The guarded paths that have appeared, by all the events that wait."""
        waiting = fcntl.ioctl(self._inotify, termios.FIONREAD, bytes(4))
        size = int.from_bytes(waiting, sys.byteorder)
        data = os.read(self._inotify, size) if size else b""
        appeared, offset, overflowed = set(), 0, False
        while offset < len(data):
            watch, mask, cookie, size = _HEADER.unpack_from(data, offset)
            offset += _HEADER.size + size
            directory = self._directories.get(watch, "")
            path = os.path.join(directory, os.fsdecode(data[offset - size : offset].rstrip(b"\0")))
            if mask & _OVERFLOW:
                changed = {p for p, version in self._versions.items() if _version(p) != version}
                self._exposure.missed(changed)
                appeared |= changed
                saved.add("")
                overflowed = True
            if mask & _APPEARED:
                appeared.add(path)
            if mask & _SAVED and directory in self._followed:
                saved.add(path)
            if self._secrets:
                self._exposure.see(path, mask, cookie)
        # The run ends, or the command would make it again until the host's git happened to run.
        if lines := reserved.disarm(
            self._names if overflowed else appeared & self._names, appeared
        ):
            raise SandboxError("; ".join(lines), "trust nothing that the run wrote")
        self.locked |= {path for path in self._guards.configs if f"{path}.lock" in appeared}
        return appeared & self._versions.keys()

    def _lost(self, appeared: set[str]) -> list[Mount]:
        self._versions |= {path: _version(path) for path in appeared}
        lost = [step for step in self._steps if appeared and nearest(step.path, appeared)]
        self._add((step.path for step in lost), _APPEARED)
        self._add((step.path for step in lost if step.path in self._secrets), exposure.EVENTS)
        gone = self._guards.sockets.difference(sockets.live(self._guards.sockets & appeared))
        lost = [step for step in lost if step.path not in gone and paths.status(step.path)]
        # It came with its directory, in which we were not listening.
        self._exposure.read |= self._secrets.intersection(step.path for step in lost) - appeared
        self.restored.update(step.path for step in lost if step.kind == "rebind")
        return lost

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
            if step.kind not in ("pin", "detour", "show")
        ]


def _version(path: str) -> tuple[int, int] | None:
    """For when events were lost. A file's inode number may be used again, so its time counts."""
    found = paths.status(path)
    return found and (found.st_ino, 0 if stat.S_ISDIR(found.st_mode) else found.st_ctime_ns)
