"""Widenings as a reviewer reads them: the riskiest first, each with its line."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from sandbox_policy.errors import printable
from sandbox_policy.load.lines import Lines
from sandbox_policy.paths import within
from sandbox_tools.authoring.diff.widening import Widening

RISKS = ("high", "medium", "low")
# By the start of a key. One that is not here is high: it reaches the host, or a secret.
_RISK = {
    "filesystem.programs": "low",
    "filesystem.home": "medium",
    "network.limits": "low",
    "network.publish": "medium",
    "process.limits": "low",
    "process.daemons": "low",
    "process.debug": "medium",
    "process.clipboard": "medium",
    "inference.budget": "low",
    "inference.backends.headers": "medium",
    "on-violation": "medium",
}


class Change(NamedTuple):
    key: str
    example: str
    before: str
    after: str
    risk: str
    file: str | None  # With `line`: where NEW or a base has the key. None if it was taken out.
    line: int | None

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}" if self.line else ""


def ranked(found: list[Widening], lines: Lines, workdir: str) -> list[Change]:
    changes = []
    for each in found:
        at = lines.error(each.key, f"{each.after} {each.example}", "", "")
        changes.append(Change(*each, _risk(each, workdir), at.file, at.line))
    return sorted(changes, key=lambda change: RISKS.index(change.risk))


def _risk(found: Widening, workdir: str) -> str:
    key, example, before, after = found
    if key in ("filesystem.read", "filesystem.write"):
        path = example.partition(" ")[2]
        if before == "protected" or before.startswith("absent"):
            return "high"
        if key == "filesystem.write":
            return "medium" if within(path, workdir) else "high"
        return "low" if within(path, workdir) or within(path, "/usr") else "high"
    if key == "network.rules":
        if after.endswith("-> ask") and ", " not in example:
            return "low"
        only_reads = re.match(r"(GET|HEAD|OPTIONS|download|try) ", example)
        many_hosts = re.match(r"\S+ (http://)?[^ /]*\*[^ /]*\.", after)
        return "medium" if only_reads and not many_hosts else "high"
    if key == "process.env" and example.startswith("start with"):
        return "low"
    return next((risk for start, risk in _RISK.items() if key.startswith(start)), "high")


def as_text(changes: list[Change]) -> Iterator[str]:
    for change in changes:
        yield f"+ {change.key}: {change.example}"
        yield f"    was: {change.before}"
        yield f"    now: {change.after}"
        yield f"    {change.risk} risk{f', at {change.place}' if change.line else ''}"


def as_markdown(changes: list[Change]) -> Iterator[str]:
    if changes:
        yield "| Risk | Line | Key | It can now | Was | Now |"
        yield "|---|---|---|---|---|---|"
    for change in changes:
        cells = change.place, change.key, change.example, change.before, change.after
        risk = "**high**" if change.risk == "high" else change.risk
        yield f"| {' | '.join([risk, *(code(cell) for cell in cells)])} |"


def code(text: str) -> str:
    """A pull request's author wrote the policy, so no word of it may be read as Markdown."""
    text = printable(text).replace("|", "\\x7c")  # An escaped bar can itself be escaped.
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else text and f"`{text}`"
