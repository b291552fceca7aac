"""Turn grants into the list of mounts that makes a root."""

import os
from collections.abc import Callable, Iterator, Mapping

from sandbox_policy.paths import nearest, outermost, within
from sandbox_runner.host import paths
from sandbox_runner.host.grants import Grants
from sandbox_runner.plan.mounts import Mount

_HOMES = ("/home/sandbox", "/sandbox/home")


def granted(
    grants: Grants, layer: Callable[[str, bool], Mount | None], has_root: bool
) -> Iterator[Mount]:
    """`layer(path, writable)` gives the mount for a grant that is copy-on-write."""
    made: dict[str, Mount] = {}
    layered: set[str] = set()
    for path, writable in sorted(grants.rights.items()):
        outer = made.get(nearest(path, made) or "")
        if outer and outer.writable == writable and _owner(path) == _owner(outer.path):
            if outer.writable or nearest(path, layered) or outer.kind == "rebind":
                continue  # A needless mount point would make renames across it fail.
        if nearest(path, layered) or (outer and outer.writable and not writable):
            made[path] = Mount("rebind", path, writable=writable)
        elif step := layer(path, writable):
            made[path] = step
            layered.add(path)
        else:
            made[path] = Mount("bind", path, path, writable)
    yield from made.values()
    for path, target in grants.links.items():
        if not grants.covers(path) and not (has_root and path.count("/") == 1):
            yield Mount("link", path, text=target)


def home_path(grants: Grants) -> str:
    """Not the user's own path: a write there must fail, and not seem to work."""
    usual, other = _HOMES
    clash = any(within(path, usual) or within(usual, path) for path in grants.rights)
    return other if clash else usual


def scratch(grants: Grants, modes: Mapping[str, str], seeds: Mapping[str, str]) -> Iterator[Mount]:
    for path, mode in modes.items():
        if path not in grants.rights and not grants.writable(path):
            yield Mount("scratch", path, seeds.get(path, ""), writable=True, text=mode)


def shortcuts(grants: Grants, home: str) -> Iterator[Mount]:
    """Tools look for a granted ~/.cargo or ~/.gitconfig under $HOME."""
    spelled = os.path.expanduser("~").rstrip("/")
    for path in outermost([*grants.rights, *grants.links]):
        for host in {spelled, os.path.realpath(spelled)}:
            if path.startswith(f"{host}/.") and not within(path, grants.workdir):
                yield Mount("shortcut", home + path[len(host) :], text=path)


def in_order(steps: list[Mount]) -> list[Mount]:
    """Parents first. The sort is stable, so at one path the later step ends on top."""
    return sorted(steps, key=lambda step: step.path.rstrip("/").count("/"))


def _owner(path: str) -> int | None:
    found = paths.status(path)
    return found.st_uid if found else None
