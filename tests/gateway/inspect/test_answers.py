import asyncio
from types import SimpleNamespace

import pytest

from sandbox_gateway.http.messages import Refusal
from sandbox_gateway.inspect import answers
from sandbox_policy.matching import by_rule
from sandbox_policy.rules import parse_rule

LONG, BRIEF, EACH = (f"GET */ {option} -> ask" for option in ("for=30m", "for=1m", ""))


class Person:
    def __init__(self):
        self.asked, self.says = [], asyncio.Queue()
        self.answers = answers.Answers(self.ask)

    async def ask(self, request, decision, body):
        self.asked.append(request.host)
        if not await self.says.get():
            raise Refusal("no")

    async def whole(self):
        return b""

    def send(self, *rules, host="a.test"):
        decisions = [by_rule(parse_rule(rule), 0) for rule in rules]
        return asyncio.create_task(
            self.answers.require(SimpleNamespace(host=host), decisions, self)
        )

    async def is_asked(self, *rules, **where):
        before, self.says = len(self.asked), asyncio.Queue()
        self.says.put_nowait(True)
        await self.send(*rules, **where)
        return len(self.asked) > before


@pytest.mark.parametrize(
    ("rules", "seconds"),
    [
        ([LONG], 1800),
        ([LONG, BRIEF], 60),
        ([BRIEF, LONG], 60),
        (["GET a.test/ -> allow", BRIEF], 60),
    ],
)
async def test_a_yes_lasts_as_long_as_the_briefer_rule_says(monkeypatch, rules, seconds):
    person = Person()
    for now, asked in ((5, True), (4 + seconds, False), (5 + seconds, True)):
        monkeypatch.setattr(answers, "_now", lambda now=now: now)
        assert await person.is_asked(*rules) == asked


async def test_a_yes_covers_no_other_host_or_rule_and_no_ceiling_that_asks_each_time():
    person = Person()
    assert await person.is_asked(LONG) and not await person.is_asked(LONG)
    assert await person.is_asked(LONG, host="x.a.test")
    assert await person.is_asked(LONG.replace("GET", "PUT"))
    assert await person.is_asked(LONG, EACH) and await person.is_asked(LONG, EACH)


async def test_a_no_covers_those_that_wait_and_a_withdrawn_question_passes_on():
    person = Person()
    first, *others = (person.send(LONG) for _ in range(4))
    await asyncio.sleep(0)
    first.cancel()
    person.says.put_nowait(False)
    results = await asyncio.gather(*others, return_exceptions=True)
    assert [type(each) for each in results] == [Refusal] * 3 and len(person.asked) == 2
    assert await person.is_asked(LONG)
