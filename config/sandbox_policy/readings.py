"""The ways in which servers may read one canonical path or query.

A request is allowed only if every reading is. Chains of proxies apply these steps in any order and
more than once, so the readings of a path are all that any sequence of them gives.
"""

import re
from collections.abc import Callable
from functools import lru_cache

from sandbox_policy.canonical import resolve_dots

MAX_READINGS = 128
_MOST_TEXT = 48 * 1024  # In all the readings of one path, which bounds the time that they take.
Query = tuple[tuple[str, str], ...]
_Pairs = set[tuple[str, str]]

_ESCAPES = re.compile(r"(?:%[0-9A-Fa-f]{2})+")
# Escapes of # % / ; ? and backslash: the ones whose decoding changes a path's structure.
_STRUCTURAL = re.compile(r"(%(?:2[35Ff]|3[BbFf]|5[Cc]))")
_PARAMETERS = re.compile(r";[^/]*")
_SLASHES = re.compile(r"//+")
_AUTHORITY = re.compile(r"^//+[^/]*/?")
_QUERY = re.compile(r"[?#].*", re.DOTALL)
_PADDING = "".join(map(chr, range(33))) + "."


def is_unusual(path: str) -> bool:
    """Whether a canonical path may have a second reading, or `fold` do more to it than `lower`."""
    # Every request comes this way, and these take a third of the time of one regular expression.
    marked = "%" in path or ";" in path or "\\" in path or "//" in path
    return marked or "./" in path or path.endswith(".")


def decode(text: str) -> str:
    """Undo one round of percent-encoding."""
    return _ESCAPES.sub(_decode_run, text) if "%" in text else text


def _decode_run(match: re.Match[str]) -> str:
    return bytes.fromhex(match[0].replace("%", "")).decode(errors="surrogateescape")


def literal(path: str) -> str:
    """The plainest reading: every escape is decoded, except those that could move a boundary."""
    if "%" not in path:
        return path
    parts = _STRUCTURAL.split(path)
    return "".join(part.upper() if n % 2 else decode(part) for n, part in enumerate(parts))


def _compatible(path: str) -> str:
    if path.isascii():
        return path
    from unicodedata import normalize  # noqa: PLC0415

    return normalize("NFKC", path)  # Full-width dots and slashes become plain ones.


_STEPS: tuple[Callable[[str], str], ...] = (
    decode,  # nginx, WSGI and Go; twice over behind a proxy.
    resolve_dots,
    lambda path: path.replace("\\", "/"),  # IIS and WHATWG URL parsers.
    lambda path: _SLASHES.sub("/", path) if "//" in path else path,
    lambda path: _PARAMETERS.sub("", path),  # Servlet containers.
    # `new URL("//a/b", base)` has the path /b.
    lambda path: _AUTHORITY.sub("/", path) if path.startswith("//") else path,
    lambda path: _QUERY.sub("", path),  # A proxy that forwards the path decoded.
    _compatible,
)


@lru_cache(maxsize=1)  # A ceiling, a backend and each credential ask about the same path in turn.
def readings(path: str) -> list[str] | None:
    """Every reading of a canonical path, the literal one first; None if there are too many."""
    found = [literal(path)]
    if is_unusual(path):
        seen, size = set(found), len(path)
        for reading in found:
            for step in _STEPS:
                if (other := step(reading)) not in seen:
                    seen.add(other)
                    found.append(other)
                    size += len(other)
            if len(found) > MAX_READINGS or (size > _MOST_TEXT and len(found) > 2):
                return None
    return found


def split(path: str) -> list[str]:
    """The segments of a path. A trailing slash changes nothing."""
    return path.removesuffix("/").split("/")[1:]


def fold(text: str) -> str:
    """What is left to a server that ignores case and, like Windows, trailing dots and spaces."""
    # Going through upper case joins the dotless i to i, as Java's and .NET's comparisons do.
    return text.upper().casefold().rstrip(_PADDING)


def query_surely_has(query: str, wanted: Query) -> bool:
    """Whether each parameter is present, and has its value every time, however it is read."""
    plain, possible, _ = _read_query(query)
    return all(pair in plain and possible.get(_fold_name(pair[0])) == {pair[1]} for pair in wanted)


def query_may_have(query: str, wanted: Query) -> bool:
    """Whether each parameter occurs at least once in some reading."""
    folded = _read_query(query)[2]
    return all((_fold_name(name), _fold_value(value)) in folded for name, value in wanted)


def parse_query(query: str) -> Query:
    """The decoded parameters of a rule's query, sorted."""
    return tuple(sorted(set(_parameters(query.split("&")))))


def _parameters(items: list[str]) -> list[tuple[str, str]]:
    pairs = (item.replace("+", " ").partition("=") for item in items if item)
    return [(decode(name), decode(value)) for name, _, value in pairs]


@lru_cache(maxsize=1)  # Each rule with a query asks, for each reading of the path.
def _read_query(query: str) -> tuple[_Pairs, dict[str, set[str]], _Pairs]:
    """The plain parameters, every value that a folded name may have, and those folded too."""
    plain = set(_parameters(query.split("&")))
    # Older servers split on a semicolon too.
    older = _parameters(query.replace(";", "&").split("&")) if ";" in query else []
    possible: dict[str, set[str]] = {}
    for name, value in plain.union(older):
        possible.setdefault(_fold_name(name), set()).add(value)
    return plain, possible, {(n, _fold_value(v)) for n, values in possible.items() for v in values}


def _fold_name(name: str) -> str:
    # PHP, Rails and Express read `a[]` as `a`, and PHP reads `a.b` as `a_b`.
    return _fold_value(name).partition("[")[0].replace(".", "_").replace(" ", "_")


def _fold_value(value: str) -> str:
    return fold(decode(value)).lstrip()
