"""The most that can leave to each host in a run, as `send=` has it."""

from collections import defaultdict
from collections.abc import Iterator
from math import inf

from sandbox_policy.rules import REFUSING, covers_host, is_glob_host
from sandbox_policy.sealed import Policy
from sandbox_policy.units import format_size
from sandbox_tools.authoring.meeting import hosts_meet

_NAMED = 20


def most_sent(policy: Policy) -> dict[str, float]:
    """By host, as the policy spells it. Each rule that may take a request adds its own bound."""
    network = policy.network
    own: defaultdict[str, float] = defaultdict(int)
    for rule in dict.fromkeys(network.rules):
        if rule.action not in REFUSING:
            own[rule.host] += rule.send or inf
    patterns = [host for host in own if "*" in host != "*"]
    globs = list(filter(is_glob_host, patterns))

    def under_others(host: str) -> float:
        if "*" not in host:
            near = {glob for glob in globs if covers_host(glob, host)}
        else:
            pool = patterns if is_glob_host(host) else globs if host != "*" else []
            near = {other for other in pool if hosts_meet(other, host)}
        return sum(own.get(other, 0) for other in near.union(_wider(host)) - {host})

    most = {host: size + under_others(host) if size < inf else inf for host, size in own.items()}
    bounds = {(host, port): size for host, port, size in network.tunnel_send}
    others = [(tunnel.host, bounds.get(tunnel, inf)) for tunnel in network.tunnels]
    for host, size in others + [(backend.host, inf) for backend in policy.inference.backends]:
        most[host] = most.get(host, under_others(host)) + size
    return most


def _wider(host: str) -> Iterator[str]:
    if host != "*":
        yield "*"
        name = host.removeprefix("*.")
        while name := name.partition(".")[2]:
            yield f"*.{name}"


def notes(policy: Policy) -> Iterator[str]:
    most = most_sent(policy)
    for host, size in most.items():
        if size < inf:
            yield f"at most {format_size(int(size))} can leave to {host}"
    if free := [host for host, size in most.items() if size == inf]:
        more = f" and {len(free) - _NAMED:,} more" if free[_NAMED:] else ""
        yield f"no send= bounds what can leave to {', '.join(free[:_NAMED])}{more}"
    # A bound on one rule looks like a bound on its host.
    rules = [rule for rule in policy.network.rules if rule.action not in REFUSING]
    partly = {rule.host for rule in rules if rule.send}
    for rule in [rule for rule in rules if rule.host in partly and not rule.send][:_NAMED]:
        yield f"`{rule}` has no send=, though another rule for its host has"
