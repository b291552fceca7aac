"""The hosts and ports that a policy names."""

from sandbox_policy.canonical import is_loopback
from sandbox_policy.rules import REFUSING
from sandbox_policy.sealed import Policy


def service(host: str, port: int) -> tuple[str, int]:
    """One key for a server, under whichever name of loopback it is reached."""
    return "localhost" if is_loopback(host) else host, port


def policy_ports(policy: Policy) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The ports that the policy may allow on other hosts, and those on the host's loopback."""
    named = {(rule.host, rule.port) for rule in policy.network.rules if rule.action not in REFUSING}
    named.update((item.host, item.port) for item in policy.network.tunnels)
    named.update((item.host, item.port) for item in policy.inference.backends)
    remote = {port for host, port in named if not is_loopback(host)}
    local = {port for host, port in named if is_loopback(host)}
    return tuple(sorted(remote)), tuple(sorted(local))
