"""After a failure: what the command may have needed, and the policy did not grant."""

import os
import re

from sandbox_policy.paths import ancestors, nearest, outermost, within
from sandbox_policy.sealed import Filesystem
from sandbox_runner.host import git, paths, tools
from sandbox_runner.host.grants import Grants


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
    if grants.hostile(directory) or not _owns(directory, work_tree):
        return []  # A sandbox may have written the pointer, to have us suggest a secret's folder.
    return [f"git keeps this work tree's data outside it: add {common} to filesystem.write"]


def missing_program(
    program: str, wanted: Filesystem, grants: Grants, hidden: set[str]
) -> str | None:
    if wanted.image or wanted.rootfs:
        return None
    places = [grants.workdir] if "/" in program else os.get_exec_path()
    path = tools.find(program, places)
    for _ in range(4):  # The program, then its interpreter.
        if path is None:
            return None
        found = paths.resolve(path)
        if nearest(found.path, hidden):
            return f"{program} exists on the host, and filesystem.absent hides it"
        outside = [p for p in (*found.links, found.path) if not grants.covers(p)]
        if outside := [p for p in outside if p not in grants.links]:
            entries = " and ".join(outermost(_installation(p, found.path) for p in outside))
            fix = f"add {entries} to filesystem.read"
            if wanted.programs and entries == "/usr":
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


def _owns(directory: str, work_tree: str) -> bool:
    """Whether git's `directory` names `work_tree` in return, so that the pointer is honest."""
    if git.pointer(f"{directory}/gitdir") == f"{work_tree}/.git":
        return True
    named = re.search(rb"(?m)^\s*worktree = (.+)$", paths.read(f"{directory}/config"))
    return bool(named and os.path.normpath(f"{directory}/{os.fsdecode(named[1])}") == work_tree)
