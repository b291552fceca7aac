"""Every decision that follows from a sealed policy alone: requests, names and addresses."""

from collections.abc import Callable
from functools import lru_cache
from ipaddress import ip_network
from typing import Final
from urllib.parse import parse_qsl

from sandbox_policy.addresses import destination, non_public_kind
from sandbox_policy.canonical import is_address
from sandbox_policy.endpoints import endpoint, is_model_host
from sandbox_policy.matching import AMBIGUOUS, Decision
from sandbox_policy.ports import policy_ports, service
from sandbox_policy.readings import fold, readings, split
from sandbox_policy.rules import REFUSING, covers_host, is_glob_host
from sandbox_policy.sealed import Backend, Policy
from sandbox_policy.trie import Trie

__all__ = ["Decider", "Decision", "named_methods"]

_UNAPPROVED: Final = Decision(
    "deny", "it is a model host that inference.backends does not approve", domain="inference"
)
_NOT_A_ROUTE: Final = Decision(
    "deny", "it is not an inference route, nor in the backend's `routes`", domain="inference"
)
_AMBIGUOUS_ROUTE: Final = AMBIGUOUS._replace(domain="inference")
_BY_BACKEND: Final = Decision("allow", "allowed by an inference backend")
_MOST_NAMED: Final = 3  # Each costs a decision.
_is_model_host: Final = lru_cache(maxsize=4096)(is_model_host)


