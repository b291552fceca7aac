"""OpenShell's policies. There, paths are whole-path globs, order is free and any deny wins."""

import ipaddress
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import AfterValidator

from sandbox_policy.builtin import SYSTEM_PATHS
from sandbox_tools.authoring.globs import classes
from sandbox_tools.authoring.peers import openshell_globs as globs
from sandbox_tools.authoring.peers.draft import Draft, Section
from sandbox_tools.authoring.risks import nearness

_ACCESS = {
    "read-only": "GET,HEAD,OPTIONS",
    "read-write": "GET,HEAD,OPTIONS,POST,PUT,PATCH",
    "full": "*",
}
_BY_BODY = ("graphql", "mcp")
_NEVER_REACHED = [
    ipaddress.ip_network(text) for text in ("127.0.0.0/8", "169.254.0.0/16", "::1", "fe80::/10")
]
# Endpoint keys that only add to what OpenShell allows or does, so that ignoring them is safe.
_HARMLESS = frozenset(
    "tls allow_encoded_slash credential_binding credential_signing signing_service"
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
    tool: Any = None
    params: dict[str, Any] = {}

    def tools(self) -> list[str] | None:
        """The globs of the MCP tools that it is about, if a rule can say them."""
        if self.others() or set(self.params) - {"name"} or (self.tool and self.params):
            return None
        found = globs.choices(self.tool or self.params.get("name") or "*") or [""]
        return found if all(re.fullmatch(r"[\w./:*?-]+", name) for name in found) else None


class _Allow(Section):
    allow: _Match


class Endpoint(Section):
    host: str = ""
    port: int | None = None
    ports: list[int] = []
    path: str = ""
    protocol: Annotated[str, AfterValidator(str.lower)] = ""
    enforcement: str = ""
    allowed_ips: list[str] = []
    access: Literal["read-only", "read-write", "full"] | None = None
    rules: list[_Allow] = []
    deny_rules: list[_Match] = []

    @property
    def one_label(self) -> bool:
        """There `*.` is one label and `**.` any depth, which is our `*.`."""
        return self.host.startswith("*.")

    def places(self) -> list[tuple[str, int]]:
        return self.places_of(re.sub(r"^\*\*\.", "*.", self.host))

    def places_of(self, host: str) -> list[tuple[str, int]]:
        host = f"[{host}]" if ":" in host and "[" not in host else host
        return [(host, port) for port in self.ports or ([self.port] if self.port else [])]


class _Binary(Section):
    path: str


class _Group(Section):
    name: str = ""
    endpoints: list[Endpoint] = []
    binaries: list[_Binary] = []


class _Filesystem(Section):
    include_workdir: bool = False
    read_only: list[str] = []
    read_write: list[str] = []


class File(Section):
    version: Literal["1"]
    filesystem_policy: _Filesystem | None = None
    network_policies: dict[str, _Group] | None = None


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
            usable += [(name, e) for e in group.endpoints if _is_usable(draft, name, e, strict)]

    # A GraphQL or MCP endpoint alone decides its path, whatever a broader rule allows.
    by_body = [endpoint for endpoint in endpoints if endpoint.protocol in _BY_BODY]
    for name, endpoint in usable:
        if endpoint.protocol == "graphql":
            _allow_body(draft, name, endpoint, by_body, "POST", _graphql(draft, name, endpoint))
        elif endpoint.protocol == "mcp":
            option = _mcp(draft, name, endpoint, strict)
            _allow_body(draft, name, endpoint, by_body, "GET,POST,DELETE", option)
    for endpoint in by_body:
        _deny(draft, endpoint, "ANY", str(globs.broad_path(endpoint.path)))
    guarded = {port for e in endpoints if e.deny_rules for _, port in e.places()}
    # One label is any depth, after a deny of two or more. So those come last, the deepest first.
    usable.sort(key=lambda each: (1, -each[1].host.count(".")) if each[1].one_label else (0, 0))
    for name, endpoint in usable:
        if endpoint.protocol not in _BY_BODY:
            _allows(draft, name, endpoint, guarded)
    return draft


def _is_usable(draft: Draft, name: str, endpoint: Endpoint, strict: bool) -> bool:
    unknown = [key for key in endpoint.others() if key not in _HARMLESS]
    why, labels = "", endpoint.host.split(".")
    if unknown:
        why = f"{unknown[0]} is not known here, and may be a limit"
    elif (endpoint.allowed_ips and strict) or not endpoint.host:
        why = "allowed_ips limits one endpoint, and network.private would open the range to all"
    elif re.search(r"\*\*|[?\[{]", endpoint.host.removeprefix("**.").strip("[]")):
        why = "a host's only wildcard here is `*`; name the hosts"
    elif endpoint.one_label and ("*" in "".join(labels[-2:]) or endpoint.protocol in _BY_BODY):
        why = "`*.` is any depth of subdomain here; name the hosts"
    elif nearness(endpoint.host) in ("loopback", "link-local"):
        why = "OpenShell never reaches loopback or link-local addresses"
    elif endpoint.protocol not in ("", "rest", "websocket", "tcp", *_BY_BODY):
        why = f"{endpoint.protocol} rules have no counterpart"
    elif not endpoint.places():
        why = "it has no port"
    if why:
        draft.leave(f"{name} {endpoint.host}", why)
    elif endpoint.allowed_ips:
        _addresses(draft, endpoint)
    if endpoint.port and endpoint.ports and endpoint.port not in endpoint.ports:
        draft.leave(f"{name} {endpoint.host} port {endpoint.port}", "`ports` stands in its place")
    if endpoint.access and endpoint.rules:
        draft.leave(f"{name} {endpoint.host} access", "`rules` stands in its place")
    if not why and endpoint.protocol not in ("", "tcp"):
        if endpoint.enforcement != "enforce":
            draft.leave(f"{name} {endpoint.host} audit mode", "here its rules are enforced")
    if not (why or endpoint.allowed_ips):
        draft.leave("private addresses", "list the ranges that you need under network.private")
    for key in endpoint.others():
        if "credential" in key:
            draft.leave(f"{name} {key}", "declare the secret under network.credentials")
    return not why


def _addresses(draft: Draft, endpoint: Endpoint) -> None:
    draft.warnings.append(
        f"{endpoint.host} was limited to allowed_ips; here it may have a public address too, and"
        " network.private opens those ranges to every allowed name. --strict leaves it out"
    )
    for text in endpoint.allowed_ips:
        try:
            block = ipaddress.ip_network(text, strict=False)
        except ValueError:
            draft.leave(f"allowed_ips {text}", "it is not a range of addresses")
            continue
        if any(block.overlaps(never) for never in _NEVER_REACHED):
            draft.leave(f"allowed_ips {text}", "it holds loopback or link-local addresses")
        elif not block.is_global:
            draft.add("network", "private", str(block))


def _allows(draft: Draft, name: str, endpoint: Endpoint, guarded: set[int]) -> None:
    for host, port in endpoint.places():
        if endpoint.protocol != "tcp":
            if endpoint.one_label:
                draft.deny("ANY", f"*.{host}", port, "/")
            for methods, rest in _requests(draft, name, endpoint):
                draft.allow(methods, host, port, rest, name)
        elif port in guarded:
            draft.leave(f"{name} {host}:{port}", "a tunnel would bypass the deny rules on its port")
        else:
            draft.add("network", "tunnels", f"{host}:{port}")


def _requests(draft: Draft, name: str, endpoint: Endpoint) -> Iterator[tuple[str, str]]:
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
        path = globs.meet(globs.narrow_path(match.path), globs.narrow_path(endpoint.path or "**"))
        queries = globs.queries(match.query)
        reserved = match.method.upper() in ("ANY", "WS")  # Mere method names to OpenShell.
        foreign = match.others() or match.tool or match.params
        if not path or not methods or reserved or queries is None or foreign:
            draft.leave(what, "no rule matches only what its patterns do")
        else:
            yield from ((methods, f"{path}{query}") for query in queries)


def _graphql(draft: Draft, name: str, endpoint: Endpoint) -> str:
    denied = {match.operation_type.lower() or "*" for match in endpoint.deny_rules}
    matches = [rule.allow for rule in endpoint.rules]
    if endpoint.access and not matches:
        kinds = ["query"] if endpoint.access == "read-only" else ["query", "mutation"]
        matches = [_Match(operation_type=kind) for kind in kinds]
    words = []
    for match in matches:
        kind = match.operation_type.lower()
        limited = match.operation_name or match.others() or match.tool or match.params
        plain = not (limited or denied & {kind, "*"})
        fields = match.fields or ["*"]
        if plain and kind == "query" and fields == ["*"]:
            words.append("query")
        elif plain and kind == "mutation" and all(re.fullmatch(r"[\w*]+", f) for f in fields):
            words += [field for field in fields if field != "query"]
        else:
            draft.leave(f"{name} GraphQL {kind}", "only any query, or mutations by field, can be")
    return f"graphql={','.join(words)}" if words else ""


def _mcp(draft: Draft, name: str, endpoint: Endpoint, strict: bool) -> str:
    what, options = f"{name} {endpoint.host}", (endpoint.model_extra or {}).get("mcp")
    flag = options.get("allow_all_known_mcp_methods") if isinstance(options, dict) else None
    every = str(flag).lower() == "true"
    matches = [rule.allow for rule in endpoint.rules] or [_Match()] * every
    calls = ("tools/call", "tools/*", *[""] * every)
    tools = []
    for match in matches:
        if match.method in calls:
            tools += match.tools() or []
            if match.tools() is None:
                draft.leave(f"{what} {match.method}", "no rule matches only the tools that it does")
    for match in endpoint.deny_rules:
        # A deny of another method may be of one that `tools=` always passes.
        for denied in (match.tools() if match.method in calls else None) or ["*"]:
            for tool in [t for t in tools if frozenset({t, denied}) in classes([t, denied])]:
                tools.remove(tool)
                draft.leave(f"{what} tool {tool}", "a deny covers some of it; name the tools")
    if not tools:
        draft.leave(what, "no tool of it is left, and an MCP rule here opens only tools")
        return ""
    if not (every and _Match() in matches):
        if strict:
            draft.leave(what, "`tools=` would also pass the MCP methods that list and ping")
            return ""
        draft.warnings.append(
            f"{what} named its MCP methods; `tools=` passes all that list, ping or keep up a"
            " session. --strict leaves it out"
        )
    draft.leave(f"{what} resources and prompts", "under `tools=`, only tools can be used")
    return f"tools={','.join(tools)}"


def _allow_body(
    draft: Draft, name: str, endpoint: Endpoint, by_body: list[Endpoint], methods: str, option: str
) -> None:
    path = globs.narrow_path(endpoint.path or "**")
    if not path or any(_overlap(endpoint, other) for other in by_body if other is not endpoint):
        draft.leave(f"{name} {endpoint.host}", "no rule can say its path, or another shares it")
    elif option:
        for host, port in endpoint.places():
            draft.allow(methods, host, port, f"{path} {option}", name)


def _overlap(one: Endpoint, other: Endpoint) -> bool:
    hosts = "*" in other.host + one.host or other.host.lower() == one.host.lower()
    return hosts and globs.may_meet(one.path, other.path)


def _denies(draft: Draft, endpoint: Endpoint) -> None:
    for match in endpoint.deny_rules:
        if endpoint.protocol == "mcp" or (endpoint.protocol == "graphql" and match.operation_type):
            continue
        if endpoint.protocol not in ("", "rest", "websocket") or match.operation_type:
            draft.leave(f"a deny rule of {endpoint.host}", "a deny of the endpoint stands for it")
            _deny(draft, endpoint, "ANY", str(globs.broad_path(endpoint.path)))
            continue
        method = match.method.upper() or "*"
        methods = {"*": "ANY", "GET": "GET,WS", "WEBSOCKET_TEXT": "WS"}.get(method, method)
        queries = globs.queries(match.query)
        if queries is None or not globs.narrow_path(match.path):
            draft.leave(f"the pattern in the deny of {match.path}", "a broader deny stands for it")
        for query in queries or [""]:
            _deny(draft, endpoint, methods, f"{globs.broad_path(match.path)}{query}")


def _deny(draft: Draft, endpoint: Endpoint, methods: str, rest: str) -> None:
    host = re.sub(r"^\*\*\.", "*.", endpoint.host)
    if re.search(r"\*\*|[?\]}]", host) or "*" in "".join(host.split(".")[-2:]):
        host = re.sub(r"^.*[*?\]}][^.]*\.", "*.", host)
    if host[:2] == "*." and endpoint.host != f"*{host}":
        draft.leave(f"the host of a deny on {endpoint.host}", f"any depth of {host} is denied")
    for name, port in endpoint.places_of(host):
        draft.deny(methods, name, port, rest)
