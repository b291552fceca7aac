"""One network rule: `METHODS [scheme://]host[:port]/path[$][?query] [options] -> action`."""

import re
from functools import cache, lru_cache
from typing import Literal, NamedTuple, cast

from sandbox_policy.canonical import (
    DEFAULT_PORTS,
    as_sent,
    canonical_path,
    is_address,
    join_authority,
    split_authority,
)
from sandbox_policy.errors import PolicyError, UrlError
from sandbox_policy.readings import Query, parse_query, split

Action = Literal["allow", "deny", "ask", "drop"]
ACTIONS = ("allow", "deny", "ask", "drop")
REFUSING = frozenset({"deny", "drop"})
METHODS = frozenset(
    "ANY WS GET HEAD POST PUT PATCH DELETE OPTIONS TRACE QUERY PURGE SEARCH REPORT "
    "PROPFIND PROPPATCH MKCOL COPY MOVE LOCK UNLOCK".split()
)
_FORM = "write it like `GET,HEAD api.example.com/v1 -> allow`"

_is_plain_path = re.compile(r"(?:/(?:[\w~@:-][\w.~@:-]*|\*))*", re.ASCII).fullmatch
_has_glob = re.compile(r"[^/]\*|\*[^/]").search
_GAP = re.compile(r"(?<![,\s])\s+(?![,\s])")
_ESCAPE = re.compile(r"%[0-9a-fA-F]{2}")
_NOT_QUERY_TEXT = re.compile(r"[^\w.~:/@,*-]", re.ASCII)


class Rule(NamedTuple):
    methods: frozenset[str]
    scheme: str
    host: str  # A name, a pattern of names, an IP address, or `*` for any public host.
    port: int
    segments: tuple[str, ...]  # Canonical, so still percent-encoded; "*" is any one segment.
    exact: bool = False
    query: Query = ()  # Decoded.
    action: Action = "allow"
    tools: tuple[str, ...] = ()
    refs: tuple[str, ...] = ()
    graphql: tuple[str, ...] = ()
    lasts: int = 0  # `for=`: the seconds for which a yes covers its host.
    send: int = 0  # The most bytes that may leave under it in a run.
    marks: tuple[str, ...] = ()
    ask_after: tuple[str, ...] = ()
    age: int = 0  # The seconds for which a release must have been out.
    lock: tuple[str, ...] = ()  # Names in `Network.locked`.
    args: tuple[str, ...] = ()  # See `arguments`.
    listed: str = ""  # `list=`: which MCP tools a list may show.

    @property
    def inspected(self) -> bool:
        """Whether a request that matches must still pass a person or an option's check."""
        return self.action == "ask" or any(self[_OPTIONS:])

    @property
    def globbed(self) -> bool:
        """Whether it has a wildcard other than a whole segment or first label. See `wildcards`."""
        return is_glob_host(self.host) or _has_glob("/".join(self.segments)) is not None

    @property
    def conditions(self) -> tuple[object, ...]:
        return self.action, *self[_OPTIONS:]

    def __str__(self) -> str:
        methods, scheme, host, port, segments, exact, query, action, *options = self
        text = f"{_head(methods, scheme, host, port)}/{'/'.join(segments)}{'$' if exact else ''}"
        if query:
            text += "?" + "&".join(f"{_quote(name)}={_quote(value)}" for name, value in query)
        if any(options):
            from sandbox_policy.options import show_options  # noqa: PLC0415

            text += show_options(self._asdict())
        return f"{text} -> {action}"


_OPTIONS = Rule._fields.index("action") + 1  # Each field from here on is one. See `options`.


@lru_cache(maxsize=1024)
def _head(methods: frozenset[str], scheme: str, host: str, port: int) -> str:
    prefix = "" if scheme == "https" else f"{scheme}://"
    authority = join_authority(host, port, DEFAULT_PORTS[scheme])
    return f"{','.join(sorted(methods))} {prefix}{authority}"


def _quote(text: str) -> str:
    return _NOT_QUERY_TEXT.sub(
        lambda match: "".join(f"%{b:02X}" for b in match[0].encode(errors="surrogateescape")), text
    )


def parse_rule(text: str) -> Rule:
    """Read one rule. Raises `PolicyError`, with no file or line."""
    left, arrow, action = text.replace("→", "->").rpartition("->")
    if not arrow:
        raise PolicyError(f"the rule {text!r} has no `-> allow` or `-> deny`", _FORM)
    action = action.strip().lower()
    if action not in ACTIONS:
        raise PolicyError(f"{action!r} is not an action", f"use one of {', '.join(ACTIONS)}")
    words = left.split()
    if len(words) > 2:
        words = _words(left)
    if len(words) < 2:
        raise PolicyError("a rule needs its methods, then a host and path", _FORM)
    try:
        rule = Rule(_methods(words[0]), *_target(words[1]), cast(Action, action))
    except UrlError as error:
        raise PolicyError(str(error), _FORM) from None
    if rule.host == "*" and action != "ask":
        raise PolicyError("a misplaced `*`: any host goes only with `-> ask`", "name the host")
    if "*" in words[1] and rule.globbed:
        from sandbox_policy.wildcards import tidy_path  # noqa: PLC0415

        segments, exact = tidy_path(rule.segments, rule.exact)
        rule = rule._replace(segments=segments, exact=exact)
    if words[2:]:
        from sandbox_policy.options import parse_options  # noqa: PLC0415

        return rule._replace(**parse_options(words[2:], action, rule.methods))
    return rule