class Decider:
    def __init__(self, policy: Policy) -> None:
        network, backends = policy.network, policy.inference.backends
        self.policy = policy
        self._trie = Trie(network.rules, self._is_any)
        self._backends = [(backend, Trie(backend.routes)) for backend in backends]
        self._pinned = {service(backend.host, backend.port) for backend in backends}
        self._tunnels = {tunnel for tunnel in network.tunnels if not is_model_host(tunnel.host)}
        self._private = [ip_network(text) for text in network.private]
        self._names = {rule.host for rule in network.rules if rule.action not in REFUSING}
        self._names |= {b.host for b in backends} | {tunnel.host for tunnel in network.tunnels}
        self._globs: Callable[[str], list[str]] | None = None
        if globs := list(filter(is_glob_host, self._names)):
            from sandbox_policy.automaton import Hosts  # noqa: PLC0415

            self._globs = Hosts(globs).covering
        denied = {(rule.host, rule.port) for rule in network.rules if rule.action in REFUSING}
        self._denied = {destination(host) for host, _ in denied if is_address(host)}
        self._denied_local_ports = {port for host, port in denied if host == "localhost"}
        self.ports = {port for ports in policy_ports(policy) for port in ports}
        keys = backends, network.credentials, network.tunnel_send, network.leaks
        self.inspects = any(keys) or any(rule.inspected for rule in network.rules)

    def judge(
        self,
        method: str,
        scheme: str,
        host: str,
        port: int,
        path: str,
        query: str = "",
        overrides: tuple[str, ...] = (),
    ) -> Decision:
        """`decide`, also for each method that the query or the `overrides` fields name.

        A server may act on that one, so it must pass too, and need no other inspection.
        """
        first = self.decide(method, scheme, host, port, path, query)
        if not (query or overrides) or first.action in REFUSING:
            return first
        methods = sorted(named_methods(query, overrides))
        if len(methods) > _MOST_NAMED:
            reason = f"the request asks to be read as over {_MOST_NAMED} methods"
            return Decision("deny", reason, domain=first.domain)
        for named in methods:
            other = self.decide(named, scheme, host, port, path, query)
            if (other.action, other.rule, other.endpoint) == (
                first.action,
                first.rule,
                first.endpoint,
            ):
                continue
            if other.action != "allow" or other.backend or not other.rule or other.rule.inspected:
                reason = f"the request asks to be read as {named[:32]}, which is not allowed here"
                return Decision("deny", reason, domain=first.domain)
        return first

    def decide(
        self, method: str, scheme: str, host: str, port: int, path: str, query: str = ""
    ) -> Decision:
        """Decide on a canonical host and path and a raw query. An upgrade's method is "WS"."""
        decision = self._trie.decide(method, scheme, host, port, path, query)
        pinned = bool(self._pinned) and service(host, port) in self._pinned
        if not pinned and not _is_model_host(host):
            return decision
        # A rule can narrow a backend, and can never open one.
        if decision.action in REFUSING and decision.rule is not None:
            return decision._replace(domain="inference")
        if not pinned:
            return _UNAPPROVED
        found = readings(path)
        # With `..` a server could leave an endpoint through its variable part, a model's id.
        if decision is AMBIGUOUS or found is None or any(".." in split(r) for r in found):
            return _AMBIGUOUS_ROUTE
        here = [
            (b, r) for b, r in self._backends if (b.scheme, b.host, b.port) == (scheme, host, port)
        ]
        if decision.action != "ask":
            decision = _BY_BACKEND
        for backend, _ in here:
            if name := endpoint(backend, method, path):
                return decision._replace(domain="inference", backend=backend, endpoint=name)
        for backend, routes in here:
            if routes.decide(method, scheme, host, port, path, query).action == "allow":
                # A wide route must not carry a respelt model call past the checks on its body.
                if any(_resembles_endpoint(other, method, found) for other, _ in here):
                    return _AMBIGUOUS_ROUTE
                return decision._replace(domain="inference", backend=backend)
        return _NOT_A_ROUTE

    def could_allow(self, host: str) -> bool:
        """Whether any request or tunnel to `host` might be allowed."""
        return self.names(host) or ("*" in self._names and self._is_any(host))

    def _is_any(self, host: str) -> bool:
        pinned = any(host == name for name, _ in self._pinned)
        return covers_host("*", host) and not pinned and not _is_model_host(host)

    def names(self, host: str) -> bool:
        """The same, leaving `*` out."""
        if host in self._names or (self._globs is not None and self._globs(host)):
            return True
        while host := host.partition(".")[2]:
            if f"*.{host}" in self._names:
                return True
        return False

    def tunnel(self, host: str, port: int) -> bool:
        return (host, port) in self._tunnels

    def address_refusal(self, host: str, port: int, ip: str, own: bool = False) -> str | None:
        """Why an allowed `host` must not be dialled at `ip`. `own`: it is this machine's."""
        address = destination(ip)
        public_only = "*" in self._names and not self.names(host)
        if is_address(host) and not (public_only and destination(host) == address):
            return None if destination(host) == address else f"{ip} is not {host}"
        kind = non_public_kind(address)
        if host == "localhost":
            return None if kind == "loopback" else f"localhost resolves to {ip}, not to loopback"
        found = f"{host} resolves to {address}"
        if address in self._denied or (kind == "loopback" and port in self._denied_local_ports):
            return f"{found}, which a rule denies"
        if service(str(address), port) in self._pinned:
            if service(host, port) not in self._pinned:
                return f"{found}, which is a pinned inference backend"
        what = f"a {kind} address" if kind else "an address of this machine"
        if (kind or own) and public_only:
            return f"{found}, {what} that `*` does not cover"
        if (kind or own) and not any(address in network for network in self._private):
            return f"{found}, {what} that network.private does not list"
        return None


def named_methods(query: str, overrides: tuple[str, ...] = ()) -> set[str]:
    """The methods that a request asks to be read as."""
    named = list(overrides)
    if "%" in query or "method" in query.lower():
        for name, value in parse_qsl(query.replace(";", "&")):
            # PHP reads a dot in a name as an underscore, and drops leading spaces.
            if name.lstrip().partition("[")[0].lower() in ("_method", ".method", "$httpmethod"):
                named.append(value)
    return {method.strip().upper() for value in named for method in value.split(",")}


def _resembles_endpoint(backend: Backend, method: str, spellings: list[str]) -> bool:
    return any(
        endpoint(backend, method, "/" + "/".join(map(spell, split(spelling))))
        for spelling in spellings
        for spell in (str, fold)
    )
