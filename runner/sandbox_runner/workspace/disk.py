"""`process.limits.disk`: the sandbox's private files go on disk, under a cap of their own.

Root gives them a filesystem of that size. No other user can mount one, so theirs go in a folder
that is measured, and the run ends when it has grown past the cap.
"""

import errno
import os
import stat
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from sandbox_gateway.link.events import Event
from sandbox_policy.sealed import Policy
from sandbox_runner import linux
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import joined
from sandbox_runner.inside import mounts
from sandbox_runner.plan.mounts import Mount
from sandbox_runner.workspace import loop

_LOOK_SECONDS = 0.1  # At the host's free space, which costs one call.
_MEASURE_SECONDS = 10  # At the latest: another program may free space as fast as this takes it.
_LEAST = 4096  # What any file counts as, so that empty ones cannot use up the host's inodes.
_FOLIO = 2 << 20  # ext4 may refuse a write of up to this much whole.
_DEEPEST = 512
_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class Disk:
    """Call `hand_off`, then `watch` once the sandbox is built."""

    def __init__(self, policy: Policy, folder: str) -> None:
        """`folder` is empty, and goes when the sandbox does."""
        if policy.runtime == "microvm":
            raise SandboxError(
                "runtime: microvm cannot enforce process.limits.disk: its /tmp is in the guest",
                "remove that limit, or use runtime: namespaces or gvisor",
            )
        self._limits, self._folder = policy.process.limits, folder
        self.fd = -1  # Its top, which has a layer for each private place.
        self._is_measured = False
        self._has_passed = False
        self._failure = "the run was ended, as its files have passed process.limits.disk"
        self._closing = threading.Event()
        self._thread: threading.Thread | None = None
        self._wake = os.eventfd(0)

    def hand_off(
        self, message: dict[str, Any], fds: list[int], host_ids: tuple[int, int] | None
    ) -> list[str]:
        """Add the disk to what `Files.handoff` returned. Say if it is capped less tightly."""
        message["mounts"] = [Mount("disk", "/", self._folder), *message["mounts"]]
        if host_ids is None:
            weaker = self._measured("only root can mount a filesystem of that size")
            found = os.fstat(self.fd)
            message["sources"][self._folder] = found.st_dev, found.st_ino
            return weaker
        try:
            self.fd = loop.filesystem(self._limits.disk, self._folder, host_ids)
            tree, weaker = os.dup(self.fd), []
        except (OSError, SandboxError) as error:
            why = error.cause if isinstance(error, SandboxError) else error
            weaker = self._measured(f"no filesystem of that size could be made ({why})")
            os.chown(self._folder, *host_ids)
            tree = mounts.clone(self._folder)
        message["sources"][self._folder] = len(fds)
        fds.append(tree)
        return weaker

    def watch(self, inside: Sequence[int]) -> dict[int, Callable[[], Iterable[Event]]]:
        """`inside` are the sandbox's scratch space, pins, and user and mount namespaces."""
        if not self._is_measured:
            return {}
        self._thread = threading.Thread(target=self._watch, args=inside[2:], daemon=True)
        self._thread.start()
        return {self._wake: self._end_the_run}

    def is_full(self) -> bool:
        if self._is_measured:
            return self._has_passed
        status = os.statvfs(self.fd)
        return status.f_bavail * status.f_frsize < _FOLIO or not status.f_favail

    def close(self) -> None:
        self._closing.set()
        if self._thread:
            self._thread.join()
        for fd in {self.fd, self._wake} - {-1}:
            os.close(fd)
        self.fd = self._wake = -1

    def _measured(self, why: str) -> list[str]:
        self.fd, self._is_measured = os.open(self._folder, _DIRECTORY), True
        return [f"`disk` is measured, as {why}: a burst can pass the cap, and then the run ends"]

    def _end_the_run(self) -> Iterable[Event]:
        raise SandboxError(self._failure, "write less, or raise process.limits.disk")

    def _watch(self, user: int, mount: int) -> None:
        try:
            self._wait_until_full(lambda: joined.call(user, self._job(mount), [self.fd, mount]))
        except Exception as error:  # What cannot be measured may not grow.
            self._failure = f"process.limits.disk cannot be measured: {error}"
        os.eventfd_write(self._wake, 1)

    def _job(self, mount: int) -> Callable[[], int]:
        return lambda: _used(self.fd, set(), 0) + _held(mount)

    def _wait_until_full(self, measure: Callable[[], int]) -> None:
        """Measure only when the host has lost as much space as the sandbox had left."""
        room, free, due = self._limits.disk, self._free(), time.monotonic() + _MEASURE_SECONDS
        pause = _LOOK_SECONDS
        while not self._closing.wait(pause):
            before, free, pause = free, self._free(), _LOOK_SECONDS
            room -= sum(max(old - new, 0) for old, new in zip(before, free, strict=True))
            if room < 0 or time.monotonic() > due:
                began = time.monotonic()
                if (room := self._limits.disk - measure()) < 0:
                    self._has_passed = True
                    return
                took = time.monotonic() - began
                pause = max(pause, took)  # Half a core at most.
                due = time.monotonic() + max(_MEASURE_SECONDS, 50 * took)

    def _free(self) -> tuple[int, int]:
        status = os.statvfs(self.fd)
        return status.f_bfree * status.f_frsize, status.f_ffree * _LEAST


def _used(top: int, linked: set[int], depth: int) -> int:
    """Bytes under `top`, which changes as we look. No link is followed."""
    if depth > _DEEPEST:
        raise SandboxError(f"it has folders more than {_DEEPEST} deep")
    total = 0
    with os.scandir(top) as entries:
        for entry in entries:
            try:
                found = entry.stat(follow_symlinks=False)
                if stat.S_ISDIR(found.st_mode):
                    with linux.closing(os.open(entry.name, _DIRECTORY, dir_fd=top)) as below:
                        total += _used(below, linked, depth + 1)
                elif found.st_ino in linked:
                    continue
                elif found.st_nlink > 1:
                    linked.add(found.st_ino)
                total += max(found.st_blocks * 512, _LEAST)
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                    raise
    return total


def _held(mount: int) -> int:
    """Bytes of files that have no name, and that a process of the sandbox has open."""
    linux.call("setns", mount, linux.CLONE_NEWNS)
    with open("/proc/1/mountinfo", "rb") as table:
        rows = [line.split() for line in table]
    layered = {row[0] for row in rows if b"volatile" in row[-1]}  # Only the disk's layers are.
    held = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            for fd in os.listdir(f"/proc/{pid}/fd"):
                with suppress(OSError):
                    found = os.stat(f"/proc/{pid}/fd/{fd}")
                    if not found.st_nlink and _mount_of(pid, fd) in layered:
                        held[found.st_dev, found.st_ino] = found.st_blocks * 512
    return sum(held.values())


def _mount_of(pid: str, fd: str) -> bytes:
    with open(f"/proc/{pid}/fdinfo/{fd}", "rb") as file:
        return next((line.split()[1] for line in file if line.startswith(b"mnt_id:")), b"")
