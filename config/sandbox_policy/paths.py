"""The one path matcher: does this entry of a policy cover that path? It reads names, not files.

An entry covers what it matches and all below that. `*` and `?` match within a name, and `**` is any
number of names. In a sealed entry, whatever precedes a `/./` is plain text.
"""

import posixpath
import re
from collections.abc import Container, Iterable, Iterator


def within(path: str, top: str) -> bool:
    return path == top or path.startswith(top.rstrip("/") + "/")


def ancestors(path: str) -> Iterator[str]:
    """The directories above `path`, nearest first."""
    while path != "/":
        path = path[: path.rindex("/")] or "/"
        yield path


def nearest(path: str, among: Container[str]) -> str | None:
    """The deepest of `among` that is `path` or lies above it."""
    if path in among:
        return path
    return next((above for above in ancestors(path) if above in among), None)


def outermost(paths: Iterable[str]) -> list[str]:
    found = set(paths)
    return sorted(path for path in found if found.isdisjoint(ancestors(path)))


def sealed_entry(path: str, *folders: str) -> str:
    """The entry for a normal, absolute `path`. The names it shares with `folders` are plain."""
    shared = (posixpath.commonpath([path, folder]) for folder in folders)
    plain = max(shared, key=len)
    return f"{plain}/.{path[len(plain) :]}" if re.search("[*?]", plain) else path


class Pattern:
    """An entry: a plain `base`, then `parts` from the first name with a wildcard."""

    def __init__(self, text: str, workdir: str = "/") -> None:
        plain, _, rest = f"{posixpath.join(workdir, text)}/".rpartition("/./")
        self.parts = [part for part in rest.split("/") if part]
        while self.parts[-1:] == ["**"]:
            self.parts.pop()
        while self.parts and not re.search("[*?]", self.parts[0]):
            plain += "/" + self.parts.pop(0)
        self.base = plain or "/"
        self.text = posixpath.join(self.base, *self.parts)

    def regex(self, base: str) -> str:
        """What it matches, given the real path of its `base`."""
        runs = [""]
        for part in self.parts:
            if part == "**":
                runs.append("")
            else:
                runs[-1] += f"/{name_regex(part)}(?![^/])"
        return re.escape(base.rstrip("/")) + _with_gaps(runs, "(?:/[^/]+)*")

    def covers(self, path: str, base: str = "") -> bool:
        return re.match(self.regex(base or self.base) + "/", f"{path}/") is not None


def name_regex(part: str) -> str:
    return _with_gaps([re.escape(run).replace(r"\?", "[^/]") for run in part.split("*")], "[^/]*")


def _with_gaps(runs: list[str], gap: str) -> str:
    """A middle run keeps its earliest match, or a name that a command chose could stall us."""
    first, *rest = runs
    middle = "".join(f"(?>{gap}?{run})" for run in rest[:-1])
    return first + middle + "".join(gap + run for run in rest[-1:])
