"""Show the decision on one request or path, and the line behind it. Nothing is resolved or sent.

Exits 0 if it is allowed, 1 if it is refused or needs approval, 2 on a bad policy.

examples:
  sandbox-gateway policy explain policy.yaml GET https://api.example.com/v1/models
  sandbox-gateway policy explain policy.yaml WS https://api.example.com/live
  sandbox-gateway policy explain policy.yaml write .git/hooks/pre-commit
  sandbox-gateway policy explain policy.yaml env AWS_PROFILE --ceiling ceiling.yaml
"""

import argparse
import asyncio
import re
from collections.abc import Iterator
from contextlib import suppress

from httptools import HttpRequestParser

from sandbox_gateway.http.framing import Heads, malformed, read_fields
from sandbox_gateway.http.messages import Refusal, Request, Target
from sandbox_gateway.http.screen import (
    BODILESS,
    METHOD,
    canonical_request,
    decide,
    too_long,
    unreadable,
)
from sandbox_gateway.inspect.packages.gate import Offline
from sandbox_gateway.inspect.stage import Inspector
from sandbox_policy.canonical import Url, as_sent, parse_url
from sandbox_policy.ceiling import CEILING, Bounded
from sandbox_policy.decider import Decider, Decision
from sandbox_policy.errors import PolicyError, UrlError, printable
from sandbox_policy.load.loader import load_policy
from sandbox_policy.options import OPTIONS, format_age
from sandbox_policy.rules import Rule
from sandbox_policy.sealed import Policy, from_json, to_json
from sandbox_policy.units import format_duration, format_size
from sandbox_tools.authoring.inside import VERBS, Answer, Inside, as_it_runs

_VERBS = "GET, POST, … or WS; `read` or `write` for a path; `env`; `call`"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("policy", metavar="F", help="the policy file")
    parser.add_argument("method", metavar="METHOD", type=str.upper, help=_VERBS)
    parser.add_argument("url", metavar="URL", help="https:// is assumed; or a path, or a name")
    parser.add_argument("--ceiling", metavar="F", help="as under `sandbox-run --ceiling F`")
    parser.add_argument(
        "--header", metavar="'NAME: VALUE'", action="append", default=[], help="a field to send"
    )


def run(args: argparse.Namespace) -> int:
    explainer = Explainer(as_it_runs(load_policy(args.policy), args.ceiling))
    action, (what, *lines) = explainer.explain(args.method, args.url, args.header)
    print(printable(f"{action}: {what}"))
    for line in lines:
        print(printable(f"  {line}"))
    return 0 if action == "allow" else 1


class Explainer:
    def __init__(self, policy: Policy) -> None:
        self._bounded, self._inside = Bounded(Decider(_without_leaks(policy))), Inside(policy)
        seeks = any(each.network.leaks for each in Bounded(Decider(policy)).policies)
        self._later = ["network.leaks looks for secrets in it, when it is sent"] if seeks else []

    def explain(self, verb: str, what: str, headers: list[str]) -> Answer:
        """The action, then what was judged and a line for each reason."""
        if verb not in VERBS:
            return _request(self._bounded, verb, what, headers, self._later)
        if headers:
            raise PolicyError(f"--header does nothing with `{verb.lower()}`", "leave it out")
        action, lines = self._inside.answer(verb, what)
        return action, [f"{verb.lower()} {what}", *lines]


def _without_leaks(policy: Policy) -> Policy:
    """The secrets that it looks for are read only as a run starts."""
    above = [(file, to_json(_without_leaks(from_json(text)))) for file, text in policy.ceilings]
    return policy._replace(network=policy.network._replace(leaks=None), ceilings=tuple(above))


def _request(
    policy: Bounded, method: str, given: str, headers: list[str], later: list[str]
) -> Answer:
    text = given if "://" in given.partition("?")[0] else f"https://{given}"
    try:
        url = parse_url(text)
    except UrlError as error:
        return "deny", [(too_long(_after_host(text), policy) or unreadable(error)).reason]
    if url.scheme == "https" and policy.tunnel(url.host, url.port):
        action, lines = "allow", ["why: it is in network.tunnels, so it passes unread"]
        for *place, most in (row for it in policy.policies for row in it.network.tunnel_send):
            lines += [_bound(most)] if place == [url.host, url.port] else []
    else:
        try:
            own, *above = decisions = _screen(policy, method, url, text, headers)
            action = "ask" if any(each.action == "ask" for each in decisions) else "allow"
            lines = _passed(own) + [CEILING + line for each in above for line in _passed(each)[1:]]
            if action != own.action:
                lines[0] = "why: the policy allows it, but the ceiling asks a person"
            lines += later
        except Refusal as refusal:
            action = "drop" if refusal.event.get("quiet") else "deny"
            lines = _refused(refusal, policy)
    return action, [f"{method} {url}", *lines]


