"""OpenShell's policies. There, paths are whole-path globs, order is free and any deny wins."""

import itertools
import math
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator

from sandbox_policy.builtin import SYSTEM_PATHS
from sandbox_tools.authoring.peers.draft import Draft, Section
from sandbox_tools.authoring.risks import nearness

_ACCESS = {
    "read-only": "GET,HEAD,OPTIONS",
    "read-write": "GET,HEAD,OPTIONS,POST,PUT,PATCH",
    "full": "*",
}
_MAX_QUERIES = 100  # Each mix of values takes a rule, and a short file can ask for billions.
_PLAIN = re.compile(r"[\w.~@:+,=-]+", re.ASCII)
_VALUE = re.compile(r"[\w.~-]+", re.ASCII)
# Endpoint keys that only add to what OpenShell allows or does, so that ignoring them is safe.
_HARMLESS = frozenset(
    "tls enforcement allow_encoded_slash credential_binding credential_signing signing_service"
    " signing_region request_body_credential_rewrite websocket_credential_rewrite"
    " allow_uninspected_credentials persisted_queries graphql_persisted_queries"
    " graphql_max_body_bytes mcp json_rpc".split()
)


class _Match(Section):
    method: str = ""
    path: str = ""
    query: dict[str, Any] = {}
    operation_type: str = ""
    operation_name: str = ""
    fields: list[str] = []


class _Allow(Section):
    allow: _Match


class _Endpoint(Section):
    host: str = ""
    port: int | None = None
    ports: list[int] = []
    path: str = ""
    protocol: Annotated[str, AfterValidator(str.lower)] = ""
    allowed_ips: list[str] = []
    access: Literal["read-only", "read-write", "full"] | None = None
    rules: list[_Allow] = []
    deny_rules: list[_Match] = []

    def places(self, host: str) -> list[tuple[str, int]]:
        host = f"[{host}]" if ":" in host and "[" not in host else host
        return [(host, port) for port in self.ports or ([self.port] if self.port else [])]


class _Binary(Section):
    path: str


class _Group(Section):
    name: str = ""
    endpoints: list[_Endpoint] = []
    binaries: list[_Binary] = []


class _Filesystem(Section):
    include_workdir: bool = False
    read_only: list[str] = []
    read_write: list[str] = []


class File(Section):
    version: Literal["1"]
    filesystem_policy: _Filesystem | None = None
    network_policies: dict[str, _Group] | None = None


class _Path(NamedTuple):
    segments: tuple[str, ...]
    exact: bool

    def __str__(self) -> str:
        return "/" + "/".join(self.segments) + "$" * self.exact


def carry(file: File, *, strict: bool) -> Draft:
    draft = Draft()
    paths = file.filesystem_policy or _Filesystem(include_workdir=True)
    if paths.include_workdir:
        draft.add("filesystem", "write", ".")
    if named := [p for p in paths.read_only + paths.read_write if p not in SYSTEM_PATHS]:
        draft.leave(", ".join(named), "paths in a container image, not on this host")
    draft.leave_others(file)

    groups = file.network_policies or {}
    endpoints = [endpoint for group in groups.values() for endpoint in group.endpoints]
    for endpoint in endpoints:
        _denies(draft, endpoint)
    if (file.model_extra or {}).get("network_middlewares"):
        draft.warnings.append("network_middlewares filtered content, and nothing here does")
        if strict:
            draft.leave("network_policies", "they relied on network_middlewares")
            return draft

    usable = []
    for name, group in groups.items():
        programs = ", ".join(binary.path for binary in group.binaries)
        limited = not any(binary.path in ("**", "/**") for binary in group.binaries)
        if not programs:
            draft.leave(name, "it lists no binaries, so it allows nothing")
        elif limited and strict:
            draft.leave(name, f"rules cannot be limited to its binaries ({programs})")
        else:
            if limited:
                draft.warnings.append(
                    f"{name} was limited to binaries ({programs}); here every program in the"
                    " sandbox gets its rules. --strict leaves it out"
                )
            usable += [(name, e) for e in group.endpoints if _is_usable(draft, name, e)]

    # A GraphQL endpoint alone decides its path, whatever a broader rule allows.
    graphql = [endpoint for endpoint in endpoints if endpoint.protocol == "graphql"]
    for name, endpoint in usable:
        if endpoint.protocol == "graphql":
            _graphql(draft, name, endpoint, alone=len(graphql) == 1 or _apart(endpoint, graphql))
    for endpoint in graphql:
        _deny(draft, endpoint, "ANY", str(_broad_path(endpoint.path)))
    guarded = {port for e in endpoints if e.deny_rules for _, port in e.places("")}
    for name, endpoint in usable:
        if endpoint.protocol != "graphql":
            _allows(draft, name, endpoint, guarded)
    return draft


