"""`age=` at the download. The policy and the file's name say which index dates it."""

import asyncio
import time
from datetime import UTC, datetime
from math import inf
from weakref import WeakValueDictionary

from sandbox_gateway.http.messages import Refusal, Request, origin
from sandbox_gateway.inspect.packages.hiding import Dates
from sandbox_gateway.inspect.packages.own import OwnRequest
from sandbox_gateway.proxy.pipeline import Pipeline
from sandbox_policy.canonical import parse_url
from sandbox_policy.ceiling import refuses
from sandbox_policy.options import format_age
from sandbox_policy.packages import Release, file_path, location, packument_path
from sandbox_policy.rules import Rule
from sandbox_policy.sealed import Policy

_MOST_KEPT = 200_000  # Dates, for one sandbox.


def python_indexes(policy: Policy) -> list[str]:
    """The rules with `age=` whose path ends in /simple; failing those, /simple on a whole host."""
    rules = [r for r in policy.network.rules if r.age and "*" not in r.host + "".join(r.segments)]
    places = [(origin(rule.scheme, rule.host, rule.port), rule.segments) for rule in rules]
    named = [(host, path) for host, path in places if path[-1:] in (("simple",), ("+simple",))]
    named = named or [(host, ("simple",)) for host, path in places if not path]
    return list(dict.fromkeys("/".join((host, *path)) for host, path in named))


class Calendar:
    """The dates that indexes have given one sandbox, kept by the page that gave them."""

    def __init__(self) -> None:
        self._pages: dict[str, Dates] = {}
        self._count = 0
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def learn(self, page: str, dates: Dates) -> None:
        self._count += len(dates) - len(self._pages.pop(page, {}))
        while self._count > _MOST_KEPT and self._pages:
            self._count -= len(self._pages.pop(next(iter(self._pages))))
        if dates:
            self._pages[page] = dates

    async def check(
        self, pipeline: Pipeline, indexes: list[str], rule: Rule, request: Request, release: Release
    ) -> None:
        """Refuses unless a page that the sandbox did not choose says that it is old enough."""
        host = request.url.removesuffix(request.path)
        if release.kind == "npm":
            pages, key = [host + packument_path(request.path, release)], str(release)
        else:
            pages = [f"{index}/{release.name}/" for index in indexes]
            key = location(host + file_path(request.path))
        faults = []
        # The page that the client has just read comes first, which spares the others a request.
        for page in sorted(pages, key=lambda page: self._known(page, key) == inf):
            async with self._turns.setdefault(page, asyncio.Lock()):
                if self._known(page, key) == inf:
                    faults.append(f"{page}: {await _read(pipeline, page, request)}")
                date = self._known(page, key)
            if date <= time.time() - rule.age:
                return
            if date < inf:
                day = datetime.fromtimestamp(date, UTC).isoformat(" ", "minutes")
                reason = f"this file of {release.name} {release.version} was published {day}"
                reason += f", under {format_age(rule.age)} ago; choose an older release"
                raise Refusal(reason, event={"rule": str(rule)})
        why = "; ".join(faults) or "no rule with `age=` names a Python index, ending in /simple"
        reason = f"`age=` found no date for this file ({why})"
        raise Refusal(reason, violation=False, event={"rule": str(rule)})

    def _known(self, page: str, key: str) -> float:
        return self._pages.get(location(page), {}).get(key, inf)


async def _read(pipeline: Pipeline, page: str, download: Request) -> str:
    """The page's own rule has `age=`, so its dates are learnt as it passes."""
    url = parse_url(page)
    decisions = pipeline.policy.judge("GET", *url, ())
    if refuses(decisions[-1]) or not any(each.rule and each.rule.age for each in decisions):
        return "no rule with `age=` allows it"
    same = url[:3] == (download.scheme, download.host, download.port)
    login = [field for field in download.headers if same and field[0] == b"authorization"]
    return await OwnRequest(pipeline).get(page, login)
