"""The half of `ceiling` that is settled at creation: what becomes of each key of a policy.

A right beyond the ceiling stops the run. A restriction of the ceiling's is added to the policy.
The ceiling is then sealed into it, for what only the gateway or the host's files can decide.
"""

from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from functools import reduce
from typing import Any, NamedTuple

from sandbox_policy import sealed
from sandbox_policy.canonical import join_authority
from sandbox_policy.logins import login_places
from sandbox_policy.paths import Pattern, sealed_entry
from sandbox_policy.sealed import Backend, Credential, Leaks, Policy

RUNTIMES = ("namespaces", "gvisor", "microvm")  # The weakest first.
_LEAK_ACTIONS = ("log", "ask", "deny")


class Ceiling(NamedTuple):
    name: str  # Its file.
    policy: Policy
    images: tuple[str, ...] = ()  # Globs, where a policy has one `docker://` reference.
    homes: tuple[str, ...] = ()  # And where it has one name.


class Beyond(Exception):
    """`what` does not lie under the ceiling. `key` is spelt as in a file."""

    def __init__(self, what: str, key: str = "", ceiling: str = "") -> None:
        self.what, self.key, self.ceiling = what, key, ceiling


Bound = Callable[[Any, Any, Ceiling], Any]  # From the policy's value and the ceiling's.


def _at_the_gateway(own: Any, above: Any, ceiling: Ceiling) -> Any:
    """`ceiling.Bounded` asks both policies, for each request."""
    return own


def _on_the_host(own: Any, above: Any, ceiling: Ceiling) -> Any:
    """A path means nothing until its links are followed, so the runner's `host/ceiling` decides."""
    return own


def _lower(own: float, above: float, ceiling: Ceiling) -> float:
    return min(own, above)


def _both(own: Iterable[Any], above: Iterable[Any], ceiling: Ceiling) -> tuple[Any, ...]:
    return tuple(sorted({*own, *above}))


def _each(allowed: Callable[[Any, Ceiling], bool], name: Callable[[Any], str] = str) -> Bound:
    def bound(own: Sequence[Any], above: Any, ceiling: Ceiling) -> Sequence[Any]:
        for item in own:
            if not allowed(item, ceiling):
                raise Beyond(name(item))
        return own

    return bound


def _switch(what: str) -> Bound:
    def bound(own: bool, above: bool, ceiling: Ceiling) -> bool:
        if own and not above:
            raise Beyond(what)
        return own

    return bound


def _absent(own: Sequence[str], above: Sequence[str], ceiling: Ceiling) -> Any:
    return _both(own, hidden_by(ceiling.policy), ceiling)


def hidden_by(ceiling: Policy) -> list[str]:
    """With its key files, and what its mounts cover."""
    plain = [key.file for key in ceiling.keys if key.file]
    plain += [place for key in ceiling.keys for place in login_places(key)]
    plain += [mount.at for mount in ceiling.filesystem.mounts]
    return [*ceiling.filesystem.absent, *(sealed_entry(path, path) for path in plain)]


def _image(own: str | None, above: str | None, ceiling: Ceiling) -> str | None:
    if own and own.startswith("docker://"):  # Any other is a path of the host's.
        if ".." in own or not any(fnmatchcase(own, glob) for glob in ceiling.images):
            raise Beyond(own)
    return own


def _home(own: str | None, above: str | None, ceiling: Ceiling) -> str | None:
    if own and not any(fnmatchcase(own, glob) for glob in ceiling.homes):
        raise Beyond(f"the lasting home {own}")
    return own


def _has_device(entry: str, ceiling: Ceiling) -> bool:
    listed = ceiling.policy.filesystem.devices
    return entry in listed or any(Pattern(each).covers(Pattern(entry).base) for each in listed)


def _proxy(own: str, above: str, ceiling: Ceiling) -> str:
    if own not in ("embedded", above):
        raise Beyond(f"the gateway {own}")
    return above


def _has_port(port: int, ceiling: Ceiling) -> bool:
    return any(port == host for host, _ in ceiling.policy.network.published)


def _has_credential(own: Credential, ceiling: Ceiling) -> bool:
    """Its scope is judged for each request."""
    listed = ceiling.policy.network.credentials
    return any(own.identity == each.identity and own.pass_own <= each.pass_own for each in listed)


def _has_backend(own: Backend, ceiling: Ceiling) -> bool:
    """Its models, features, routes and headers are judged for each request."""
    return any(
        (own.api, own.url) == (each.api, each.url)
        and (own.key is None or (each.key is not None and own.key.place == each.key.place))
        for each in ceiling.policy.inference.backends
    )


def _backend_name(backend: Backend) -> str:
    return f"the {backend.api} backend {backend.url}{', with that key,' if backend.key else ''}"