def _is_usable(draft: Draft, name: str, endpoint: _Endpoint) -> bool:
    unknown = [key for key in endpoint.others() if key not in _HARMLESS]
    why = ""
    if unknown:
        why = f"{unknown[0]} is not known here, and may be a limit"
    elif endpoint.allowed_ips or not endpoint.host:
        why = "allowed_ips limits one endpoint, and network.private would open the range to all"
    elif re.search(r"[*?\[{]", endpoint.host.removeprefix("**.").strip("[]")):
        why = "our only host pattern is any depth of subdomain; name the hosts"
    elif nearness(endpoint.host) in ("loopback", "link-local"):
        why = "OpenShell never reaches loopback or link-local addresses"
    elif endpoint.protocol not in ("", "rest", "websocket", "graphql", "tcp"):
        why = f"{endpoint.protocol} rules have no counterpart (for MCP, see the tools= option)"
    elif not endpoint.places(endpoint.host):
        why = "it has no port"
    if why:
        draft.leave(f"{name} {endpoint.host}", why)
    if endpoint.port and endpoint.ports and endpoint.port not in endpoint.ports:
        draft.leave(f"{name} {endpoint.host} port {endpoint.port}", "`ports` stands in its place")
    if endpoint.access and endpoint.rules:
        draft.leave(f"{name} {endpoint.host} access", "`rules` stands in its place")
    for key in endpoint.others():
        if "credential" in key:
            draft.leave(f"{name} {key}", "declare the secret under network.credentials")
    return not why


def _allows(draft: Draft, name: str, endpoint: _Endpoint, guarded: set[int]) -> None:
    for host, port in endpoint.places(endpoint.host.replace("**.", "*.")):
        if endpoint.protocol != "tcp":
            for methods, rest in _requests(draft, name, endpoint):
                draft.allow(methods, host, port, rest, name)
        elif port in guarded:
            draft.leave(f"{name} {host}:{port}", "a tunnel would bypass the deny rules on its port")
        else:
            draft.add("network", "tunnels", f"{host}:{port}")


def _requests(draft: Draft, name: str, endpoint: _Endpoint) -> Iterator[tuple[str, str]]:
    """The methods and path of each rule that an endpoint allows."""
    if not (endpoint.protocol or endpoint.access or endpoint.rules):
        draft.leave("endpoints with no protocol", "only HTTP is carried; see WS and `tunnels`")
        matches = [_Match(method="*", path="**")]
    elif endpoint.access and not endpoint.rules:
        methods = _ACCESS[endpoint.access]
        if endpoint.protocol == "websocket":
            methods = "GET" if endpoint.access == "read-only" else "GET,WEBSOCKET_TEXT"
        matches = [_Match(method=methods, path="**")]
    else:
        matches = [rule.allow for rule in endpoint.rules]
    # Our WS rule covers the upgrade and messages both ways, so the source must allow both.
    sends = {m.path for m in matches if re.search(r"WEBSOCKET_TEXT|\*", m.method.upper())}
    for match in matches:
        what = f"{name} {match.method} {endpoint.host} {match.path}"
        methods = {"*": "ANY", "GET": "GET,HEAD"}.get(match.method.upper(), match.method.upper())
        if endpoint.protocol == "websocket":
            if methods == "WEBSOCKET_TEXT":
                continue
            if match.path not in sends or not methods.startswith(("GET", "ANY")):
                draft.leave(what, "a WebSocket here carries messages both ways")
                continue
            methods = "WS"
        path = _meet(_narrow_path(match.path), _narrow_path(endpoint.path or "**"))
        queries = _queries(match.query)
        reserved = match.method.upper() in ("ANY", "WS")  # Mere method names to OpenShell.
        if not path or not methods or reserved or queries is None or match.others():
            draft.leave(what, "no rule matches only what its patterns do")
        else:
            yield from ((methods, f"{path}{query}") for query in queries)


