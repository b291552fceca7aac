"""Budgets in Valkey, shared by gateway replicas. While it is out of reach, calls are refused.

A sandbox has one hash: `tokens` and `requests` charged so far, and a field for each call under
way, with the time at which its lease lapses. A replica renews its leases. If it is lost,
others stop waiting for its refunds, and its calls stay charged in full. Its tally is a second hash.
"""

import asyncio
import contextlib
import os
from collections.abc import Coroutine
from typing import Any

from sandbox_gateway.http.messages import Refusal
from sandbox_gateway.inspect.budget import Answer
from sandbox_policy.errors import PolicyError
from sandbox_policy.sealed import Budget

KEY_PREFIX = "sandbox-gateway:v1:budget:"
TALLY_PREFIX = "sandbox-gateway:v1:tally:"
_LEASE_SECONDS = 9
_KEEP_SECONDS = 30 * 24 * 3600
_TIMEOUT = 5.0

# The same decision as budget.judge.
_TAKE = f"""
local max_tokens, max_requests = tonumber(ARGV[1]), tonumber(ARGV[2])
local least, most, lease, known = tonumber(ARGV[3]), tonumber(ARGV[4]), ARGV[5], ARGV[6]
if known == '1' and redis.call('EXISTS', KEYS[1]) == 0 then return {{'lost', 0}} end
local now = tonumber(redis.call('TIME')[1])
local used = redis.call('HMGET', KEYS[1], 'tokens', 'requests')
local left = max_tokens - tonumber(used[1] or 0)
if tonumber(used[2] or 0) >= max_requests then return {{'requests', left}} end
if most > 0 and most > left then
    local all = redis.call('HGETALL', KEYS[1])
    for i = 1, #all, 2 do
        if all[i]:sub(1, 6) == 'lease:' and tonumber(all[i + 1]) > now then
            return {{'wait', left}}
        end
    end
    if least > left then return {{'tokens', left}} end
    most = left
end
redis.call('HINCRBY', KEYS[1], 'tokens', string.format('%.0f', most))
redis.call('HINCRBY', KEYS[1], 'requests', 1)
redis.call('HSET', KEYS[1], lease, now + {_LEASE_SECONDS})
redis.call('EXPIRE', KEYS[1], {_KEEP_SECONDS})
return {{'granted', most}}
"""
_RENEW = f"""
if redis.call('HEXISTS', KEYS[1], ARGV[1]) == 1 then
    redis.call('HSET', KEYS[1], ARGV[1], redis.call('TIME')[1] + {_LEASE_SECONDS})
end
"""
# Only the first of several tries finds the lease, so a correction is never applied twice.
_SETTLE = """
if redis.call('HDEL', KEYS[1], ARGV[1]) == 1 then
    redis.call('HINCRBY', KEYS[1], 'tokens', ARGV[2])
    redis.call('HINCRBY', KEYS[1], 'requests', ARGV[3])
end
"""
_COUNT = f"""
if ARGV[4] == '1' and redis.call('EXISTS', KEYS[1]) == 0 then return -1 end
local before = redis.call('HINCRBY', KEYS[1], ARGV[1], 0)
if before + tonumber(ARGV[2]) <= tonumber(ARGV[3]) then
    redis.call('HINCRBY', KEYS[1], ARGV[1], ARGV[2])
end
redis.call('EXPIRE', KEYS[1], {_KEEP_SECONDS})
return before
"""


class ValkeyStore:
    """One per process. Called with a sandbox's id, it gives that sandbox's ledger."""

    def __init__(self, url: str) -> None:
        try:
            from valkey import ValkeyError  # noqa: PLC0415
            from valkey.asyncio import BlockingConnectionPool, Valkey  # noqa: PLC0415
        except ImportError:
            raise PolicyError(
                "a shared budget store needs the valkey package",
                "install sandbox-gateway with its valkey extra",
            ) from None
        try:
            pool = BlockingConnectionPool.from_url(url, max_connections=16, timeout=None)
        except ValueError:
            raise PolicyError(  # The URL may have a password, so it is not shown.
                "the budget store's address is not a Valkey URL",
                "write valkey://HOST:PORT, valkeys://HOST:PORT for TLS, or unix:///PATH",
            ) from None
        self._client: Any = Valkey(connection_pool=pool)
        self._errors = (ValkeyError, OSError)
        self._tasks: set[asyncio.Task[Any]] = set()

    def __call__(self, sandbox_id: str) -> "ValkeyLedger":
        return ValkeyLedger(self, KEY_PREFIX + sandbox_id)

    def tally(self, sandbox_id: str) -> "ValkeyTally":
        return ValkeyTally(self, TALLY_PREFIX + sandbox_id)

    async def close(self) -> None:
        """Give the last refunds a moment to arrive."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_TIMEOUT)
        for task in self._tasks:
            task.cancel()
        await self._client.connection_pool.disconnect()

    async def run(self, script: str, key: str, *arguments: int | str) -> Any:
        try:
            async with asyncio.timeout(_TIMEOUT):
                return await self._client.eval(script, 1, key, *arguments)
        except self._errors as error:
            cause = type(error).__name__
            reason = f"the budget store is out of reach ({cause}), so the call cannot be counted"
            raise Refusal(reason, 503, violation=False) from None

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


class ValkeyTally:
    def __init__(self, store: ValkeyStore, key: str) -> None:
        self._store, self._key = store, key
        self._known = False  # As for a ledger.

    async def count(self, key: str, more: int, most: int) -> int:
        before: int = await self._store.run(_COUNT, self._key, key, more, most, int(self._known))
        if before < 0:
            raise Refusal("the budget store has lost this sandbox's counts", violation=False)
        self._known = True
        return before


class ValkeyLedger:
    def __init__(self, store: ValkeyStore, key: str) -> None:
        self._store, self._key = store, key
        self._known = False  # Once the counters were seen, their absence means they were lost.
        # Sandboxes share the store's connections, so few of one's waiting calls ask at a time.
        self._asking = asyncio.Semaphore(4)
        self._renewals: dict[str, asyncio.Task[Any]] = {}

    async def take(self, budget: Budget, least: int, most: int) -> Answer:
        lease = f"lease:{os.urandom(12).hex()}"
        arguments = (budget.tokens, budget.requests, least, most, lease, int(self._known))
        verdict, tokens = await self._store.run(_TAKE, self._key, *arguments)
        if verdict == b"lost":
            raise Refusal("the budget store has lost this sandbox's counts", violation=False)
        if verdict == b"granted":
            self._known = True
            self._renewals[lease] = self._store.spawn(self._renew(lease))
        return Answer(verdict.decode(), tokens, lease)

    def settle(self, lease: str, tokens: int, requests: int) -> None:
        self._renewals.pop(lease).cancel()
        self._store.spawn(self._settle(lease, tokens, requests))

    async def changed(self) -> None:
        async with self._asking:
            await asyncio.sleep(0.1)

    async def _renew(self, lease: str) -> None:
        while True:
            await asyncio.sleep(_LEASE_SECONDS / 3)
            with contextlib.suppress(Refusal):
                await self._store.run(_RENEW, self._key, lease)

    async def _settle(self, lease: str, tokens: int, requests: int) -> None:
        for pause in (0, 1, 2, 4, 8, 15, 30, 60):  # After that the call stays charged in full.
            await asyncio.sleep(pause)
            with contextlib.suppress(Refusal):
                await self._store.run(_SETTLE, self._key, lease, tokens, requests)
                return
