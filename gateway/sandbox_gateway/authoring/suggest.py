"""From an audit log to the narrowest readable rules.

The sandbox chose every URL in the log, so no text is copied from it. Each request is parsed, rules
are built as values, and the decider then checks that they allow it. A host is never folded.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from sandbox_gateway.audit.writer import Event
from sandbox_gateway.authoring.document import Noted
from sandbox_gateway.authoring.risks import READS, nearness, way_out
from sandbox_gateway.authoring.samples import Sample
from sandbox_gateway.authoring.summary import is_refusal, remedy, subject
from sandbox_policy.canonical import parse_url
from sandbox_policy.decider import Decider
from sandbox_policy.errors import PolicyError, UrlError
from sandbox_policy.matching import NO_RULE
from sandbox_policy.ports import service
from sandbox_policy.readings import find_unusual
from sandbox_policy.rules import METHODS, REFUSING, Rule, parse_rule, rule_for
from sandbox_policy.sealed import Policy

_MANY = 8  # More names than this in one place of a download's path are a listing.
_VARIABLE = re.compile(
    r"\d+"
    r"|(?=.*\d)[0-9a-fA-F-]{7,}"  # A hash or a UUID.
    r"|.*\d\.\d.*"  # A version, or a file named for one.
    r"|(?:[a-z]+[_-])?(?=(?:.*\d){2})(?=.*[A-Z])[A-Za-z0-9]{16,}"  # An opaque id.
)
_Segments = tuple[str, ...]


class Suggestion(NamedTuple):
    rules: list[Noted]
    left: Counter[str]  # What no rule was made for, and why. Unescaped.


def suggest(events: Iterable[Event], policy: Policy, *, allowed_too: bool = False) -> Suggestion:
    """The rules to put after those of `policy`, for the logged requests that it refuses."""
    decider = Decider(policy)
    wanted: Counter[Sample] = Counter()
    left: Counter[str] = Counter()
    for event in events:
        refused = is_refusal(event)
        request = _request(event)
        if event.get("probe") or not (refused or (allowed_too and event["decision"] == "allow")):
            continue
        if request is None:
            if refused:
                left[_by_hand(event)] += 1
        elif why := _objection(event, request, decider):
            left[f"{request}: {why}"] += 1
        elif decider.decide(*request).action in REFUSING:
            wanted[request] += 1
    for request in list(wanted):
        # git stops at its first refusal, so the log never shows the second half of a fetch.
        if request.method == "GET" and request.path.endswith("/info/refs"):
            path = request.path.removesuffix("info/refs") + "git-upload-pack"
            second = request._replace(method="POST", path=path)
            if decider.decide(*second) is NO_RULE:
                wanted[second] += 0

    rules = _generalise(wanted)
    decider = _with(policy, rules)
    # An odd spelling may have a reading that its folded rule does not cover.
    missed = [request for request in wanted if decider.decide(*request).action in REFUSING]
    rules += dict.fromkeys(filter(None, map(_exact, missed)))
    decider = _with(policy, rules)
    uses: Counter[Rule | None] = Counter()
    for request, count in wanted.items():
        decision = decider.decide(*request)
        if decision.action in REFUSING:
            left[f"{request}: {decision.reason}"] += count
        else:
            uses[decision.rule] += count
    kept = [rule for rule in dict.fromkeys(rules) if rule in uses]
    # A rule that decided nothing may still cover a second reading of some request.
    fewer = _with(policy, kept)
    if any(fewer.decide(*request).action != decider.decide(*request).action for request in wanted):
        kept = list(dict.fromkeys(rules))
    return Suggestion([Noted(str(rule), _note(rule, uses[rule])) for rule in kept], left)


def _request(event: Event) -> Sample | None:
    method, url = event.get("method"), event.get("url")
    # A client can send the method ANY, which a rule would read as every method.
    if not isinstance(method, str) or method not in METHODS - {"ANY"} or not isinstance(url, str):
        return None
    try:
        return Sample(method, *parse_url(url)[:4])
    except (UrlError, UnicodeError):
        return None


def _by_hand(event: Event) -> str:
    hint = f" (to allow: {remedy(event)})" if remedy(event) else ""
    return f"{subject(event)}: {event['reason']}{hint}"


def _objection(event: Event, request: Sample, decider: Decider) -> str:
    """Why a request gets no rule, whatever the others in the log."""
    decision, network = decider.decide(*request), decider.policy.network
    server = service(request.host, request.port)
    if event["decision"] == "deny" and event.get("rule") and not decider.policy.digest:
        return f"{event['reason']} ({event['rule']})"
    if decision.action in REFUSING and decision.rule:
        return f"{decision.reason} ({decision.rule})"
    if decision.action not in REFUSING:
        # The same policy refused it, so on grounds that no new rule changes.
        refused_here = event["decision"] == "deny" and event["policy"] == decider.policy.digest
        return _by_hand(event).partition(": ")[2] if refused_here else ""
    if "inference" in (event["domain"], decision.domain):
        return "a model call, which belongs under inference.backends"
    if nearness(request.host) == "link-local":
        return "a link-local address, where clouds serve their credentials"
    if server in [service(*t) for t in network.tunnels] + [
        ("localhost", p) for p in network.publish
    ]:
        return "its port is a tunnel's, or is published"
    return "" if _exact(request) else "no rule can spell its path"


def _exact(request: Sample) -> Rule | None:
    try:
        return parse_rule(rule_for(*request[:5]))._replace(exact=True)
    except PolicyError:
        return None


def _generalise(requests: Iterable[Sample]) -> list[Rule]:
    paths: defaultdict[Rule, set[_Segments]] = defaultdict(set)
    for rule in filter(None, map(_exact, requests)):
        # The first segment names the service, as in /v1.2, and is never taken for an id.
        folded = (
            "*" if n and _VARIABLE.fullmatch(segment) and _is_plain(segment) else segment
            for n, segment in enumerate(rule.segments)
        )
        paths[rule._replace(segments=())].add(tuple(folded))
    methods: defaultdict[Rule, set[str]] = defaultdict(set)
    for root, found in paths.items():
        for segments in _fold_listings(found) if root.methods <= READS else found:
            kind = READS if root.methods <= READS else frozenset()
            methods[root._replace(methods=kind, segments=segments)] |= root.methods
    rules = [rule._replace(methods=frozenset(names)) for rule, names in methods.items()]
    return sorted(rules, key=lambda rule: (rule.host, rule.port, rule.segments, str(rule)))


def _fold_listings(paths: set[_Segments]) -> Iterator[_Segments]:
    pending: list[tuple[_Segments, set[_Segments]]] = [((), paths)]
    while pending:
        prefix, tails = pending.pop()
        if () in tails:
            yield prefix
        many = len({tail[0] for tail in tails if tail}) > _MANY
        below: defaultdict[str, set[_Segments]] = defaultdict(set)
        for head, *rest in filter(None, tails):
            below["*" if many and _is_plain(head) else head].add(tuple(rest))
        pending += [((*prefix, head), rest) for head, rest in below.items()]


def _is_plain(segment: str) -> bool:
    """Whether every server reads it as one segment, so that `*` can stand for it."""
    return not find_unusual(segment.replace("%2B", "").replace("%20", "_"))


def _with(policy: Policy, rules: list[Rule]) -> Decider:
    network = policy.network._replace(rules=(*policy.network.rules, *rules))
    return Decider(policy._replace(network=network))


def _note(rule: Rule, count: int) -> str:
    notes = [f"{count} request{'s' * (count != 1)}" if count else "needed next"]
    if how := way_out(rule) or ("*" in rule.segments and "`*` is free text"):
        notes.append(f"{'CAN CARRY DATA OUT' if way_out(rule) else 'can carry data out'}: {how}")
    if kind := nearness(rule.host):
        notes.append("REACHES THIS MACHINE" if kind == "loopback" else "REACHES A PRIVATE NETWORK")
    return "; ".join(notes)
