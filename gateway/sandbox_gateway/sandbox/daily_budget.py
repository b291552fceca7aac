"""A user's budget for the UTC day, on which all of that user's sandboxes draw.

Without Valkey it is counted in one file that only the gateway has:

    0    `_HEADER`, with the version
    32   records of a day, a uid and the counts of a `WorkersLedger`. Old ones are used again.
"""

import fcntl
import itertools
import os
import struct
import time
from collections.abc import Callable

from sandbox_certs.memfd import memfd_create
from sandbox_gateway.http.messages import Refusal
from sandbox_gateway.inspect.budget import Answer, Ledger
from sandbox_gateway.sandbox.shared_budget import WorkersLedger
from sandbox_policy.errors import PolicyError
from sandbox_policy.sealed import Budget

Days = Callable[[int, int], Ledger]  # From a uid and a day.

_RECORD = struct.Struct("qqqq")
_COUNTS_AT = 16
_HEADER = b"sandbox-gateway budgets 1\n".ljust(_RECORD.size, b"\0")
_KEPT_DAYS = 7  # By then no call of that day is left to be refunded.


def today() -> int:
    return int(time.time() // 86400)


class DaysFile:
    """Made before the workers are. With no `path`, it ends with `serve`."""

    def __init__(self, path: str | None) -> None:
        try:
            flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
            self._fd = os.open(path, flags, 0o600) if path else memfd_create("budgets")
            if not (size := os.fstat(self._fd).st_size):
                os.pwrite(self._fd, _HEADER, 0)
            is_ours = os.pread(self._fd, len(_HEADER), 0) == _HEADER and not size % _RECORD.size
        except OSError as error:
            cause = f"cannot keep budgets in {path}: {error.strerror}"
            raise PolicyError(cause, "give --state-dir a folder of this user's") from None
        if not is_ours:
            raise PolicyError(
                f"{path} is not a file of budgets that this release reads",
                "move it away, which clears what was spent today",
            )
        # Locks are a process's, so each record has one ledger in it.
        self._ledgers: dict[tuple[int, int], WorkersLedger] = {}

    def __call__(self, uid: int, day: int) -> Ledger:
        if (day, uid) not in self._ledgers:
            self._ledgers = {k: v for k, v in self._ledgers.items() if k[0] >= day - 1}
            self._ledgers[day, uid] = WorkersLedger(self._fd, self._place(day, uid) + _COUNTS_AT)
        return self._ledgers[day, uid]

    def _place(self, day: int, uid: int) -> int:
        fcntl.lockf(self._fd, fcntl.LOCK_EX, 1, 0)
        try:
            free = end = os.fstat(self._fd).st_size
            records = _RECORD.iter_unpack(os.pread(self._fd, end, _RECORD.size))
            for number, (its_day, its_uid, _, _) in enumerate(records, 1):
                if (its_day, its_uid) == (day, uid):
                    return number * _RECORD.size
                if its_day < day - _KEPT_DAYS:
                    free = number * _RECORD.size
            os.pwrite(self._fd, _RECORD.pack(day, uid, 0, 0), free)
            return free
        finally:
            fcntl.lockf(self._fd, fcntl.LOCK_UN, 1, 0)


class DailyLedger:
    """A call must fit its user's day, and then its sandbox's budget.

    The user can change the second at will. So the day is charged first and settled first, against
    the gateway's own `daily`.
    """

    def __init__(self, days: Days, uid: int, daily: Budget, own: Ledger) -> None:
        self._days, self._uid, self._daily, self._own = days, uid, daily, own
        self._current: tuple[int, Ledger] | None = None
        self._leases: dict[str, tuple[Ledger, Answer, Answer]] = {}
        self._numbers = itertools.count()

    async def take(self, budget: Budget, least: int, most: int) -> Answer:
        try:
            day = self._today()
            outer = await day.take(self._daily, least, most)
        except OSError as error:
            reason = f"the call cannot be counted ({error.strerror})"
            raise Refusal(reason, 503, violation=False) from None
        if outer.verdict == "wait":
            return outer
        if outer.verdict != "granted":
            raise self._spent(outer, least)
        inner = None
        try:
            inner = await self._own.take(budget, least, outer.tokens)
        finally:
            if inner is None or inner.verdict != "granted":
                day.settle(outer.lease, -outer.tokens, -1)
        if inner.verdict != "granted":
            return inner
        lease = str(next(self._numbers))
        self._leases[lease] = day, outer, inner
        return inner._replace(lease=lease)

    def settle(self, lease: str, tokens: int, requests: int) -> None:
        day, outer, inner = self._leases.pop(lease)  # The day on which the call began.
        day.settle(outer.lease, inner.tokens + tokens - outer.tokens, requests)
        self._own.settle(inner.lease, tokens, requests)

    async def changed(self) -> None:
        await self._today().changed()

    def _today(self) -> Ledger:
        day = today()
        if self._current is None or self._current[0] != day:
            self._current = day, self._days(self._uid, day)
        return self._current[1]

    def _spent(self, answer: Answer, least: int) -> Refusal:
        unit = answer.verdict
        reason = f"your budget of {getattr(self._daily, unit)} {unit} a day is spent"
        if unit == "tokens":
            reason += f": {max(answer.tokens, 0)} are left, and this call needs about {least}"
        reason += ". The gateway renews it at 00:00 UTC"
        return Refusal(reason, violation=False, event={"rule": f"inference.budget.{unit}"})
