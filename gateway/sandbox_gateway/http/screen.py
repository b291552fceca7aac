"""From a parsed request to its canonical form and its decision. No I/O."""

from __future__ import annotations

import re
from typing import Final

from sandbox_gateway.http.framing import Fields, malformed
from sandbox_gateway.http.messages import Refusal, Request, Target, origin, over
from sandbox_gateway.link.events import Event
from sandbox_policy.canonical import canonical_path, split_authority
from sandbox_policy.ceiling import Bounded, refuses
from sandbox_policy.errors import UrlError
from sandbox_policy.matching import AMBIGUOUS, NO_RULE, Decision
from sandbox_policy.rules import rule_for

LOOPBACK_HOSTS: Final = ("localhost", "127.0.0.1", "::1")
METHOD: Final = rb"[A-Z][A-Z_-]{0,31}"
URL: Final = rb"[\x21\x22\x24-\x7e\x80-\xff]+"  # No fragment: servers differ on where it would end.

_ABSOLUTE: Final = re.compile(r"(https?)://([^/?]*)(.*)", re.IGNORECASE).fullmatch
_NOT_ASCII: Final = re.compile(rb"[\x80-\xff]")
# Words of the rule language, and a way round it.
_NOT_METHODS: Final = frozenset({"WS", "ANY", "CONNECT"})
_GIT_SERVICES: Final = ("service=git-upload-pack", "service=git-receive-pack")
BODILESS: Final = ("GET", "HEAD", "WS")


def canonical_request(
    method: str, url: bytes, fields: Fields, length: int | None, target: Target, policy: Bounded
) -> Request:
    """Raises Refusal unless every name that the client gave for the server is the same."""
    if (refusal := too_long(url, policy)) is not None:
        raise refusal
    if not url.isascii():
        url = _NOT_ASCII.sub(lambda byte: b"%%%02X" % byte[0][0], url)
    text = url.decode()
    scheme, host, port = target.scheme, target.host, target.port
    try:
        if text[0] != "/":
            scheme, host, port, text = _absolute(text, target)
        elif not host:
            raise malformed("this is a proxy, so a request must have a whole URL")
        if fields.host != target.agreed and fields.host is not None:
            host = _agree(fields.host, scheme, host, port, target, policy)
        path, _, query = text.partition("?") if "?" in text else (text, "", "")
        path = canonical_path(path)
    except UrlError as error:
        raise unreadable(error) from None
    if method in _NOT_METHODS:
        raise malformed(f"{method} is not a method here")
    if fields.websocket:
        if method != "GET":
            raise malformed("a WebSocket upgrade must be a GET")
        method = "WS"
    return Request(method, scheme, host, port, path, query, fields, length)


def too_long(url: bytes, policy: Bounded) -> Refusal | None:
    limits = policy.limits
    return over(limits, "url-length", "the URL", 414) if len(url) > limits.url_length else None


def unreadable(error: UrlError) -> Refusal:
    return Refusal(f"the URL has no single reading: {error}")


def _absolute(url: str, target: Target) -> tuple[str, str, int, str]:
    match = _ABSOLUTE(url)
    if match is None:
        raise malformed("the target is neither a path nor an http or https URL")
    scheme, rest = match[1].lower(), match[3]
    host, port = split_authority(match[2], 443 if scheme == "https" else 80)
    if target.host and (scheme, host, port) != (target.scheme, target.host, target.port):
        opened = origin(target.scheme, target.host, target.port)
        raise Refusal(f"the URL names {origin(scheme, host, port)} on a connection to {opened}")
    return scheme, host, port, rest if rest.startswith("/") else "/" + rest


def _agree(
    spelling: bytes, scheme: str, host: str, port: int, target: Target, policy: Bounded
) -> str:
    named, at = split_authority(spelling.decode("latin-1"), 443 if scheme == "https" else 80)
    if target.loopback and at == port and named in LOOPBACK_HOSTS:
        # The client dialled its own loopback, which has these three names.
        return named if policy.own.could_allow(named) else host
    if (named, at) != (host, port):
        raise Refusal(
            f"Host names {origin(scheme, named, at)} in a request to {origin(scheme, host, port)}"
        )
    if target.host:
        target.agreed = spelling
    return host


def decide(policy: Bounded, request: Request, fields: Fields) -> list[Decision]:
    """Each policy's decision to allow or to ask. Anything else is raised."""
    method, scheme, host, port = request.method, request.scheme, request.host, request.port
    decisions = policy.judge(
        method, scheme, host, port, request.path, request.query, fields.overrides
    )
    if refuses(decisions[-1]):
        raise _denied(decisions[-1], request)
    if request.length != 0 and method in BODILESS:
        _check_body(policy, request, fields, decisions)
    return decisions


def _check_body(
    policy: Bounded, request: Request, fields: Fields, decisions: list[Decision]
) -> None:
    """A GET may carry what a POST in its place could, unless its rule checks only a POST's body."""
    reason = f"a {request.method} request may not carry a body"
    rules = [decision.rule for decision in decisions if decision.rule]
    if request.method == "GET" and not any(r.tools or r.refs or r.graphql for r in rules):
        place = request.scheme, request.host, request.port, request.path, request.query
        if not refuses(policy.judge("GET", *place, (*fields.overrides, "POST"))[-1]):
            return
        reason += " unless POST is allowed there too"
    raise Refusal(reason, event={"domain": decisions[0].domain})


def _denied(decision: Decision, request: Request) -> Refusal:
    event: Event = {"domain": decision.domain}
    if decision.rule is not None:
        event["rule"] = str(decision.rule)
    elif decision in (NO_RULE, AMBIGUOUS):
        hint = rule_for(request.method, request.scheme, request.host, request.port, request.path)
        if request.query in _GIT_SERVICES:  # No secret, and all that tells a fetch from a push.
            hint = hint.replace(" -> ", f"?{request.query} -> ")
        event["hint"] = hint
    if decision.action == "drop":
        event["quiet"] = True
    return Refusal(decision.reason, violation=decision.action != "drop", event=event)
