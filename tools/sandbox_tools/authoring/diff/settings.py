"""The keys whose values compare directly: lists of grants, limits and modes."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from sandbox_policy.canonical import join_authority
from sandbox_policy.ceiling_keys import RUNTIMES, as_written, value_at
from sandbox_policy.sealed import (
    Backend,
    Budget,
    Credential,
    Leaks,
    Limits,
    Mount,
    NetworkLimits,
    OnViolation,
    Policy,
)
from sandbox_policy.units import format_duration, format_size
from sandbox_tools.authoring.diff.widening import Widening

_Found = Iterator[tuple[str, str, str]]
_Compare = Callable[[Any, Any], _Found]


def _added(example: str, name: Callable[[Any], str] = str) -> _Compare:
    def compare(old: Sequence[Any], new: Sequence[Any]) -> _Found:
        for item in new:
            if name(item) not in map(name, old):
                yield example.format(name(item)), "not listed", "listed"

    return compare


def _removed(example: str, before: str, after: str) -> _Compare:
    return lambda old, new: (
        (example.format(item), before, after) for item in old if item not in new
    )


def _changed(example: str, unset: str = "") -> _Compare:
    """Any other value is a widening. So is no value, if `unset` says what stands in for one."""

    def compare(old: str | None, new: str | None) -> _Found:
        if new != old and (new or unset):
            yield example.format(new or unset), old or "not set", new or "not set"

    return compare


def _weaker(example: str, *order: str) -> _Compare:
    def compare(old: str, new: str) -> _Found:
        if order.index(new) < order.index(old):
            yield example, old, new

    return compare


def _raised(name: str) -> _Compare:
    show: Callable[[Any], str] = "{:,}".format
    if name in ("header_size", "url_length", "body", "memory", "scratch", "disk"):
        show = format_size
    elif name in ("idle", "reply", "ask", "time"):
        show = format_duration

    def compare(old: float, new: float) -> _Found:
        if new and not old:
            yield f"take {show(new)} of the host's {name}", "not set", show(new)
        elif new > old:
            yield f"go past {show(old)}", show(old), show(new)

    return compare


def _turned_on(example: str) -> _Compare:
    def compare(old: bool, new: bool) -> _Found:
        if new and not old:
            yield example, "refused", "allowed"

    return compare


def _mounts(old: Sequence[Mount], new: Sequence[Mount]) -> _Found:
    for mount in new:
        if mount not in old and mount._replace(write=True) not in old:
            example = f"{'write' if mount.write else 'read'} {mount.source} at {mount.at}"
            yield example, "not listed", "listed"
    for mount in old:
        if all(other.at != mount.at for other in new):
            yield f"reach what a mount covered at {mount.at}", "listed", "not listed"


def _mapped(ports: tuple[int, int]) -> str:
    return f"{f'port {ports[0]}' if ports[0] else 'a free port'}, from {ports[1]}"


def _own_credentials(old: Sequence[Credential], new: Sequence[Credential]) -> _Found:
    def scopes(credentials: Sequence[Credential]) -> list[str]:
        return [str(scope).split()[1] for c in credentials if c.pass_own for scope in c.scopes]

    return _added("send a credential of its own to {}")(scopes(old), scopes(new))


def _backend_headers(old: Sequence[Backend], new: Sequence[Backend]) -> _Found:
    def headers(backends: Sequence[Backend]) -> list[str]:
        return [f"{name} to {backend.url}" for backend in backends for name in backend.headers]

    return _added("send the header {}")(headers(old), headers(new))


def _leaks(old: Leaks | None, new: Leaks | None) -> _Found:
    def sought(leaks: Leaks | None) -> list[str]:
        if leaks is None:
            return []
        kinds = {"hidden": "a hidden file's secret", "patterns": "a key of a known shape"}
        canaries = [f"the canary {each.file or f'${each.env}'}" for each in leaks.canaries]
        return [kinds[kind] for kind in leaks.find] + canaries

    yield from _removed("send {} unseen", "looked for", "not looked for")(sought(old), sought(new))
    if old and new:
        yield from _weaker("send what is found", "log", "ask", "deny")(old.action, new.action)


# By the path of each field in a sealed policy.
COMPARED: dict[str, _Compare] = {
    "runtime": _weaker("reach more of the host's kernel", *RUNTIMES),
    "require": _removed("run with no {}", "required", "not required"),
    "filesystem.programs": _added("run {}"),
    "filesystem.rootfs": _changed("read the files of {}", "another root"),
    "filesystem.image": _changed("read the files of {}", "another root"),
    "filesystem.home": _changed("keep files between runs in the home {}"),
    "filesystem.devices": _added("open {}"),
    "filesystem.mounts": _mounts,
    "network.proxy": _changed("use the keys and ceiling of the gateway {}"),
    "network.tunnels": _added("send anything to {}, unread", lambda at: join_authority(*at)),
    "network.publish": _added("serve the host on port {}"),
    "network.mapped": _added("serve the host on {}", _mapped),
    "network.leaks": _leaks,
    "network.credentials": _own_credentials,  # `network` compares the rest of these two.
    "inference.backends": _backend_headers,
    **{f"network.limits.{name}": _raised(name) for name in NetworkLimits._fields},
    "process.daemons": _added("leave {} running", str.lower),
    "process.any_daemon": _turned_on("leave any program running"),
    "process.debug": _turned_on("trace its own processes"),
    "process.clipboard": _turned_on("set your clipboard"),
    "process.root": _turned_on("be root in the image"),
    "process.env": _added("read the host's ${}"),
    "process.values": _added("start with {}", "=".join),
    "process.allow_syscalls": _added("call {}"),
    "process.deny_syscalls": _removed("call {}", "denied", "not denied"),
    **{f"process.limits.{name}": _raised(name) for name in Limits._fields},
    "process.limits.written": _removed(
        "run on a host that cannot fully enforce {}", "set, so enforced or no run", "a default"
    ),
    **{f"inference.budget.{name}": _raised(name) for name in Budget._fields},
    **{
        f"on_violation.{name}": _weaker("go on after a violation", "log", "rebuild", "quarantine")
        for name in OnViolation._fields
    },
}
_IN_PART = {
    "network.credentials": "network.credentials.pass-own",
    "inference.backends": "inference.backends.headers",
}


def widenings(old: Policy, new: Policy) -> Iterator[Widening]:
    for field, compare in COMPARED.items():
        values = value_at(old, field), value_at(new, field)
        for found in compare(*values):
            yield Widening(_IN_PART.get(field) or as_written(field), *found)
