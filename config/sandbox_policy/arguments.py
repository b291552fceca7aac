"""`args=TOOL(NAME=VALUE),...`: the values that an MCP tool's arguments may have."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import NamedTuple

from sandbox_policy.errors import PolicyError
from sandbox_policy.readings import decode

_ENTRY = re.compile(r"([^()=]+)\(([\w$@-]+(?:\.[\w$@-]+)*)=([^()]*)\)", re.ASCII)


class Bound(NamedTuple):
    tool: str  # A glob, as each value is.
    name: str  # Dots lead into an object.
    values: tuple[str, ...]


@lru_cache(maxsize=1024)
def bounds(entries: tuple[str, ...]) -> list[Bound]:
    """Entries for one tool and argument are choices. A call must meet each bound on its tool."""
    found: dict[tuple[str, str], list[str]] = {}
    for entry in entries:
        if (match := _ENTRY.fullmatch(entry)) is None:
            raise PolicyError(
                f"{entry!r} is not a bound on an argument",
                "write args=create_issue(repo=acme/*), once for each argument and value, "
                "and percent-encode a comma, a space or a parenthesis in the value",
            )
        found.setdefault((match[1], match[2]), []).append(decode(match[3]))
    return [Bound(*key, tuple(values)) for key, values in found.items()]


def check_bounds(entries: tuple[str, ...], tools: Iterable[str]) -> None:
    """A misspelt name would leave the tool that was meant without its bound."""
    for bound in bounds(entries):
        if not any(fnmatchcase(t, bound.tool) or fnmatchcase(bound.tool, t) for t in tools):
            raise PolicyError(
                f"`args=` bounds {bound.tool}, which `tools=` does not name",
                "spell the tool as `tools=` does",
            )
