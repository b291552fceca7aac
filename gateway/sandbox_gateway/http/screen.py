"""From a parsed request to its canonical form and its decision. No I/O."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING
from urllib.parse import parse_qsl

from sandbox_gateway.http.framing import Fields, malformed
from sandbox_gateway.http.messages import Event, Refusal, Request, origin
from sandbox_policy.canonical import canonical_path, split_authority
from sandbox_policy.decider import Decider, Decision, rule_for
from sandbox_policy.errors import UrlError

if TYPE_CHECKING:
    from sandbox_gateway.proxy.sides import Target

LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
METHOD = rb"[A-Z][A-Z_-]{0,31}"
URL = rb"[\x21\x22\x24-\x7e\x80-\xff]+"  # No fragment: servers differ on where it would end.

_ABSOLUTE = re.compile(r"(https?)://([^/?]*)(.*)", re.IGNORECASE).fullmatch
_NOT_ASCII = re.compile(rb"[\x80-\xff]")
_NOT_METHODS = frozenset(
    {"WS", "ANY", "CONNECT"}
)  # Words of the rule language, and a way round it.
_GIT_SERVICES = ("service=git-upload-pack", "service=git-receive-pack")
_BODILESS = ("GET", "HEAD", "WS")


def canonical_request(
    method: str, url: bytes, fields: Fields, length: int | None, target: Target, decider: Decider
) -> Request:
    """Raises Refusal unless every name that the client gave for the server is the same."""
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
            host = _agree(fields.host, scheme, host, port, target, decider)
        path, _, query = text.partition("?")
        path = canonical_path(path)
    except UrlError as error:
        raise Refusal(f"the URL has no single reading: {error}") from None
    if method in _NOT_METHODS:
        raise malformed(f"{method} is not a method here")
    if fields.websocket:
        if method != "GET":
            raise malformed("a WebSocket upgrade must be a GET")
        method = "WS"
    return Request(method, scheme, host, port, path, query, fields, length)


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
    spelling: bytes, scheme: str, host: str, port: int, target: Target, decider: Decider
) -> str:
    named, at = split_authority(spelling.decode("latin-1"), 443 if scheme == "https" else 80)
    if target.loopback and at == port and named in LOOPBACK_HOSTS:
        # The client dialled its own loopback, which has these three names.
        return named if decider.could_allow(named) else host
    if (named, at) != (host, port):
        raise Refusal(
            f"Host names {origin(scheme, named, at)} in a request to {origin(scheme, host, port)}"
        )
    if target.host:
        target.agreed = spelling
    return host


def decide(decider: Decider, request: Request, fields: Fields, whose: str = "") -> Decision:
    """A decision to allow or to ask; anything else is raised. `whose` marks a ceiling's words."""
    method, query = request.method, request.query
    decision = decider.decide(
        method, request.scheme, request.host, request.port, request.path, query
    )
    if decision.action != "allow" and decision.action != "ask":
        raise _denied(decision, request, whose)
    if request.length != 0 and method in _BODILESS:
        raise Refusal(f"a {method} request may not carry a body", event={"domain": decision.domain})
    if fields.overrides or (query and ("%" in query or "method" in query.lower())):
        for other in _overrides(fields, query):
            _check_override(decider, decision, request, other)
    return decision


def _overrides(fields: Fields, query: str) -> set[str]:
    named = [value.decode("latin-1") for value in fields.overrides]
    for name, value in parse_qsl(query.replace(";", "&")):
        # PHP reads a dot in a name as an underscore, and drops leading spaces.
        if name.lstrip().partition("[")[0].lower() in ("_method", ".method", "$httpmethod"):
            named.append(value)
    return {method.strip().upper() for value in named for method in value.split(",")}


def _check_override(decider: Decider, first: Decision, request: Request, method: str) -> None:
    """A server may act on the named method, so that one must pass too, and need no other hold."""
    other = decider.decide(
        method, request.scheme, request.host, request.port, request.path, request.query
    )
    same = (other.action, other.rule, other.endpoint) == (first.action, first.rule, first.endpoint)
    rule = other.rule
    plain = other.backend is None and rule is not None and not rule.guarded
    if not (same or (other.action == "allow" and plain)):
        raise Refusal(
            f"the request asks to be read as {method[:32]}, which is not allowed here",
            event={"domain": first.domain},
        )


def _denied(decision: Decision, request: Request, whose: str) -> Refusal:
    event: Event = {"domain": decision.domain}
    if decision.rule is not None:
        event["rule"] = str(decision.rule)
    elif decision.domain == "network" and not whose:
        hint = rule_for(request.method, request.scheme, request.host, request.port, request.path)
        if request.query in _GIT_SERVICES:  # No secret, and all that tells a fetch from a push.
            hint = hint.replace(" -> ", f"?{request.query} -> ")
        event["hint"] = hint
    if decision.action == "drop":
        event["quiet"] = True
    return Refusal(whose + decision.reason, violation=decision.action != "drop", event=event)
