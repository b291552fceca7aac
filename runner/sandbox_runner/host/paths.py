"""Look at the host's files without being led astray by what a sandbox left there."""

import errno
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from sandbox_policy.paths import Pattern as Pattern
from sandbox_policy.paths import ancestors, name_regex, outermost, within
from sandbox_policy.paths import nearest as nearest
from sandbox_runner import linux
from sandbox_runner.inside import mounts

Entries = list[os.DirEntry[str]]

LONGEST = 3500  # Bytes of a path, which leaves room for one more name below PATH_MAX.
_MOST_LINKS = 40


class Resolved(NamedTuple):
    path: str  # Holds no link. It need not exist.
    links: dict[str, str]  # Each link on the way, with the absolute path that it names.


def home() -> str:
    return os.path.realpath(os.path.expanduser("~"))


def resolve(path: str, root: str = "") -> Resolved:
    """Like `realpath` with `root` as /, and say which links were followed."""
    done, links, followed = "", {}, 0
    todo = path.split("/")[::-1]
    while todo:
        name = todo.pop()
        if name in ("", "."):
            continue
        if name == "..":
            done = done.rpartition("/")[0]
            continue
        try:
            target = os.readlink(f"{root}{done}/{name}")
        except OSError:
            done += f"/{name}"
            continue
        links[f"{done}/{name}"] = os.path.normpath(os.path.join(done or "/", target))
        followed += 1
        if followed > _MOST_LINKS:
            return Resolved(f"{done}/{name}/loop", links)  # Which cannot exist.
        if target.startswith("/"):
            done = ""
        todo += target.split("/")[::-1]
    return Resolved(done or "/", links)


def status(path: str) -> os.stat_result | None:
    """`lstat`, or None if `path` cannot be reached without following a link."""
    try:
        return mounts.status(path)
    except OSError:
        return None


def is_directory(path: str) -> bool:
    found = status(path)
    return found is not None and stat.S_ISDIR(found.st_mode)


def open_file(path: str, flags: int = os.O_RDONLY) -> int:
    """Open a regular file: through no link, and never a FIFO or a device."""
    with linux.closing(mounts.open_path(path)) as fd:
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            raise OSError(errno.EINVAL, "Not a regular file", path)
        return os.open(f"/proc/self/fd/{fd}", flags)


def read(path: str, limit: int = 1 << 20) -> bytes:
    """The start of a regular file, or nothing."""
    try:
        with open(open_file(path), "rb") as file:
            return file.read(min(limit, os.fstat(file.fileno()).st_size + 1))
    except OSError:
        return b""


def walk(top: str, closed: Callable[[str], object]) -> Iterator[tuple[str, int, Entries]]:
    """Yield each directory, its depth and its entries; remove an entry to stay out of it.

    `closed` is told of each directory that cannot be searched.
    """
    todo = [(top, 0)]
    while todo:
        directory, depth = todo.pop()
        try:
            # The dot fails where names can be listed but not reached.
            with os.scandir(directory + "/.") as listing:
                entries = list(listing)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError:
            closed(directory)
            continue
        prefix = directory.rstrip("/") + "/"
        yield prefix, depth, entries
        depth += 1
        below = [(prefix + e.name, depth) for e in entries if e.is_dir(follow_symlinks=False)]
        if len(prefix) > LONGEST // 4 and len(os.fsencode(prefix)) > LONGEST:
            closed(directory)
        else:
            todo += below


def search(
    patterns: Iterable[Pattern],
    tops: Iterable[str],
    closed: Callable[[str], object],
    root: str = "",
) -> list[str]:
    """What the wild `patterns` match under `tops`, in one walk. `root` stands for /."""
    whole, names, reach = [], [], dict[str, float]()
    for pattern in patterns:
        base = resolve(pattern.base, root).path
        whole.append(pattern.regex(base))
        names.append(name_regex(pattern.parts[-1]))
        depth = float("inf") if "**" in pattern.parts else len(pattern.parts)
        reach[base] = max(reach.get(base, 0), base.rstrip("/").count("/") + depth)
    if not whole:
        return []
    matches, named = re.compile("|".join(whole)).fullmatch, re.compile("|".join(names)).fullmatch
    tops = set(tops)
    starts = [top for top in tops if nearest(top, reach)]
    found = [path for top in starts for path in (top, *ancestors(top)) if matches(path)]
    for start in outermost(starts + [base for base in reach if nearest(base, tops)]):
        limit = max(d for base, d in reach.items() if within(base, start) or within(start, base))
        for prefix, _, entries in walk(root + start, lambda path: closed(path[len(root) :])):
            prefix = prefix[len(root) :]
            if prefix == "/":
                entries[:] = [e for e in entries if e.name not in ("proc", "dev", "sys")]
            hits = [prefix + e.name for e in entries if named(e.name) and matches(prefix + e.name)]
            found += hits
            if prefix.count("/") >= limit:
                entries.clear()
            elif hits:
                entries[:] = [e for e in entries if prefix + e.name not in hits]
    return found
