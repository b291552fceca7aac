"""Requests, credentials, backends and addresses, compared by deciding samples under both policies.

A request is newly allowed by some new rule, and was stopped either by default or by some old
rule. So it is enough to sample each new rule alone, and where it meets each old restriction that
it has overtaken.
"""

import itertools
from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from ipaddress import ip_address, ip_network
from math import inf

from sandbox_policy.canonical import is_address, join_authority
from sandbox_policy.clouds import uses_login
from sandbox_policy.decider import Decider, Decision, named_methods
from sandbox_policy.readings import literal, split
from sandbox_policy.rules import REFUSING, Rule, covers_method
from sandbox_policy.scan import Scan
from sandbox_policy.sealed import Backend, Credential, KeySource, Policy
from sandbox_policy.trie import Trie
from sandbox_policy.units import format_duration, format_size
from sandbox_tools.authoring.diff import arguments
from sandbox_tools.authoring.diff.packages import Packages
from sandbox_tools.authoring.diff.widening import Widening
from sandbox_tools.authoring.globs import uncovered
from sandbox_tools.authoring.index import Index, deciders, narrowed, positions
from sandbox_tools.authoring.samples import Sample, Sampler, as_query, backend_rules


def widenings(old: Policy, new: Policy) -> list[Widening]:
    comparison = _Comparison(old, new)
    found: dict[tuple[str, str, str], Widening] = {}
    parts = comparison.requests(), comparison.credentials(), comparison.addresses()
    for widening in itertools.chain(*parts, _tunnels(old, new)):
        found.setdefault((widening.key, widening.before, widening.after), widening)
    return [*found.values(), *comparison.packages.added]