def _graphql(draft: Draft, name: str, endpoint: _Endpoint, *, alone: bool) -> None:
    denied = {match.operation_type.lower() or "*" for match in endpoint.deny_rules}
    matches = [rule.allow for rule in endpoint.rules]
    if endpoint.access and not matches:
        kinds = ["query"] if endpoint.access == "read-only" else ["query", "mutation"]
        matches = [_Match(operation_type=kind) for kind in kinds]
    words = []
    for match in matches:
        kind = match.operation_type.lower()
        plain = not (match.operation_name or match.others() or denied & {kind, "*"})
        fields = match.fields or ["*"]
        if plain and kind == "query" and fields == ["*"]:
            words.append("query")
        elif plain and kind == "mutation" and all(re.fullmatch(r"[\w*]+", f) for f in fields):
            words += [field for field in fields if field != "query"]
        else:
            draft.leave(f"{name} GraphQL {kind}", "only any query, or mutations by field, can be")
    path = _narrow_path(endpoint.path or "**")
    if not path or not alone:
        draft.leave(f"{name} {endpoint.host}", "its GraphQL path is a pattern, or is shared")
    elif words:
        for host, port in endpoint.places(endpoint.host.replace("**.", "*.")):
            draft.allow("POST", host, port, f"{path} graphql={','.join(words)}", name)


def _apart(endpoint: _Endpoint, graphql: list[_Endpoint]) -> bool:
    return not any(
        ("*" in other.host + endpoint.host or other.host.lower() == endpoint.host.lower())
        and _meet(_broad_path(other.path), _broad_path(endpoint.path))
        for other in graphql
        if other is not endpoint
    )


def _denies(draft: Draft, endpoint: _Endpoint) -> None:
    for match in endpoint.deny_rules:
        if endpoint.protocol == "graphql" and match.operation_type:
            continue
        if endpoint.protocol not in ("", "rest", "websocket") or match.operation_type:
            _deny(draft, endpoint, "ANY", str(_broad_path(endpoint.path)))
            continue
        method = match.method.upper() or "*"
        methods = {"*": "ANY", "GET": "GET,WS", "WEBSOCKET_TEXT": "WS"}.get(method, method)
        queries = _queries(match.query)
        if queries is None or not _narrow_path(match.path):
            draft.leave(f"the pattern in the deny of {match.path}", "a broader deny stands for it")
        for query in queries or [""]:
            _deny(draft, endpoint, methods, f"{_broad_path(match.path)}{query}")


def _deny(draft: Draft, endpoint: _Endpoint, methods: str, rest: str) -> None:
    host = re.sub(r"^.*[*?\]}][^.]*\.", "*.", endpoint.host)
    for name, port in endpoint.places(host):
        draft.deny(methods, name, port, rest)


def _narrow_path(glob: str) -> _Path | None:
    """The rule path that matches what `glob` does, if there is one."""
    if glob in ("**", "/**"):
        return _Path((), False)
    prefix = glob.endswith("/**")
    parts = glob.removesuffix("/**").removesuffix("/").split("/")
    if not glob or parts[0] or not all(map(_is_segment, parts[1:])):
        return None
    return _Path((*parts[1:], "*"), False) if prefix else _Path(tuple(parts[1:]), True)


def _broad_path(glob: str) -> _Path:
    """A rule path that matches all that `glob` does."""
    if exact := _narrow_path(glob):
        return exact
    parts = [part for part in glob.split("/") if part]
    fixed = list(itertools.takewhile(lambda part: not re.search(r"\*\*|[{\[]", part), parts))
    segments = tuple(part if _is_segment(part) else "*" for part in fixed)
    return _Path(segments, bool(parts) and fixed == parts)


def _is_segment(part: str) -> bool:
    return part == "*" or (bool(_PLAIN.fullmatch(part)) and part not in (".", ".."))


def _meet(a: _Path | None, b: _Path | None) -> _Path | None:
    """The paths that both match."""
    if not a or not b:
        return None
    short, long = sorted((a, b), key=lambda path: len(path.segments))
    size = len(short.segments)
    pairs = list(zip(short.segments, long.segments, strict=False))
    if (short.exact and size < len(long.segments)) or any("*" != x != y != "*" for x, y in pairs):
        return None
    head = tuple(y if x == "*" else x for x, y in pairs)
    return _Path(head + long.segments[size:], short.exact or long.exact)


def _queries(matchers: dict[str, Any]) -> list[str] | None:
    """One `?name=value` text for each way to meet `matchers`; None for a pattern, or too many."""
    choices = []
    for name, matcher in matchers.items():
        values = (
            matcher.get("any") or [matcher.get("glob")] if isinstance(matcher, dict) else [matcher]
        )
        if not isinstance(values, list):
            return None
        if not all(isinstance(text, str) and _VALUE.fullmatch(text) for text in (name, *values)):
            return None
        choices.append([f"{name}={value}" for value in values])
    if math.prod(map(len, choices)) > max([_MAX_QUERIES, *map(len, choices)]):
        return None
    return ["?" + "&".join(pairs) if pairs else "" for pairs in itertools.product(*choices)]
