"""OpenShell's globs of paths and queries, as parts of our rules."""

import itertools
import math
import re
from typing import Any, NamedTuple

from sandbox_policy.wildcards import STAR, fits

_MAX_QUERIES = 100  # Each mix of values takes a rule, and a short file can ask for billions.
_PLAIN = re.compile(r"[\w.~@:+,=*-]+", re.ASCII)
_VALUE = re.compile(r"[\w.~-]+", re.ASCII)


class Path(NamedTuple):
    segments: tuple[str, ...]
    exact: bool

    def __str__(self) -> str:
        return "/" + "/".join(self.segments) + "$" * self.exact


def narrow_path(glob: str) -> Path | None:
    """The rule path that matches what `glob` does, if there is one."""
    if glob in ("**", "/**"):
        return Path((), False)
    first, *parts = glob.removesuffix("/").split("/")
    if not glob or first or glob.endswith("**/") or not all(map(_is_segment, parts)):
        return None
    # There, the slashes on both sides of `**` must be in the path, so it is one segment or more.
    segments = [each for part in parts for each in (("*", "**") if part == "**" else (part,))]
    prefix = parts[-1:] == ["**"]
    return Path(tuple(segments[:-1] if prefix else segments), not prefix)


def broad_path(glob: str) -> Path:
    """A rule path that matches all that `glob` does."""
    if "**/" not in glob and (same := narrow_path(glob)):
        return same
    parts = [part for part in glob.split("/") if part]
    fixed = list(itertools.takewhile(lambda p: p == "**" or not re.search(r"\*\*|[{\[]", p), parts))
    starred = (re.sub(r"[*?]+", "*", part) if part != "**" else part for part in fixed)
    segments = tuple(part if _is_segment(part) and part[-1] != "." else "*" for part in starred)
    return Path(segments, bool(parts) and fixed == parts)


def _is_segment(part: str) -> bool:
    if "*" in part and part != "**" and ("**" in part or part.endswith(".")):
        return False
    return bool(_PLAIN.fullmatch(part)) and part not in (".", "..")


def meet(a: Path | None, b: Path | None) -> Path | None:
    """The paths that both match, if it is plain that one rule says it."""
    if not a or not b or a == b:
        return b and a
    short, long = sorted((a, b), key=lambda path: len(path.segments))
    size, head = len(short.segments), []
    if short.exact and size < len(long.segments):
        return None
    for pair in zip(short.segments, long.segments, strict=False):
        inner = [x for x, y in (pair, pair[::-1]) if fits(y.replace("*", STAR), x)]
        if "**" in pair or not inner:
            return None
        head.append(inner[0])
    return Path((*head, *long.segments[size:]), short.exact or long.exact)


def may_meet(one: str, other: str) -> bool:
    """False only if no path matches both globs."""
    return bool(meet(_coarse(broad_path(one)), _coarse(broad_path(other))))


def _coarse(path: Path) -> Path:
    fixed = list(itertools.takewhile("**".__ne__, path.segments))
    segments = tuple("*" if "*" in part else part for part in fixed)
    return Path(segments, path.exact and "**" not in path.segments)


def choices(matcher: Any) -> list[str] | None:
    """The globs of a matcher, which is one glob or `{any: [...]}`."""
    values = matcher.get("any") or [matcher.get("glob")] if isinstance(matcher, dict) else [matcher]
    return values if isinstance(values, list) and all(isinstance(v, str) for v in values) else None


def queries(matchers: dict[str, Any]) -> list[str] | None:
    """One `?name=value` text for each way to meet `matchers`; None for a pattern, or too many."""
    lists = []
    for name, matcher in matchers.items():
        values = choices(matcher)
        if values is None or not all(map(_VALUE.fullmatch, (name, *values))):
            return None
        lists.append([f"{name}={value}" for value in values])
    if math.prod(map(len, lists)) > max([_MAX_QUERIES, *map(len, lists)]):
        return None
    return ["?" + "&".join(pairs) if pairs else "" for pairs in itertools.product(*lists)]
