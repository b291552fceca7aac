"""At exit: a sentence for each path that the run left for the host to run or trust."""

import os
import stat
from collections.abc import Mapping
from functools import partial

from sandbox_policy.paths import nearest, within
from sandbox_runner.host import paths, trusted
from sandbox_runner.host.grants import Grants
from sandbox_runner.host.guards import Guards

_MOST_LINES = 20


def unguarded(
    grants: Grants, guards: Guards, uppers: Mapping[str, str], started: int, restored: set[str]
) -> list[str]:
    before = guards.survey.trusted
    tops = [path for path, writable in grants.rights.items() if writable]
    shared = [path for path in tops if not nearest(path, uppers)]
    lines = dict.fromkeys(
        restored, "was replaced on the host during the run, and could be written for a moment"
    )
    disarmed: list[str] = []
    # The layers contain nothing but changes, so they are searched as the grants are.
    for top, place in [*zip(shared, shared, strict=True), *uppers.items()]:
        if top == place and nearest(os.path.dirname(top), shared):
            continue
        if not (grants.writable(top) and paths.is_directory(place)):
            continue
        survey = trusted.Survey([place], started)
        if top == place and len(survey.work_trees) > 1:
            from sandbox_runner.host.repository.nested import disarm  # noqa: PLC0415

            changed = partial(_changed, since=started, whole=True)
            disarmed += disarm(set(survey.work_trees), grants, guards, changed, started)
        named = [place + path[len(top) :] for path in guards.trusted if within(path, top)]
        for found in (*survey.trusted, *survey.closed, *named):
            path = top + found[len(place) :]
            if not within(found, place) or nearest(path, guards.hidden):
                continue
            lifted = path in grants.named and path in before
            if lifted or not _changed(found, started, whole=grants.writable(path)):
                continue
            if found in survey.closed:
                lines[path] = "cannot be searched, and may hide something that the host would run"
            elif grants.writable(path):
                lines[path] = "is new or changed, and the host may run or trust it: read it first"
            elif _has_another_name(found):
                lines[path] = "changed through another name, and the host may run or trust it"
    # git's own files first: they run with no further step, and a flood must not hide them.
    order = sorted(lines, key=lambda path: ("/.git/" not in f"{path}/", path.count("/"), path))
    shown = [
        f"{path.removeprefix(grants.workdir + '/')} {lines[path]}" for path in order[:_MOST_LINES]
    ]
    if len(order) > _MOST_LINES:
        shown.append(f"and {len(order) - _MOST_LINES} more such paths: trust nothing the run wrote")
    return disarmed[:_MOST_LINES] + shown


def _changed(path: str, since: int, whole: bool) -> bool:
    """No process can set a file's change time back."""
    found = paths.status(path)
    if found is None or found.st_ctime_ns >= since:
        return found is not None
    closed: list[str] = []
    for prefix, _, entries in paths.walk(path, closed.append) if whole else ():
        inner = (paths.status(prefix + entry.name) for entry in entries)
        if any(status and status.st_ctime_ns >= since for status in inner):
            return True
    return False


def _has_another_name(path: str) -> bool:
    found = paths.status(path)
    return found is not None and stat.S_ISREG(found.st_mode) and found.st_nlink > 1