def _screen(
    policy: Bounded, method: str, url: Url, text: str, headers: list[str]
) -> list[Decision]:
    """Take the request through the gateway's own checks, as a client would send it there."""
    if method == "WS":
        method, headers = "GET", [*headers, "Upgrade: websocket"]
    if not re.fullmatch(METHOD.decode(), method):
        raise malformed(f"{method} is not a method here")
    if any("\n" in line or not line for line in headers):
        raise malformed("a field is not one line")
    block = "".join(f"\r\n{line}" for line in headers) + "\r\n\r\n"
    fields = read_fields(Heads(HttpRequestParser), as_sent(block).encode("latin-1"))
    sent = _after_host(text)
    if url.scheme == "https":
        target = Target(url.host, url.port)
        target.scheme = "https"
    else:  # A proxy is sent the whole URL.
        target, sent = Target(), str(url._replace(path="", query="")).encode() + sent
    request = canonical_request(method, sent, fields, fields.length, target, policy)
    decisions = decide(policy, request, fields)
    inspector = Inspector(policy, sandbox_id="explain", keys=None, ask=_approve)
    inspection = inspector.claim(request, decisions)
    if outflow := inspector.outflow(request, decisions, inspection):
        authority = fields.host or request.url.split("/")[2].encode()
        outflow.begin_request(_Nowhere(), request, fields, authority)
    if inspection:
        with suppress(_NeedsBody, Offline):
            empty = request.method in BODILESS and request.length == 0
            asyncio.run(inspection.admit(request, _NoBody(empty)))
    return decisions


class _Nowhere:
    def let_out(self, data: bytes, end: bool) -> None:
        pass

    def reconsider(self) -> None:
        pass

    def refuse(self, refusal: Refusal) -> None:
        raise refusal


def _after_host(text: str) -> bytes:
    return as_sent(re.sub(r"^[^/]*//[^/?]*/?", "/", text.partition("#")[0])).encode("latin-1")


class _NeedsBody(Exception):
    """The rest cannot be known from the method and the URL."""


class _NoBody:
    def __init__(self, empty: bool) -> None:
        self._empty = empty

    async def more(self) -> bytes:
        if not self._empty:
            raise _NeedsBody
        return b""

    whole = more

    def replace(self, body: bytes) -> None:
        raise _NeedsBody


async def _approve(request: Request, decision: Decision, body: bytes) -> None:
    """What follows an approval is checked as well."""


def _passed(decision: Decision) -> list[str]:
    lines = [f"why: {decision.reason}"]
    if decision.rule:
        lines.append(f"rule {decision.index + 1}: {decision.rule}")
    if decision.rule and decision.rule.host == "*":
        lines.append("after a yes, it is sent only if the host's address is public")
    if decision.rule and decision.rule.lasts:
        length = format_duration(decision.rule.lasts)
        lines.append(f"a yes covers this host, within that rule, for {length}")
    if decision.rule:
        lines += _outbound(decision.rule)
    if decision.backend:
        lines.append(f"backend: {decision.backend.api} at {decision.backend.url}")
    if decision.action == "allow" and (
        decision.backend
        or any(o.reads_body and getattr(decision.rule, o.field, ()) for o in OPTIONS.values())
    ):
        lines.append("its body is checked too, when it is sent")
    return lines


def _outbound(rule: Rule) -> Iterator[str]:
    if rule.send:
        yield _bound(rule.send)
    if rule.lock:
        yield f"it is listed in {' or '.join(rule.lock)}"
    if rule.age:
        age = format_age(rule.age)
        yield f"when it is sent, a release under {age} old is refused, and hidden from an index"
    if rule.marks:
        yield f"it marks the sandbox with {' and '.join(rule.marks)}, for the rest of the run"
    if rule.ask_after:
        yield f"once {' or '.join(rule.ask_after)} is marked, it needs a person's yes"


def _bound(most: int) -> str:
    return f"at most {format_size(most)} can leave this way in the whole run"


def _refused(refusal: Refusal, policy: Bounded) -> list[str]:
    lines = [f"why: {refusal.reason}"]
    rules = [str(rule) for rule in policy.own.policy.network.rules]
    if (rule := refusal.event.get("rule")) in rules:
        lines.append(f"rule {rules.index(rule) + 1}: {rule}")
    if hint := refusal.event.get("hint"):
        lines.append(f"to allow it, add: {hint}")
    return lines
