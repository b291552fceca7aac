"""One budget for the worker processes of one gateway, in a memory file made before they fork."""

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
    def __init__(self) -> None:
        self._fd = memfd_create("budget")
        os.ftruncate(self._fd, _COUNTS.size)
        self._under_way = 0  # In this process.

    async def take(self, budget: Budget, least: int, most: int) -> Answer:
        with self._counts() as counts:
            answer = judge(budget, counts[0], counts[1], self._busy(), least, most)
            if answer.verdict == "granted":
                counts[0] += answer.tokens
                counts[1] += 1
                self._under_way += 1
                fcntl.lockf(self._fd, fcntl.LOCK_SH, 1, _BUSY)
            return answer

    def settle(self, lease: str, tokens: int, requests: int) -> None:
        with self._counts() as counts:
            counts[0] += tokens
            counts[1] += requests
            self._under_way -= 1
            if not self._under_way:
                fcntl.lockf(self._fd, fcntl.LOCK_UN, 1, _BUSY)

    async def changed(self) -> None:
        await asyncio.sleep(0.05)

    def _busy(self) -> bool:
        if self._under_way:
            return True
        try:
            fcntl.lockf(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, _BUSY)
        except (BlockingIOError, PermissionError):
            return True
        fcntl.lockf(self._fd, fcntl.LOCK_UN, 1, _BUSY)
        return False

    @contextlib.contextmanager
    def _counts(self) -> Iterator[list[int]]:
        fcntl.lockf(self._fd, fcntl.LOCK_EX, 1, _MUTEX)
        try:
            counts = list(_COUNTS.unpack(os.pread(self._fd, _COUNTS.size, 0)))
            yield counts
            os.pwrite(self._fd, _COUNTS.pack(*counts), 0)
        finally:
            fcntl.lockf(self._fd, fcntl.LOCK_UN, 1, _MUTEX)
