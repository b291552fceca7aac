"""`**`, and `*` inside a segment or a label: how they are spelt, and what one pattern matches.

Nothing here backtracks. Each run between two wildcards keeps its earliest match.
"""

from collections.abc import Callable, Sequence
from typing import Final

from sandbox_policy.canonical import canonical_host, split_authority
from sandbox_policy.errors import PolicyError, UrlError
from sandbox_policy.readings import fold, readings

STAR: Final = "\0"  # In a pattern's part, since `*` itself can be a path's own text.
GAP: Final = STAR * 2
Parts = tuple[str | None, ...]  # None is any one part, and GAP any number of them.


def parse_host(authority: str, default_port: int) -> tuple[str, int]:
    """The canonical form of a host that has a `*` other than a leading `*.`, and its port."""
    name = authority.partition(":")[0].lower().removesuffix(".")
    if "**" in name:
        raise PolicyError(
            f"the host {authority!r} has a misplaced `**`",
            "*.example.com already covers any depth of subdomain",
        )
    # So that no pattern covers an address, localhost, or a domain that is still for sale.
    if "*" in "".join(authority.split(".")[-1:] + name.split(".")[-2:]):
        raise PolicyError(
            f"the host {authority!r} has a misplaced `*`",
            "write its last two labels and its port out, as in cdn-*.example.com",
        )
    try:
        canonical_host(name.replace("*", "x"))
    except UrlError:
        raise UrlError(f"{name!r} is not a pattern of host names") from None
    return name, split_authority(authority.replace("*", "x"), default_port)[1]


def tidy_path(segments: tuple[str, ...], exact: bool) -> tuple[tuple[str, ...], bool]:
    """One spelling for a path and its `$`. A final `**` says what a path with no `$` does."""
    _check_one_reading(segments)
    kept: list[str] = []
    for segment in segments:
        if "**" in segment and segment != "**":
            raise PolicyError(
                f"{segment!r} is not a pattern that a path can hold",
                "`**` stands alone between slashes, as in /**/*.tgz; write %2A for a literal star",
            )
        if segment != "**" or kept[-1:] != ["**"]:
            kept.append(segment)
    return (tuple(kept[:-1]), False) if kept[-1:] == ["**"] else (tuple(kept), exact)


def _check_one_reading(segments: tuple[str, ...]) -> None:
    """A star could stand inside an escape or a parameter, so such a path has no second reading."""
    path = "/" + "/".join(segments)
    found = readings(path.replace("*", STAR)) or []
    starred = [part for reading in found for part in reading.split("/") if STAR in part]
    ends = [part.rpartition(STAR)[2] for part in starred]
    if len(found) != 1 or any(fold(end) != uncased(end) for end in ends):
        raise PolicyError(
            f"servers read {path!r} in different ways, so it cannot go with this wildcard",
            "write `*` in place of a `;`, a backslash, an escape such as %2F, or a final dot",
        )


def host_parts(pattern: str) -> Parts:
    """Its labels, last first. A leading `*.` is one label or more."""
    labels = [None if label == "*" else label.replace("*", STAR) for label in pattern.split(".")]
    return (*reversed(labels), *([GAP] if labels[0] is None else []))


def covers_labels(pattern: str, host: str) -> bool:
    return matches(host_parts(pattern), host.split(".")[::-1], True, fits)


def uncased(text: str) -> str:
    """As `fold`, but it keeps the final dots and spaces."""
    return text.upper().casefold()


def fits(part: str, text: str) -> bool:
    """Whether one segment or label matches to the letter."""
    if STAR not in part:
        return part == text
    first, *middle, last = part.split(STAR)
    at, end = len(first), len(text) - len(last)
    if at > end or not text.startswith(first) or not text.endswith(last):
        return False
    for run in middle:
        if (at := text.find(run, at, end)) < 0:
            return False
        at += len(run)
    return True


def may_fit(part: str, text: str) -> bool:
    """Whether it matches for a server that ignores case, or final dots and spaces."""
    return fits(fold_part(part), fold(text)) or fits(fold_part(part), uncased(text))


def fold_part(part: str) -> str:
    return uncased(part) if STAR in part else fold(part)


def matches(
    parts: Parts, texts: Sequence[str], exact: bool, test: Callable[[str, str], bool]
) -> bool:
    """Whether `texts`, or unless `exact` their start, match one pattern."""
    runs: list[list[str | None]] = [[]]
    for part in parts if exact else (*parts, GAP):
        if part == GAP:
            runs.append([])
        else:
            runs[-1].append(part)
    at = 0
    for number, run in enumerate(runs):
        latest = len(texts) - len(run)
        earliest = max(at, latest) if number == len(runs) - 1 else at
        for start in range(earliest, (latest if number else min(latest, 0)) + 1):
            if all(p is None or test(p, texts[start + n]) for n, p in enumerate(run)):
                at = start + len(run)
                break
        else:
            return False
    return True
