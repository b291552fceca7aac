"""A budget that outlives a worker, in a memory file that several processes may have."""

import asyncio
import contextlib
import fcntl
import os
import struct
from collections.abc import Iterator

from sandbox_certs.memfd import memfd_create
from sandbox_gateway.inspect.budget import Answer, judge
from sandbox_policy.sealed import Budget

_COUNTS = struct.Struct("qq")
# Bytes to lock. The kernel drops a dead worker's locks, so nobody waits for its refunds.
_MUTEX, _BUSY = 0, 1


class WorkersLedger:
    def __init__(self, fd: int | None = None, at: int = 0) -> None:
        """`fd` is a file with the counts `at` that offset. `close` closes it."""
        if fd is None:
            os.ftruncate(fd := memfd_create("budget"), _COUNTS.size)
        self._fd, self._at = fd, at
        self._under_way = 0  # In this process.

    async def take(self, budget: Budget, least: int, most: int) -> Answer:
        with self._counts() as counts:
            answer = judge(budget, counts[0], counts[1], self._busy(), least, most)
            if answer.verdict == "granted":
                counts[0] += answer.tokens
                counts[1] += 1
                self._under_way += 1
                fcntl.lockf(self._fd, fcntl.LOCK_SH, 1, self._at + _BUSY)
            return answer

    def settle(self, lease: str, tokens: int, requests: int) -> None:
        if self._fd < 0:  # The call stays charged in full.
            return
        with self._counts() as counts:
            counts[0] += tokens
            counts[1] += requests
            self._under_way -= 1
            if not self._under_way:
                fcntl.lockf(self._fd, fcntl.LOCK_UN, 1, self._at + _BUSY)

    async def changed(self) -> None:
        await asyncio.sleep(0.05)

    def close(self) -> None:
        os.close(self._fd)
        self._fd = -1

    def _busy(self) -> bool:
        if self._under_way:
            return True
        try:
            fcntl.lockf(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, self._at + _BUSY)
        except (BlockingIOError, PermissionError):
            return True
        fcntl.lockf(self._fd, fcntl.LOCK_UN, 1, self._at + _BUSY)
        return False

    @contextlib.contextmanager
    def _counts(self) -> Iterator[list[int]]:
        fcntl.lockf(self._fd, fcntl.LOCK_EX, 1, self._at + _MUTEX)
        try:
            counts = list(_COUNTS.unpack(os.pread(self._fd, _COUNTS.size, self._at)))
            yield counts
            os.pwrite(self._fd, _COUNTS.pack(*counts), self._at)
        finally:
            fcntl.lockf(self._fd, fcntl.LOCK_UN, 1, self._at + _MUTEX)