def _leaks(own: Leaks | None, above: Leaks | None, ceiling: Ceiling) -> Leaks | None:
    for canary in own.canaries if own else ():
        # A finding tells the command that it has guessed the value.
        is_listed = above and canary in above.canaries
        if canary.env and not (is_listed or canary.env in ceiling.policy.process.env):
            raise Beyond(f"the host's {canary.env}, as a canary,")
    if not (own and above):
        return own or above
    return Leaks(
        _both(own.find, above.find, ceiling),
        max(own.action, above.action, key=_LEAK_ACTIONS.index),
        tuple(sorted({*own.canaries, *above.canaries}, key=str)),
    )


def _may_detach(name: str, ceiling: Ceiling) -> bool:
    listed = ceiling.policy.process.may_detach
    return listed is None or name.lower() in map(str.lower, listed)


def _values(own: Any, above: Any, ceiling: Ceiling) -> Any:
    """A value takes nothing from the host. One that the ceiling sets is set in every run."""
    for name, value in own:
        if dict(above).get(name, value) != value:
            raise Beyond(f"another value of {name}")
    return _both(own, above, ceiling)


def _disk(own: int, above: int, ceiling: Ceiling) -> int:
    if own and not above:
        raise Beyond("a private disk")
    return min(own, above)


def _response(own: str, above: str, ceiling: Ceiling) -> str:
    """A ceiling can end a run, but never make it repeat a command that it did not ask to repeat."""
    return own if above in (own, "log") else "quarantine"


# By the path of each field in a sealed policy. A test fails if one is missing.
BOUNDS: dict[str, Bound] = {
    "runtime": lambda own, above, _: max(own, above, key=RUNTIMES.index),
    "require": _both,
    "filesystem.read": _on_the_host,
    "filesystem.write": _on_the_host,
    "filesystem.programs": _on_the_host,
    "filesystem.rootfs": _on_the_host,
    "filesystem.mounts": _on_the_host,
    "filesystem.absent": _absent,
    "filesystem.image": _image,
    "filesystem.home": _home,
    "filesystem.devices": _each(_has_device),
    "network.proxy": _proxy,
    "network.rules": _at_the_gateway,
    "network.locked": _at_the_gateway,
    "network.private": _at_the_gateway,
    "network.tunnel_send": _at_the_gateway,
    "network.tunnels": _each(
        lambda at, c: at in c.policy.network.tunnels, lambda at: join_authority(*at)
    ),
    "network.publish": _each(_has_port, "port {} of the host".format),
    "network.mapped": _each(
        lambda pair, c: _has_port(pair[0], c), lambda pair: f"{pair[0]}:{pair[1]}"
    ),
    "network.credentials": _each(
        _has_credential, lambda own: f"{own.env}, with that key, header, user and pass-own,"
    ),
    "network.leaks": _leaks,
    **{f"network.limits.{name}": _at_the_gateway for name in sealed.NetworkLimits._fields},
    "process.daemons": _each(_may_detach),
    "process.any_daemon": _switch("`daemons: allow`"),
    "process.debug": _switch("tracing"),
    "process.root": _switch("root"),
    "process.clipboard": _switch("setting the clipboard"),
    "process.env": _each(lambda name, c: name in c.policy.process.env, "the host's {}".format),
    "process.values": _values,
    "process.allow_syscalls": _each(lambda name, c: name in c.policy.process.allow_syscalls),
    "process.deny_syscalls": _both,
    **{
        f"process.limits.{name}": _lower
        for name in ("cpu", "memory", "pids", "open_files", "scratch", "time")
    },
    "process.limits.disk": _disk,
    "process.limits.written": _both,
    "inference.backends": _each(_has_backend, _backend_name),
    **{f"inference.budget.{name}": _at_the_gateway for name in sealed.Budget._fields},
    **{f"on_violation.{name}": _response for name in sealed.OnViolation._fields},
}
_AS_WRITTEN = {
    "network.mapped": "network.publish",
    "process.any_daemon": "process.daemons",
    "process.root": "process.user",
    "process.values": "process.env",
    "process.allow_syscalls": "process.syscalls.allow",
    "process.deny_syscalls": "process.syscalls.deny",
    "process.limits.written": "process.limits",
}


def as_written(field: str) -> str:
    """The key in a file that a field of the sealed policy comes from."""
    return _AS_WRITTEN.get(field, field.replace("_", "-"))


def value_at(policy: Policy, field: str) -> Any:
    return reduce(getattr, field.split("."), policy)


def under(policy: Policy, ceiling: Ceiling) -> Policy:
    """The policy as it runs under `ceiling`, sealed again. Raises `Beyond`."""
    for field, bound in BOUNDS.items():
        try:
            value = bound(value_at(policy, field), value_at(ceiling.policy, field), ceiling)
        except Beyond as error:
            raise Beyond(error.what, as_written(field), ceiling.name) from None
        policy = _with(policy, field.split("."), value)
    above = dict.fromkeys([*policy.ceilings, (ceiling.name, sealed.to_json(ceiling.policy))])
    return sealed.seal(policy._replace(ceilings=tuple(above)))


def _with(record: Any, names: list[str], value: Any) -> Any:
    name, *rest = names
    return record._replace(**{name: _with(getattr(record, name), rest, value) if rest else value})
