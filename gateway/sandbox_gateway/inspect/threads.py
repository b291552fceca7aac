"""Slow work on a body. Sandboxes share the event loop, so each does it on a thread of its own."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from contextvars import ContextVar
from typing import Any, TypeVar

SMALL = 32 << 10  # Up to this many bytes of JSON are read on the loop.

# Set for the task that admits a request. In a common pool, one sandbox could take every thread.
thread: ContextVar[Executor | None] = ContextVar("thread", default=None)

_Result = TypeVar("_Result")


async def in_thread(work: Callable[..., _Result], *values: Any, quick: bool = False) -> _Result:
    if quick:
        return work(*values)
    return await asyncio.get_running_loop().run_in_executor(thread.get(), work, *values)