class _Comparison:
    def __init__(self, old: Policy, new: Policy) -> None:
        self.old, self.new = Decider(old), Decider(new)
        self.before, self.after = deciders(old), deciders(new)
        self.scans = [narrowed(policy.network.rules, Scan) for policy in (old, new)]
        # A sample that fell on an old tunnel would be passed over.
        tunnels = [Rule(frozenset(), "https", *tunnel, ()) for tunnel in old.network.tunnels]
        self.sampler = Sampler([*_all_rules(old), *_all_rules(new), *tunnels])
        self.asked_by: dict[tuple[Rule, str], Rule] = {}  # A new rule and a host: an old rule.
        self.shares: dict[Rule, set[Rule]] = {}  # An old bound: the new ones that take its place.
        self.packages = Packages(old, new)
        self.bounded = {(host, port) for host, port, _ in old.network.tunnel_send}
        self.grants = [rule for rule in new.network.rules if rule.action != "deny"]
        self.grants += [rule for b in new.inference.backends for rule in backend_rules(b)]

    def requests(self) -> Iterator[Widening]:
        old = self.old.policy
        limits = [rule for rule in old.network.rules if rule.action in REFUSING or rule.inspected]
        # No rule could open a host that a backend pinned.
        limits += [
            Rule(frozenset({"ANY"}), scheme, backend.host, backend.port, (), action="deny")
            for backend in old.inference.backends
            for scheme in ("https", "http")
        ]
        odd = any(map(self.sampler.is_ambiguous, (*self.grants, *limits)))
        overtaken = self._overtaken(limits)
        for grant in self.grants:
            near = overtaken[grant]
            found = list(self._compare(self.sampler.within(grant)))
            for limit in near:
                found += self._compare(self.sampler.between(grant, limit))
            yield from found or itertools.islice(self._doubts(grant, near) if odd else (), 1)

    def _overtaken(self, limits: list[Rule]) -> dict[Rule, list[Rule]]:
        """For each grant, the limits that it may meet, which came before it and no longer do.

        Any other limit stops just what it did. That holds where the first match alone decides, so
        a rule with a second reading or a method override counts as standing in neither policy.
        """
        was, now = (
            {rule: at for rule, at in positions(policy.network.rules).items() if self._plain(rule)}
            for policy in (self.old.policy, self.new.policy)
        )
        index, found = Index(limits), {}
        ranks = [(was.get(rule, -1), now.get(rule, inf), n) for n, rule in enumerate(limits)]
        ahead = sorted(ranks, key=lambda rank: rank[1])
        behind: list[tuple[int, float, int]] = []  # The grant, in the new policy. In the old order.
        for grant in sorted(self.grants, key=lambda rule: -now.get(rule, -1)):
            old_at, new_at = was.get(grant, inf), now.get(grant, -1)
            while ahead and ahead[-1][1] > new_at:
                insort(behind, ahead.pop())
            count = bisect_left(behind, (old_at,))
            near = index.meeting(grant, count)
            pool = behind[:count] if near is None else [ranks[n] for n in near]
            numbers = sorted(n for old, new, n in pool if old < old_at and new > new_at)
            found[grant] = [limits[n] for n in numbers]
        return found

    def _plain(self, rule: Rule) -> bool:
        return not self.sampler.is_ambiguous(rule) and not named_methods(as_query(rule.query))

    def _doubts(self, grant: Rule, limits: list[Rule]) -> Iterator[Widening]:
        """A rule for a path such as /a%2Fb matches in pieces, which no one sample need show.

        So each reading is compared alone. That may report a URL that another reading still stops.
        """
        for other in (grant, *limits):
            if self.sampler.is_ambiguous(grant) or self.sampler.is_ambiguous(other):
                samples = self.sampler.between(grant, other)
                for sample, as_written in itertools.product(samples, (True, False)):
                    reading = split(literal(sample.path)), as_written, sample.query
                    scans = (scan(sample) for scan in self.scans)
                    before, after = (scan.first_match(*sample[:4], *reading) for scan in scans)
                    wider = before.action in REFUSING or any(_unguarded(before, after))
                    wider = wider or any(self.packages.looser(before.rule, after.rule))
                    if wider and after.action not in REFUSING:
                        example = f"perhaps a URL that some servers read as {sample}"
                        yield Widening("network.rules", example, _why(before), _why(after))

    def _compare(self, samples: Iterable[Sample]) -> Iterator[Widening]:
        for sample in samples:
            after = self._now(sample)
            place = sample.host, sample.port
            if after.action == "deny" or (self.old.tunnel(*place) and place not in self.bounded):
                continue
            before = self.before(sample).judge(*sample)
            key = "inference.backends" if after.backend else "network.rules"
            why = _why(before), _why(after)
            if after.action == "drop":
                response = getattr(self.old.policy.on_violation, before.domain)
                if before.action == "deny" and response != "log":
                    yield Widening(key, f"try {sample} with no {response}", *why)
            elif before.action in REFUSING:
                yield Widening(key, str(sample), *why)
            else:
                details = *self._answers(sample, before, after), *self._split(before, after)
                details += self.packages.looser(before.rule, after.rule)
                for detail in (*_unguarded(before, after), *details):
                    yield Widening(key, f"{sample}, {detail}", *why)
                for detail, was, now in _backend_changes(before, after):
                    yield Widening(key, f"{sample}, {detail}", was, now)

    def _split(self, before: Decision, after: Decision) -> Iterator[str]:
        """Each rule has a count of its own, so two in the place of one let more out."""
        was, now = before.rule, after.rule
        if was and now and 0 < now.send <= was.send:
            shares = self.shares.setdefault(was, set())
            shares.add(now)
            if (total := sum(rule.send for rule in shares)) > was.send:
                yield f"with up to {format_size(total)} sent under {len(shares)} rules"

    def _answers(self, sample: Sample, before: Decision, after: Decision) -> Iterator[str]:
        """What a yes gives now, beyond lasting longer."""
        was, now = before.rule, after.rule
        if not was or not now or not (_may_ask(was) and _may_ask(now)):
            return
        if now.lasts and self.asked_by.setdefault((now, sample.host), was) != was:
            yield "on an approval that was given for another rule"
        if was.host == "*" != now.host and (
            self.new.policy.network.private or is_address(sample.host)
        ):
            yield "at an address that is private or this machine's"

    def _now(self, sample: Sample) -> Decision:
        """An override that fails here may pass on a narrower path, if a grant has its method."""
        named = named_methods(sample.query)
        if all(any(covers_method(grant, method) for grant in self.grants) for method in named):
            return self.after(sample).decide(*sample)
        return self.after(sample).judge(*sample)

    def _allowed(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        return (s for s in samples if self._now(s).action not in REFUSING)

    def credentials(self) -> Iterator[Widening]:
        earlier, index = self.old.policy.network.credentials, Index(self.grants)
        for credential in self.new.policy.network.credentials:
            had = Trie([s for c in earlier if _secret(c) == _secret(credential) for s in c.scopes])
            has = Trie(credential.scopes)
            for scope in credential.scopes:
                near = index.meeting(scope, len(self.grants))
                grants = self.grants if near is None else [self.grants[n] for n in sorted(near)]
                samples = (s for grant in grants for s in self.sampler.between(grant, scope))
                for sample in self._allowed(samples):
                    if has.decide(*sample).action == "allow" != had.decide(*sample).action:
                        yield Widening(
                            "network.credentials",
                            f"{sample}, with the secret from {_source(credential.key)}",
                            "sent without it",
                            f"{credential.env} for {str(scope).split()[1]}",
                        )
                        break

    def addresses(self) -> Iterator[Widening]:
        """Addresses that an allowed name may now resolve to."""
        old, new = self.old.policy, self.new.policy
        named = _addresses(old)
        suspects = [ip for ip in _edges(old, new) if ip in named or _private_block(new, ip)]
        if not suspects:
            return
        names: dict[tuple[str, int], None] = dict.fromkeys(new.network.tunnels)
        for grant in self.grants:
            if sample := next(self._allowed(self.sampler.within(grant)), None):
                names[sample.host, sample.port] = None
        for ip in suspects:
            for host, port, own in ((*name, own) for own in (False, True) for name in names):
                refusal = self.old.address_refusal(host, port, ip, own)
                if refusal and not self.new.address_refusal(host, port, ip, own):
                    block = _private_block(new, ip)
                    yield Widening(
                        "network.private" if block else "network.rules",
                        f"reach {ip} as {join_authority(host, port)}",
                        "refused: " + refusal.rpartition(", ")[2],
                        f"private: {block}" if block else f"nothing denies {ip}",
                    )
                    break


def _all_rules(policy: Policy) -> Iterator[Rule]:
    yield from policy.network.rules
    yield from (scope for credential in policy.network.credentials for scope in credential.scopes)
    yield from (rule for backend in policy.inference.backends for rule in backend_rules(backend))


def _why(decision: Decision) -> str:
    if decision.rule:
        return str(decision.rule)
    return f"the backend {decision.backend.url}" if decision.backend else decision.reason


def _unguarded(before: Decision, after: Decision) -> Iterator[str]:
    """The checks that a request had to pass, and no longer must."""
    if before.action == "ask" and after.action != "ask":
        yield "with no approval"
    elif before.rule and after.rule and _may_ask(before.rule) and _may_ask(after.rule):
        if after.rule.lasts > before.rule.lasts:
            yield f"on an approval up to {format_duration(after.rule.lasts)} old"
    yield from _outbound(before.rule, after.rule)
    yield from arguments.looser(before.rule, after.rule)
    for option, example in (("tools", "the tool"), ("refs", "a push to"), ("graphql", "GraphQL")):
        was, now = _globs(before.rule, option), _globs(after.rule, option)
        if was and not now:
            yield f"with no {option}= check"
        elif was:
            yield from (f"with {example} {name}" for name in uncovered(was, now))


def _may_ask(rule: Rule) -> bool:
    return rule.action == "ask" or bool(rule.ask_after)


def _outbound(was: Rule | None, now: Rule | None) -> Iterator[str]:
    if was is None:
        return
    now = now or Rule(was.methods, was.scheme, was.host, was.port, ())  # A backend has no option.
    if was.send and not now.send:
        yield "with no send= bound"
    elif 0 < was.send < now.send:
        yield f"with up to {format_size(now.send)} sent"
    for mark in sorted(set(was.marks) - set(now.marks)):
        yield f"without setting the mark {mark}"
    for mark in sorted(set(was.ask_after) - set(now.ask_after)) if now.action != "ask" else ():
        yield f"with no approval once {mark} is marked"


def _tunnels(old: Policy, new: Policy) -> Iterator[Widening]:
    """Bounds that are raised or gone. `settings` has the tunnels that are new."""
    bounds = {(host, port): most for host, port, most in new.network.tunnel_send}
    for host, port, was in old.network.tunnel_send:
        now = bounds.get((host, port), 0)
        if (host, port) in new.network.tunnels and not 0 < now <= was:
            example = f"send over {format_size(was)} to {join_authority(host, port)}"
            after = f"send={format_size(now)}" if now else "no bound"
            yield Widening("network.tunnels", example, f"send={format_size(was)}", after)


def _globs(rule: Rule | None, option: str) -> list[str]:
    """An option's values, spelled so that they can be compared."""
    words: tuple[str, ...] = getattr(rule, option, ())
    if option == "refs":
        return [word if word.startswith("refs/") else f"refs/heads/{word}" for word in words]
    if option == "graphql":
        return [word if word == "query" else f"mutation {word}" for word in words]
    return list(words)


def _backend_changes(before: Decision, after: Decision) -> Iterator[tuple[str, str, str]]:
    was, now = before.backend, after.backend
    if now and now.key and (not was or _source(was.key) != _source(now.key)):
        key = _source(now.key)
        yield f"with the key from {key}", f"key: {_source(was and was.key)}", f"key: {key}"
    if not was or not before.endpoint:
        return
    if not now or (after.endpoint, now.api) != (before.endpoint, was.api):
        yield f"without the checks of the {was.api} API", _why(before), _why(after)
        return
    for model in uncovered(was.models, now.models):
        yield f"with the model {model}", _listed(was, "models"), _listed(now, "models")
    if features := sorted(set(now.allow) - set(was.allow)):
        yield f"with {', '.join(features)}", _listed(was, "allow"), _listed(now, "allow")


def _listed(backend: Backend, key: str) -> str:
    return f"{key}: [{', '.join(getattr(backend, key))}] at {backend.url}"


def _secret(credential: Credential) -> tuple[object, ...]:
    return _source(credential.key), credential.header, credential.user


def _source(key: KeySource | None) -> str:
    if key is None:
        return "none"
    place = f"${key.env}" if key.env else key.file or repr(list(key.command))
    if key.cloud is None:
        return place
    settings = ", ".join(f"{name} {value}" for name, value in key.cloud._asdict().items() if value)
    return f"{'your login' if uses_login(key) else place} ({settings})"


def _edges(old: Policy, new: Policy) -> list[str]:
    """An address from every stretch that the two policies' ranges and denied addresses mark off."""
    blocks = [ip_network("127.0.0.1")]
    for policy in (new, old):
        blocks += map(ip_network, (*policy.network.private, *_addresses(policy)))
    found = []
    for block in blocks:
        first, last = int(block[0]), int(block[-1])
        numbers = (n for n in (first + 1, first, last + 1) if n < 1 << block.max_prefixlen)
        found += [str(type(block[0])(number)) for number in numbers]
    return list(dict.fromkeys(found))


def _addresses(policy: Policy) -> list[str]:
    return sorted(filter(is_address, {rule.host for rule in _all_rules(policy)}))


def _private_block(policy: Policy, ip: str) -> str | None:
    return next((b for b in policy.network.private if ip_address(ip) in ip_network(b)), None)
