"""One sandbox's finders: what a finding does to a request, and its removal from the log."""

import asyncio
import base64
import re
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, cast

from sandbox_gateway.http.messages import Refusal, Request
from sandbox_gateway.inspect.answers import Ask
from sandbox_gateway.inspect.leaks.finder import Finder, Values, shapes_finder
from sandbox_gateway.inspect.leaks.search import Search, names_in
from sandbox_gateway.inspect.leaks.spellings import WINDOW
from sandbox_gateway.inspect.leaks.unpack import Unpacker
from sandbox_gateway.link.events import Event
from sandbox_gateway.link.messages import Sought
from sandbox_gateway.link.wire import SAME_RELEASE, LinkError
from sandbox_gateway.proxy.outflow import Check, Part
from sandbox_policy.matching import Decision
from sandbox_policy.sealed import Leaks, Policy

WITHHELD = "[withheld]"
UNREAD = "a Content-Encoding that cannot be read"
_MILDEST_FIRST = ("log", "ask", "deny")
_CODINGS = {b"": 0, b"identity": 0, b"gzip": 31, b"x-gzip": 31, b"deflate": 15}
_BASIC = re.compile(rb": *basic +([a-z0-9+/]+=*)", re.IGNORECASE)
_PLACES = {"head": "URL or headers", "control": "control frame"}
# The fields of an event in which the sandbox's own words can stand.
_QUOTING = ("url", "method", "reason", "host", "hint", "error", "model", "refs", "altered")
_STEPS = 16  # After these, other connections go first.
_NAMED = 32  # In one event.


class Lookout:
    """`sought` has what the run read for `policy`, and `above` what `serve` read for `ceiling`.

    Making one compiles, which takes a while.
    """

    def __init__(
        self, policy: Policy, sought: Sought, ceiling: Policy | None, above: Sought
    ) -> None:
        self.actions = {UNREAD: "log"}  # By the name of a finding. The stricter policy's.
        values: dict[tuple[str, bytes], None] = {}
        shapes: list[list[str]] = []
        for owner, read in ((policy, sought), (ceiling, above)):
            if not (owner and (leaks := owner.network.leaks)):
                continue
            named = _part(read, "canaries") if leaks.canaries else []
            if "hidden" in leaks.find:  # A ceiling's covers the files that the run hides, too.
                named = [*named, *_part(sought, "hidden"), *_part(read, "hidden")]
            values |= dict.fromkeys((name, bytes.fromhex(value)) for name, value in named)
            if "patterns" in leaks.find:
                shapes = _part(read, "patterns")
                named = [*named, *shapes]
            self._bind(leaks, [UNREAD, *(name for name, _ in named)])
        self.finders: list[Finder] = [Values(list(values))] if values else []
        self.shapes = {name for name, _ in shapes}
        if shapes:
            self.finders.append(shapes_finder(tuple((name, shape) for name, shape in shapes)))

    def for_sandbox(self, ask: Ask | None) -> Callable[[Request, Decision], Check]:
        return partial(Look, self, ask, set())

    def is_clean(self, request: Request) -> bool:
        """Whether it is only a head, with nothing in it. To check it would cost more than this."""
        if request.length != 0 or request.method == "WS":
            return False
        line = f"{request.method} {request.host} {request.path}?{request.query}".encode()
        return not self.suspects(b"\r\n".join([line, *map(b": ".join, request.headers)]))

    def suspects(self, head: bytes) -> bytes:
        """The text to search, or nothing if no finder has a hit in it."""
        text = head + _passwords(head) if b"basic " in head.lower() else head
        for finder in self.finders:
            if finder.hits(text):
                return text
        return b""

    def _bind(self, leaks: Leaks, names: list[str]) -> None:
        for name in names:
            both = leaks.action, self.actions.get(name, "log")
            self.actions[name] = max(both, key=_MILDEST_FIRST.index)

    def holds(self, text: str) -> bool:
        data = text.encode(errors="replace")
        for finder in self.finders:
            if (hits := finder.hits(data)) and any(finder.names(data, hits)):
                return True
        return False

    def withheld(self, event: Event) -> Event:
        """Whatever its verdict, and whether or not a check saw its request.

        `event` stays as it is: a refusal quotes it, and would tell the command of a right guess.
        """
        fields = cast("dict[str, Any]", event)
        if not self.holds("\n".join([str(fields[key]) for key in _QUOTING if key in fields])):
            return event
        fields = fields.copy()
        for key in _QUOTING:
            if key not in fields or not self.holds(str(value := fields[key])):
                continue
            if key == "hint":  # It would be taken for a rule.
                del fields[key]
            elif key == "url":
                origin = "/".join(value.split("/")[:3])
                fields[key] = WITHHELD if self.holds(origin) else f"{origin}/{WITHHELD}"
            else:
                fields[key] = [WITHHELD] if isinstance(value, list) else WITHHELD
        return cast("Event", fields)


