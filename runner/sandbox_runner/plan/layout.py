"""Turn grants and guards into the list of mounts that makes a root."""

import posixpath
from collections.abc import Container, Iterable, Iterator, Mapping, Set

from sandbox_policy.paths import ancestors, nearest, outermost, within
from sandbox_policy.sealed import Filesystem
from sandbox_runner.plan.mounts import Mount
from sandbox_runner.plan.rights import Rights

_HOMES = ("/home/sandbox", "/sandbox/home")


def granted(
    grants: Rights, owners: Mapping[str, int], copied: Container[str], has_root: bool
) -> Iterator[Mount]:
    """A grant among `copied` becomes an overlay, which has yet to be given its layer."""
    made: dict[str, Mount] = {}
    layered: set[str] = set()
    for path, writable in sorted(grants.rights.items()):
        outer = made.get(nearest(path, made) or "")
        if outer and outer.writable == writable and owners.get(path) == owners.get(outer.path):
            if outer.writable or nearest(path, layered) or outer.kind == "rebind":
                continue  # A needless mount point would make renames across it fail.
        if nearest(path, layered) or (outer and outer.writable and not writable):
            made[path] = Mount("rebind", path, writable=writable)
        elif path in copied:
            made[path] = Mount("overlay", path, path, writable)
            layered.add(path)
        else:
            made[path] = Mount("bind", path, path, writable)
    yield from made.values()
    for path, target in grants.links.items():
        if not grants.covers(path) and not (has_root and path.count("/") == 1):
            yield Mount("link", path, text=target)


def home_path(grants: Rights) -> str:
    """Not the user's own path: a write there must fail, and not seem to work."""
    usual, other = _HOMES
    clash = any(within(path, usual) or within(usual, path) for path in grants.rights)
    return other if clash else usual


def private(grants: Rights, wanted: Filesystem, home: str) -> list[Mount]:
    """The places that are the sandbox's own."""
    steps, modes = [], {"/dev/shm": "1777"}
    places = {"/tmp": "1777", "/var/tmp": "1777", home: "700"}
    if wanted.home:
        del places[home]
    if wanted.image:  # Its own /tmp and home, which may have files in them.
        steps += [Mount("directory", path) for path in places]
    else:
        modes |= places
    for path, mode in modes.items():
        if path not in grants.rights and not grants.writable(path):
            steps.append(Mount("scratch", path, writable=True, text=mode))
    return steps


def shortcuts(
    grants: Rights, home: str, host_homes: Set[str], more: Iterable[str] = ()
) -> Iterator[Mount]:
    """Tools look for a granted ~/.cargo or ~/.gitconfig under $HOME."""
    for path in outermost([*grants.rights, *grants.links, *more]):
        for host in host_homes:
            if path.startswith(f"{host}/.") and not within(path, grants.workdir):
                yield Mount("shortcut", home + path[len(host) :], text=path)


def in_order(steps: list[Mount]) -> list[Mount]:
    """Parents first. The sort is stable, so at one path the later step ends on top."""
    return sorted(steps, key=lambda step: step.path.rstrip("/").count("/"))


def pins(grants: Rights, hidden: Set[str], links: Set[str]) -> list[Mount]:
    """A guard could be renamed away with any directory above it, and a link could be replaced."""
    fixed = [path for path, writable in grants.rights.items() if not writable]
    above = {up for path in (*fixed, *hidden, *links) for up in ancestors(path)}
    movable = [p for p in above | links if p != "/" and grants.writable(posixpath.dirname(p))]
    return [Mount("pin", path) for path in sorted(movable) if not nearest(path, hidden)]


def sources(steps: Iterable[Mount]) -> dict[str, Mount]:
    """Each host path that `steps` need, with the last step that needs it."""
    found: dict[str, Mount] = {}
    for step in steps:
        if step.kind in ("bind", "device", "overlay", "scratch"):
            found |= dict.fromkeys(filter(None, (step.source, step.layer, *step.above)), step)
    return found
