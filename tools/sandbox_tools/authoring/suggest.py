"""From an audit log to the narrowest readable rules.

The sandbox chose every URL in the log, so no text is copied from it. Each request is parsed, rules
are built as values, and the decider then checks that they allow it. A host is never folded.
"""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from sandbox_gateway.link.events import Event
from sandbox_policy.canonical import parse_url
from sandbox_policy.ceiling import CEILING
from sandbox_policy.decider import Decider
from sandbox_policy.errors import PolicyError, UrlError
from sandbox_policy.matching import NO_RULE
from sandbox_policy.ports import service
from sandbox_policy.rules import METHODS, REFUSING, Rule, parse_rule, rule_for
from sandbox_policy.sealed import Policy
from sandbox_runner.cli.refused.folding import generalise
from sandbox_runner.cli.refused.summary import remedy, subject
from sandbox_runner.plan.heal import is_refusal
from sandbox_tools.authoring.document import Noted
from sandbox_tools.authoring.index import decider_with
from sandbox_tools.authoring.risks import nearness, way_out
from sandbox_tools.authoring.samples import Sample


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
        passed = event["decision"] == "allow" and event.get("kind") == "request"
        if event.get("probe") or not (refused or (allowed_too and passed)):
            continue
        # No rule refills a budget, lets a secret out, or may overrule a person who said no.
        if request is None or (refused and ("leaks" in event or not event.get("violation"))):
            if refused:
                left[f"{subject(event)}: {_by_hand(event)}"] += 1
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

    rules = generalise(filter(None, map(_exact, wanted)))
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
    return f"{event['reason']}{hint}"


def _objection(event: Event, request: Sample, decider: Decider) -> str:
    """Why a request gets no rule, whatever the others in the log."""
    decision, network = decider.decide(*request), decider.policy.network
    if event["decision"] == "deny" and event["reason"].startswith(CEILING):
        return event["reason"]
    if event["decision"] == "deny" and event.get("rule") and not decider.policy.digest:
        return f"{event['reason']} ({event['rule']})"
    if event["decision"] == "allow" and (rule := _rule(event.get("rule"))) and rule.inspected:
        return f"a plain allow would drop the check in `{event['rule']}`"
    if decision.action in REFUSING and decision.rule:
        return f"{decision.reason} ({decision.rule})"
    if decision.action not in REFUSING:
        # Unless it lacked a rule then, it was refused on grounds that no new rule changes.
        settled = event["decision"] == "allow" or _rule(remedy(event))
        return "" if settled else _by_hand(event)
    if "inference" in (event["domain"], decision.domain):
        return "a model call, which belongs under inference.backends"
    if nearness(request.host) == "link-local":
        return "a link-local address, where clouds serve their credentials"
    taken = [service(*t) for t in network.tunnels] + [("localhost", p) for p in network.publish]
    if service(request.host, request.port) in taken:
        return "its port is a tunnel's, or is published"
    return "" if _exact(request) else "no rule can spell its path"


def _rule(text: object) -> Rule | None:
    try:
        return parse_rule(str(text))
    except PolicyError:
        return None


def _exact(request: Sample) -> Rule | None:
    rule = _rule(rule_for(*request[:5]))
    return rule._replace(exact=True) if rule else None


def _with(policy: Policy, rules: list[Rule]) -> Decider:
    return decider_with(policy, [*policy.network.rules, *rules])


def _note(rule: Rule, count: int) -> str:
    notes = [f"{count} request{'s' * (count != 1)}" if count else "goes with the rules beside it"]
    if how := way_out(rule) or ("*" in rule.segments and "`*` is free text"):
        notes.append(f"{'CAN CARRY DATA OUT' if way_out(rule) else 'can carry data out'}: {how}")
    if kind := nearness(rule.host):
        notes.append("REACHES THIS MACHINE" if kind == "loopback" else "REACHES A PRIVATE NETWORK")
    return "; ".join(notes)
