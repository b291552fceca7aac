"""What old runs left in the state directory, and removing it.

Only names that we make are looked at. Workspaces, saved policies and all else are never touched.
"""

import os
import re
import stat
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from sandbox_runner.errors import SandboxError
from sandbox_runner.host import paths, rundir, store, uses
from sandbox_runner.workspace import pull, record
from sandbox_tools.live import runs

_OF_A_RUN = r"\d{8}-\d{6}-(?P<run>[0-9a-f]{12})"
# Each kind's directory, and the names in it.
KINDS = {
    "logs": ("logs", rf"{_OF_A_RUN}\.jsonl"),
    "evidence": ("evidence", _OF_A_RUN),
    "homes": (store.HOMES, r"(?s).*-[0-9a-f]{16}"),
    "images": (store.IMAGES, r"[0-9a-f]{64}(\.partial)?"),
    "pulls": (pull.PULLED, r"[0-9a-f]{64}(\.partial)?"),
}


class Leftover(NamedTuple):
    kind: str
    path: str
    run: str | None
    used: float
    size: int


def find(kinds: Iterable[str], before: float) -> Iterator[tuple[Leftover, str | None]]:
    """Those that were last used before that time, each with the reason to spare it, if any."""
    old = [each for kind in kinds for each in _listed(kind) if each.used <= before]
    if old:
        with uses.settled() as is_used:
            spare = _sparing(is_used)
            reasons = [spare(each) for each in old]
        yield from zip(old, reasons, strict=True)


def remove(leftovers: Collection[Leftover]) -> list[Leftover]:
    """Return those that went. One that has been used since it was found stays."""
    gone, trash = [], store.new_layers()  # If we are killed, the next run empties it.
    try:
        with uses.settled() as is_used:
            spare = _sparing(is_used)
            for number, each in enumerate(leftovers):
                with suppress(FileNotFoundError):
                    if not spare(each) and os.lstat(each.path).st_mtime <= each.used:
                        os.rename(each.path, f"{trash.path}/{number}")
                        gone.append(each)
        rundir.remove_tree(trash.path)
    finally:
        trash.release()
    if any(each.kind == "images" for each in gone):
        _drop_unshared()
    return gone


def _listed(kind: str) -> Iterator[Leftover]:
    folder, pattern = KINDS[kind]
    for name in sorted(store.names(folder)):
        if found := re.fullmatch(pattern, name):
            path = os.path.join(store.directory(folder), name)
            if statuses := list(_statuses(path)):
                # An earlier release did not mark a home as used, so what is in it counts too.
                used = max(each.st_mtime for each in statuses[: None if kind == "homes" else 1])
                size = sum({each.st_ino: each.st_blocks * 512 for each in statuses}.values())
                yield Leftover(kind, path, found.groupdict().get("run"), used, size)


def _statuses(path: str) -> Iterator[os.stat_result]:
    """Of `path` first, then of all beneath it. No link is followed."""
    with suppress(FileNotFoundError):
        yield (top := os.lstat(path))
        for _, _, entries in paths.walk(path, lambda _: None) if stat.S_ISDIR(top.st_mode) else ():
            for entry in entries:
                with suppress(OSError):
                    yield entry.stat(follow_symlinks=False)


def _sparing(is_used: Callable[[str], bool]) -> Callable[[Leftover], str | None]:
    live, waiting = runs.ids(), store.names(store.WORKSPACES)
    records = []
    for name in waiting:
        with suppress(SandboxError):
            records.append(record.read(store.directory(store.WORKSPACES) + f"/{name}"))
    homes = {uses.homes_of(each.workdir) for each in records}
    # A named workspace does not record which of its runs was quarantined.
    suspect = [each.started / 10**9 for each in records if each.quarantined and each.kind != "copy"]

    def reason(leftover: Leftover) -> str | None:
        if leftover.run in live or is_used(leftover.path.removesuffix(".partial")):
            return "a live run uses it"
        if leftover.run in waiting or leftover.path in homes:
            return "it belongs to work that is not applied"
        if leftover.kind == "evidence" and any(start <= leftover.used for start in suspect):
            return "it may be about a workspace that is quarantined"
        return None

    return reason


def _drop_unshared() -> None:
    """Images share files through a pool of hard links."""
    with os.scandir(store.directory(store.IMAGES, "files")) as pool:
        for entry in pool:
            with suppress(FileNotFoundError):
                if entry.stat(follow_symlinks=False).st_nlink == 1:
                    os.unlink(entry.path)
