"""A user's day: what it is charged, when it is renewed, and the file that keeps it."""

import pytest

from sandbox_gateway.http.messages import Refusal
from sandbox_gateway.inspect.budget import MemoryLedger
from sandbox_gateway.sandbox import daily_budget
from sandbox_gateway.sandbox.daily_budget import DailyLedger, DaysFile
from sandbox_policy.errors import PolicyError
from sandbox_policy.sealed import Budget

DAILY = Budget(tokens=1000, requests=100)


def sandbox(days, uid=1):
    return DailyLedger(days, uid, DAILY, MemoryLedger())


async def spend(ledger, used, budget=DAILY):
    """Returns what was granted to a call that could have used anything."""
    grant = await ledger.take(budget, 10, 5000)
    ledger.settle(grant.lease, used - grant.tokens, 0)
    return grant.tokens


async def test_the_day_is_charged_what_was_used_whatever_a_sandbox_may_have(tmp_path):
    days = DaysFile(str(tmp_path / "budgets"))
    assert await spend(sandbox(days), 100, Budget(300, 1)) == 300
    assert (await sandbox(days).take(Budget(5, 1), 10, 5000)).verdict == "tokens"
    again = DaysFile(str(tmp_path / "budgets"))
    assert await spend(sandbox(again), 895, Budget(10**9, 1)) == 900
    with pytest.raises(Refusal, match="1000 tokens a day is spent: 5 are left"):
        await spend(sandbox(again), 0)
    assert await spend(sandbox(again, uid=2), 0) == 1000


async def test_a_call_waits_for_the_refund_of_its_users_other_sandbox_alone():
    days = DaysFile(None)
    await sandbox(days).take(DAILY, 10, 5000)
    assert (await sandbox(days).take(DAILY, 10, 5000)).verdict == "wait"
    assert (await sandbox(days, uid=2).take(DAILY, 10, 5000)).verdict == "granted"


async def test_midnight_renews_it_and_a_refund_goes_to_the_day_of_its_call(tmp_path, monkeypatch):
    days, day = DaysFile(str(tmp_path / "budgets")), 20_000
    monkeypatch.setattr(daily_budget, "today", lambda: day)
    ledger, wide = sandbox(days), Budget(10**9, 100)
    late = await ledger.take(wide, 10, 1000)
    day += 1
    assert await spend(ledger, 400, wide) == 1000
    ledger.settle(late.lease, -1000, 0)
    assert await spend(ledger, 0, wide) == 600
    for _ in range(30):
        day += 1
        assert await spend(ledger, 1000, wide) == 1000
    assert (tmp_path / "budgets").stat().st_size == 32 * 9


def test_another_file_is_refused_and_left_as_it_is(tmp_path):
    (path := tmp_path / "budgets").write_text("notes")
    with pytest.raises(PolicyError, match="not a file of budgets"):
        DaysFile(str(path))
    assert path.read_text() == "notes"
