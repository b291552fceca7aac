"""A sandbox's counts that only rise: the bytes sent under each bound, and its marks."""

import hashlib
from collections.abc import Awaitable
from functools import lru_cache
from typing import Protocol


class Tally(Protocol):
    def count(self, key: str, more: int, most: int) -> int | Awaitable[int]:
        """Atomically add `more`, unless that would pass `most`. Gives the count as it was.

        By then the sum outlives this process, wherever the sandbox can. May raise Refusal.
        """


@lru_cache(maxsize=4096)
def key_for(name: str) -> str:
    """Sixteen characters. Stored counts go by it, so it has their version."""
    return hashlib.sha256(f"v1 {name}".encode()).hexdigest()[:16]


async def counted(answer: int | Awaitable[int]) -> int:
    return answer if isinstance(answer, int) else await answer


class MemoryTally:
    def __init__(self) -> None:
        self.counts: dict[str, int] = {}

    def count(self, key: str, more: int, most: int) -> int:
        before = self.counts.get(key, 0)
        if more and before + more <= most:
            self.counts[key] = before + more
        return before