def _words(text: str) -> list[str]:
    """A list may have spaces at its commas. A comma that ends the target belongs to the target."""
    methods, *rest = _GAP.split(text.strip(), 1)
    target, *options = rest[0].split(None, 1) if rest else [""]
    listed = ",".join(part.strip() for part in "".join(options).split(","))
    words = ["".join(methods.split()), target, *listed.split()]
    return list(filter(None, words))


@cache
def _methods(text: str) -> frozenset[str]:
    methods = frozenset(text.upper().split(","))
    if unknown := methods - METHODS:
        raise PolicyError(
            f"{min(unknown)!r} is not a method",
            "start the rule with GET, HEAD, POST, PUT, PATCH, DELETE, OPTIONS, ANY or WS, "
            "or with several joined by commas",
        )
    return methods & {"ANY", "WS"} if "ANY" in methods else methods


def _target(text: str) -> tuple[str, str, int, tuple[str, ...], bool, Query]:
    text, _, query = text.partition("?")
    slash = text.find("/")
    if slash > 0 and text.startswith("://", slash - 1):
        slash = text.find("/", slash + 2)
    origin, path = (text, "") if slash < 0 else (text[:slash], text[slash:])
    if "#" in query or query.endswith("$") or not query.isprintable():
        raise PolicyError(
            f"the query {query!r} has a `#`, a final `$` or a control character",
            "put `$` before the `?`, and percent-encode the rest",
        )
    segments = _segments(path.removesuffix("$"))
    return *_origin(origin), segments, path.endswith("$"), parse_query(query) if query else ()


@lru_cache(maxsize=1024)
def _origin(text: str) -> tuple[str, str, int]:
    scheme, _, authority = text.rpartition("://")
    scheme = scheme.lower() or "https"
    if scheme not in DEFAULT_PORTS:
        raise PolicyError(
            f"{scheme!r} is not a scheme that a rule can name",
            "use https:// or http://; a WebSocket is the method WS, and TCP goes in `tunnels`",
        )
    if authority.partition(":")[0] == "*":
        return scheme, "*", split_authority(f"any{authority[1:]}", DEFAULT_PORTS[scheme])[1]
    name = authority.removeprefix("*.")
    if "*" in name:
        from sandbox_policy.wildcards import parse_host  # noqa: PLC0415

        return scheme, *parse_host(authority, DEFAULT_PORTS[scheme])
    host, port = split_authority(name, DEFAULT_PORTS[scheme])
    if name == authority:
        return scheme, host, port
    if is_address(host):
        raise PolicyError("an IP address has no subdomains", "remove the `*.`")
    return scheme, f"*.{host}", port


def _segments(path: str) -> tuple[str, ...]:
    if _is_plain_path(path):
        return tuple(path.split("/")[1:])
    canonical = _ESCAPE.sub(lambda match: match[0].upper(), canonical_path(as_sent(path)))
    for segment in split(path):
        if segment.lower().replace("%2e", ".") in ("", ".", ".."):
            raise PolicyError(
                f"the path {path!r} has an empty, `.` or `..` segment", "write the path it leads to"
            )
    # A literal $ is kept escaped, or the printed rule could read as an exact one.
    return tuple(split(canonical.replace("$", "%24")))


def covers_method(rule: Rule, method: str) -> bool:
    """An allow is read narrowly and a deny widely."""
    methods = rule.methods
    if method in methods:
        return True
    if rule.action in REFUSING:
        # A WebSocket handshake is a GET on the wire, and a server may answer it as one.
        return "ANY" in methods or ("GET" in methods and method in ("HEAD", "WS"))
    return "ANY" in methods and method != "WS"


def is_glob_host(pattern: str) -> bool:
    return "*" in pattern.removeprefix("*.") and pattern != "*"


def covers_host(pattern: str, host: str) -> bool:
    """`*.example.com` covers any depth of subdomain, and not the bare name."""
    if pattern == "*" != host:
        from sandbox_policy.asking import is_public  # noqa: PLC0415

        return is_public(host)
    if is_glob_host(pattern):
        from sandbox_policy.wildcards import covers_labels  # noqa: PLC0415

        return covers_labels(pattern, host)
    return host == pattern or (pattern[0] == "*" and host.endswith(pattern[1:]))


def rule_for(method: str, scheme: str, host: str, port: int, path: str) -> str:
    """The line that would allow a request, or "" if no rule can spell it."""
    literal = path.replace("*", "%2A").replace("$", "%24")
    head = _head(frozenset({method}), scheme, host, port)
    try:
        return str(parse_rule(f"{head}{literal}{'$' if path == '/' else ''} -> allow"))
    except PolicyError:
        return ""
