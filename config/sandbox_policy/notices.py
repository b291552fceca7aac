"""Values that a policy accepts, and that do not do what their author must have meant.

They load, since a released policy must go on loading. Each notice gives a spelling that works.
"""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from sandbox_policy.endpoints import is_model_host
from sandbox_policy.errors import printable
from sandbox_policy.paths import Pattern, ancestors, nearest, within
from sandbox_policy.ports import policy_ports
from sandbox_policy.rules import REFUSING, Rule
from sandbox_policy.sealed import Budget, KeySource, NetworkLimits, Policy

# The syntax of other tools, which is part of a name here: what it looks like, and the fix.
_IN_PATHS = (
    (r"\$[{(A-Za-z]|%\w+%", "write the path out, since variables are not expanded"),
    (r"\{.*,", "give each choice an entry of its own, since braces are plain text"),
    (r"\[.*\]", "use `?` or `*`, since brackets are plain text"),
    (r":(ro|rw)\b|[:;,][/~.]|, ", "give each path an entry of its own, and no place or mode"),
    (r"/!", "name what to hide under `absent`, since `!` is plain text"),
    (r"\\", "separate folders with `/`, and escape nothing"),
    (r"\s/|/\s|\s$", "remove the space, give each path an entry, and start a comment with `#`"),
)
_APPROVE = "approve the host under inference.backends"
_FIRST_OPEN_PORT = 1024  # Only root listens below it.
_SEARCHED = 1024  # Characters of a path, since a search can take the square of that.


class Notice(NamedTuple):
    place: tuple[str | int, ...]  # The keys and indexes that lead to it in the file.
    cause: str
    fix: str


def notices(policy: Policy) -> list[str]:
    """One line for each, safe to print."""
    return [
        printable(f"{'.'.join(key for key in place if isinstance(key, str))}: {cause}; {fix}")
        for place, cause, fix in placed_notices(policy)
    ]


def placed_notices(policy: Policy) -> list[Notice]:
    checks = (_filesystem, _network, _service_ports, _process, _inference)
    return [notice for check in checks for notice in check(policy)]


def _filesystem(policy: Policy) -> Iterator[Notice]:
    absent = [Pattern(entry) for entry in policy.filesystem.absent]
    plain = {pattern.base for pattern in absent if not pattern.parts}
    globs = [pattern for pattern in absent if pattern.parts]
    for key in ("read", "write", "absent"):
        for pattern in map(Pattern, getattr(policy.filesystem, key)):
            place, path = ("filesystem", key), pattern.text
            if fix := _foreign_syntax(path, policy.workdir):
                yield Notice(place, f"`{path}` is read as one path, and names nothing", fix)
            elif key != "absent" and (
                above := nearest(pattern.base, plain)
                or next((glob.text for glob in globs if glob.covers(pattern.base)), None)
            ):
                cause = f"`{path}` grants nothing, because `{above}` is absent"
                yield Notice(place, cause, "narrow that `absent` entry, or remove this one")


def _foreign_syntax(path: str, workdir: str) -> str | None:
    """The fix, if the part of `path` that does not exist is written for another tool."""
    path = path[:_SEARCHED]
    known = next(p for p in (path, *ancestors(path)) if within(workdir, p) or os.path.lexists(p))
    rest = path[len(known.rstrip("/")) :]
    return next((fix for syntax, fix in _IN_PATHS if re.search(syntax, rest)), None)


