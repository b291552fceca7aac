"""Sentences for the user: what the run left for the host to trust, and what it could not find."""

import os
import re
import stat
from typing import TYPE_CHECKING

from sandbox_policy.paths import ancestors, nearest, outermost, within
from sandbox_runner.host import git, paths, tools, trusted
from sandbox_runner.host.grants import Grants

if TYPE_CHECKING:
    from sandbox_runner.workspace.tree import Tree

_MOST_LINES = 20


def unguarded(tree: "Tree", restored: set[str]) -> list[str]:
    grants, before = tree.grants, tree.guards.survey.trusted
    tops = [path for path, writable in grants.rights.items() if writable]
    shared = [path for path in tops if not nearest(path, tree.layers.uppers)]
    lines = dict.fromkeys(
        restored, "was replaced on the host during the run, and could be written for a moment"
    )
    # The layers hold nothing but changes, so they are searched as the grants are.
    for top, place in [*zip(shared, shared, strict=True), *tree.layers.uppers.items()]:
        if top == place and nearest(os.path.dirname(top), shared):
            continue
        if not (grants.writable(top) and paths.is_directory(place)):
            continue
        survey = trusted.Survey([place], tree.started)
        named = [place + path[len(top) :] for path in tree.guards.trusted if within(path, top)]
        for found in (*survey.trusted, *survey.closed, *named):
            path = top + found[len(place) :]
            if not within(found, place) or nearest(path, tree.guards.hidden):
                continue
            lifted = path in grants.named and path in before
            if lifted or not _changed(found, tree.started, whole=grants.writable(path)):
                continue
            if found in survey.closed:
                lines[path] = "cannot be searched, and may hide something that the host would run"
            elif grants.writable(path):
                lines[path] = "is new or changed, and the host may run or trust it: read it first"
            elif _has_another_name(found):
                lines[path] = "changed through another name, and the host may run or trust it"
    # git's own files first: they run with no further step, and a flood must not hide them.
    order = sorted(lines, key=lambda path: ("/.git/" not in f"{path}/", path.count("/"), path))
    shown = [f"{_short(path, grants)} {lines[path]}" for path in order[:_MOST_LINES]]
    if len(order) > _MOST_LINES:
        shown.append(f"and {len(order) - _MOST_LINES} more such paths: trust nothing the run wrote")
    return shown


def ungranted_repository(grants: Grants) -> list[str]:
    places = (grants.workdir, *ancestors(grants.workdir))
    work_tree = next((path for path in places if os.path.lexists(f"{path}/.git")), None)
    directory = git.directory_of(work_tree) if work_tree else None
    if not work_tree or not directory or not grants.covers(grants.workdir):
        return []
    common = git.common_directory(directory)
    if grants.covers(common):
        return []
    if directory == f"{work_tree}/.git":
        if work_tree == paths.home():
            return []
        return [f"git's repository is {work_tree}: to use git, run from there or grant it"]
    if grants.hostile(directory) or not git.owns(directory, work_tree):
        return []  # A sandbox may have written the pointer, to have us suggest a secret's folder.
    return [f"git keeps this work tree's data outside it: add {common} to filesystem.write"]


def missing_program(tree: "Tree", program: str) -> str | None:
    grants = tree.grants
    if tree.policy.filesystem.image or tree.policy.filesystem.rootfs:
        return None
    places = [grants.workdir] if "/" in program else os.get_exec_path()
    path = tools.find(program, places)
    for _ in range(4):  # The program, then its interpreter.
        if path is None:
            return None
        found = paths.resolve(path)
        if nearest(found.path, tree.guards.hidden):
            return f"{program} exists on the host, and filesystem.absent hides it"
        outside = [p for p in (*found.links, found.path) if not grants.covers(p)]
        if outside := [p for p in outside if p not in grants.links]:
            entries = " and ".join(outermost(_installation(p, found.path) for p in outside))
            fix = f"add {entries} to filesystem.read"
            if tree.policy.filesystem.programs and entries == "/usr":
                fix = f"add {os.path.basename(path)} to filesystem.programs"
            if link := grants.planted(found):
                fix += f" if you trust the link {link}"
            return f"{program} needs {found.path}, which exists outside the sandbox: {fix}"
        line = re.match(rb"#! *(\S+/env +(?:-S +)?)?([^\s\0]+)", paths.read(found.path, 256))
        path = tools.find(os.fsdecode(line[2]), os.get_exec_path()) if line else None
    return None


def _installation(path: str, end: str) -> str:
    """The prefix that holds a program's libraries, if that gives away nothing else."""
    if within(path, "/usr") or os.path.dirname(path) in ("/", "/bin", "/sbin"):
        return "/usr"
    if os.path.isdir(path):  # A link on the way, such as `current`.
        return path
    home = paths.home()
    prefix = re.match(r"(.+?)/(s?bin|shims|libexec|lib/node_modules/.+)/[^/]+$", path)
    if prefix and prefix[1] not in (home, f"{home}/.local", f"{home}/.cargo"):
        return prefix[1]
    return path if os.path.islink(path) else end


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


def _short(path: str, grants: Grants) -> str:
    return path.removeprefix(grants.workdir + "/")
