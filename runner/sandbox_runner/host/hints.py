"""After a failure: what the command may have needed, and the policy did not grant."""

import os
import re
from collections.abc import Iterator

from sandbox_policy.paths import ancestors, nearest, outermost, within
from sandbox_policy.sealed import Policy
from sandbox_runner.host import git, managers, paths, tools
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


def ungranted_managers(policy: Policy, grants: Grants) -> Iterator[str]:
    """For each version manager whose shims can be run inside, and would find nothing."""
    for directory in dict.fromkeys(map(os.path.normpath, os.get_exec_path())):
        granted = directory in map(os.path.dirname, grants.rights) or grants.covers(directory)
        if granted and directory not in tools.SYSTEM_PATH:
            if fix := _for_shims(directory, policy, grants):
                yield f"the programs in {directory} are a version manager's shims: {fix}"


def _for_shims(directory: str, policy: Policy, grants: Grants) -> str:
    wanted, variables = managers.needs(directory)
    entries = []
    for found in map(paths.resolve, wanted):
        if not grants.planted(found):  # Or a sandbox could have us suggest a secret's folder.
            entries += grants.unseen(found)
    # A link is granted with its target, and a manager's own program with its installation.
    entries = [p if p in wanted else _installation(p, p) for p in entries]
    given = (*policy.process.env, *dict(policy.process.values))
    fixes = [f"add {' and '.join(outermost(entries))} to filesystem.read"] if entries else []
    fixes += (f"add {name} to process.env" for name in variables if name not in given)
    return ", and ".join(fixes)


def missing_program(program: str, policy: Policy, grants: Grants, hidden: set[str]) -> str | None:
    wanted = policy.filesystem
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
        if outside := grants.unseen(found):
            entries = " and ".join(outermost(_installation(p, found.path) for p in outside))
            fix = _for_shims(os.path.dirname(path), policy, grants)
            fix = fix or f"add {entries} to filesystem.read"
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
    config = paths.read(f"{directory}/config", git.MOST_CONFIG)
    named = re.search(rb"(?m)^[ \t]*worktree = (.+)$", config)
    return bool(named and os.path.normpath(f"{directory}/{os.fsdecode(named[1])}") == work_tree)