def _network(policy: Policy) -> Iterator[Notice]:
    network, backends = policy.network, policy.inference.backends
    pinned = {backend.host for backend in backends}
    for index, rule in enumerate(network.rules):
        place = ("network", "rules", index)
        yield from _literals(place, rule)
        if rule.action not in REFUSING and rule.host not in pinned and is_model_host(rule.host):
            cause = f"`{rule}` never {rule.action}s, because no rule opens a model host"
            yield Notice(place, cause, _APPROVE)
    for host, port in network.tunnels:
        if is_model_host(host):
            cause = f"{host}:{port} stays closed, because no tunnel opens a model host"
            yield Notice(("network", "tunnels"), cause, _APPROVE)
    for index, credential in enumerate(network.credentials):
        place = ("network", "credentials", index)
        yield from _ttl(place, credential.key)
        for scope in credential.scopes:
            yield from _literals(place, scope)
    if network.limits.body != NetworkLimits().body and not (
        backends or network.credentials or any(rule.inspected for rule in network.rules)
    ):
        cause = "this bounds only a body that is inspected, and this policy inspects none"
        yield Notice(("network", "limits", "body"), cause, "to stop uploads, allow only GET,HEAD")


def _service_ports(policy: Policy) -> Iterator[Notice]:
    """An image's services take these by default, and an init script may hide why one failed."""
    for port in policy_ports(policy)[1] if policy.process.root else ():
        if port < _FIRST_OPEN_PORT:
            cause = (
                f"localhost:{port} leads to the host, so no service of the image can listen there"
            )
            yield Notice(("network",), cause, "if one must, move the host's server to another port")


def _literals(place: tuple[str | int, ...], rule: Rule) -> Iterator[Notice]:
    if rule.query and any("*" in name + value for name, value in rule.query):
        cause = f"in the query of `{rule}`, `*` matches only a star"
        yield Notice(place, cause, "name each value, or leave the parameter out to match any")
    if "{" in "".join(rule.segments):
        cause = f"in the path of `{rule}`, braces match only braces"
        yield Notice(place, cause, "write `*` for any one segment, or a rule for each name")
    for word in rule.graphql:
        if word != "query" and word.lower() in ("query", "mutation", "subscription"):
            cause = f"`graphql={word}` allows only a mutation of that name"
            yield Notice(
                place, cause, "write `query`, each mutation's name, or `*` for all of them"
            )


def _ttl(place: tuple[str | int, ...], key: KeySource | None) -> Iterator[Notice]:
    if key and key.env and not key.cloud and key.ttl != KeySource().ttl:
        cause = "a variable cannot change during a run, so this does nothing"
        yield Notice((*place, "key", "ttl"), cause, "read the key from a `file` or a `command`")


def _process(policy: Policy) -> Iterator[Notice]:
    for name in policy.process.daemons:
        if re.search(r"[*?\[,/]", name):
            words = re.findall(r"[\w.+-]+", name.rpartition("/")[2])
            listed = f"list each program, as in `daemons: {{allow: [{', '.join(words)}]}}`"
            yield Notice(
                ("process", "daemons"),
                f"`{name}` allows nothing, because an entry is one program's plain name",
                listed if words else "write `daemons: allow` to let every program detach",
            )
    for name, value in policy.process.values:
        if re.search(r"\$[{(A-Z]|^~/", value):  # The value is not repeated: it may be a secret.
            cause = f"`$` and `~` are not expanded in the value of {name}"
            yield Notice(("process", "env"), cause, f"write it out, or pass yours in as `{name}`")


def _inference(policy: Policy) -> Iterator[Notice]:
    backends, budget = policy.inference.backends, policy.inference.budget
    seen = set()
    for index, backend in enumerate(backends):
        place = ("inference", "backends", index)
        yield from _ttl(place, backend.key)
        if (backend.api, backend.url) in seen:
            cause = f"an earlier backend takes every model call to {backend.url}"
            yield Notice(place, cause, "list the models of both in one entry")
        seen.add((backend.api, backend.url))
        for model in backend.models:
            if re.search(r"[,|{^$]|-\.\*", model):
                cause = f"`{model}` is read as one name, in which only `*` stands for any text"
                yield Notice((*place, "models"), cause, "list each one, as in `[a-*, b]`")
        for route in backend.routes:
            yield from _literals((*place, "routes"), route)
    if budget != Budget() and not backends:
        cause = "this counts only calls to a backend, and there is none"
        yield Notice(("inference", "budget"), cause, "name the server under inference.backends")