def _part(sought: Sought, key: str) -> list[list[str]]:
    if key not in sought:
        raise LinkError(f"network.leaks needs `{key}`, and the run did not send it", SAME_RELEASE)
    return sought[key]


class Look(Check):
    """At one request. `approved` has each host and name to which a person has said yes."""

    _search: Search | None = None
    _held = b""
    _found: tuple[str, ...] = ()

    def __init__(
        self,
        lookout: Lookout,
        ask: Ask | None,
        approved: set[tuple[str, str]],
        request: Request,
        decision: Decision,
    ) -> None:
        self._lookout, self._ask, self._yes = lookout, ask, approved
        self._request, self._decision = request, decision

    def see(self, part: Part, data: bytes, end: bool) -> bytes | Awaitable[bytes]:
        if part == "body" or part == "message":
            steps = self._stream(data)
            data, self._held = self._held + data, b""
            # The start of a secret must wait for its end. But a body of no stated length may be
            # one side of a conversation, which would then never go on.
            if not end and (part == "message" or self._request.length is not None):
                data, self._held = data[:-WINDOW], data[-WINDOW:]
        elif text := self._lookout.suspects(data):
            steps = names_in(self._lookout.finders, text)
        else:
            return data
        first = list(islice(steps, _STEPS))
        if len(first) == _STEPS:
            return self._later(part, data, first, steps)
        asking = self._judge(part, first)
        return self._approved(part, data, asking) if asking else data

    def close(self) -> Event:
        return {"leaks": list(self._found[:_NAMED])} if self._found else {}

    def _stream(self, data: bytes) -> Iterator[str]:
        if not data:
            return
        if self._search is None:  # Only now: an inspection may have decoded the body.
            request = self._request
            coding = _CODINGS.get((request.header(b"content-encoding") or b"").strip().lower())
            unpacker = Unpacker(coding or 0, request.path.endswith("/git-receive-pack"))
            unpacker.broken = coding is None
            self._search = Search(self._lookout.finders, unpacker)
        yield from self._search.feed(data)
        if self._search.unpacker.broken:
            yield UNREAD

    async def _later(self, part: Part, data: bytes, names: list[str], rest: Iterator[str]) -> bytes:
        while names:
            await self._approved(part, data, self._judge(part, names))
            await asyncio.sleep(0)
            names = list(islice(rest, _STEPS))
        return data

    def _judge(self, part: Part, names: list[str]) -> list[str]:
        """Raises if one of them is denied. Returns those that a person must still approve."""
        lookout = self._lookout
        new = [name for name in dict.fromkeys(names) if name and name not in self._found]
        self._found += tuple(new)
        for name in new:
            action = lookout.actions[name]
            if action == "deny" or (action == "ask" and self._ask is None):
                # The command is not told which hidden file it was, nor that it was a canary.
                known = name == UNREAD or name in lookout.shapes
                what = name if known else "a secret, which the audit log names"
                reason = f"network.leaks found, in its {_PLACES.get(part, part)}, {what}"
                # An agent that read the secret in this reply would have its next prompt refused.
                event = None if name == UNREAD else lookout.withheld({"url": self._request.url})
                raise Refusal(reason, violation=name != UNREAD, event=event)
        asking = (name for name in new if lookout.actions[name] == "ask")
        return [name for name in asking if (self._request.host, name) not in self._yes]

    async def _approved(self, part: Part, data: bytes, names: list[str]) -> bytes:
        if names and self._ask:
            # A person sees what was found and where it would go, but neither it nor a key of ours.
            sent = self._request
            path = f"/{WITHHELD}" if self._lookout.holds(sent.path) else sent.path
            shown = Request(sent.method, sent.scheme, sent.host, sent.port, path, "", [])
            question = (
                f"network.leaks found, in its {_PLACES.get(part, part)}: {', '.join(names)}\n"
                f"A yes lets that go to {sent.host} for the rest of the run."
            )
            rule = self._decision.rule and self._decision.rule._replace(lasts=0)
            await self._ask(shown, self._decision._replace(rule=rule), question.encode())
            self._yes.update((sent.host, name) for name in names)
        return data


def _passwords(head: bytes) -> bytes:
    """Git and package managers send a token in this way, where its shape would not show."""
    found = b""
    for coded in _BASIC.findall(head):
        with suppress(ValueError):
            found += b"\n" + base64.b64decode(coded)
    return found
