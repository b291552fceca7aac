"""Read the ceilings of one run. Each is written for many projects, and sealed anew for this one."""

import os
import pwd
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from sandbox_policy.ceiling_keys import Beyond, Ceiling, under
from sandbox_policy.errors import PolicyError
from sandbox_policy.load.loader import load_policy
from sandbox_policy.load.project import Worktree, with_repository
from sandbox_policy.paths import Pattern, within
from sandbox_policy.sealed import Policy
from sandbox_runner.host import paths, rundir, vouching, worktree
from sandbox_runner.host.ceiling import Reach, placed

_ANY_IMAGE = "docker://listed"  # It stands for the globs, so that `user: root` finds an image.


def held(policy: Policy, files: Sequence[str], builtin: bool = False, vouch: bool = True) -> Policy:
    """`policy` under each of `files`. Its paths are checked later, by `ceiling.Held`."""
    for file in files:
        ceiling = read(file, policy, builtin)
        for each in (file, *ceiling.policy.bases) if vouch else ():
            vouching.refuse_writable(each, "ceiling", policy)
            if file == rundir.MACHINE_CEILING:
                vouching.refuse_unless_roots(each)
        if builtin:  # Nobody asked for its variables, and it has no line to change.
            env = tuple(name for name in policy.process.env if name in ceiling.policy.process.env)
            policy = policy._replace(process=policy.process._replace(env=env))
        try:
            policy = under(policy, ceiling)
            _check_key_files(policy, ceiling)
        except Beyond as beyond:
            raise placed(policy, beyond) from None
    return policy


def read(file: str, policy: Policy, builtin: bool = False) -> Ceiling:
    # In a workspace, the built-in policy has the whole project, which may lie above this folder.
    project = Pattern(policy.filesystem.write[0]).base if builtin else project_of(policy)
    globs: dict[str, tuple[str, ...]] = {}

    def amend(data: dict[str, Any]) -> None:
        if isinstance(files := data.get("filesystem"), dict):
            globs.update(_take_globs(files, file))
            _hide_in_both_homes(files)
            if within(paths.home(), project):
                _drop_relative_grants(files)

    if not os.path.exists(file):
        raise PolicyError("this ceiling cannot be found, or reached", "check its path", file)
    ceiling = load_policy(file, workdir=project, amend=amend)
    if (found := worktree.believed(project)) and found[0] == project:
        ceiling = with_repository(ceiling, Worktree(*found))
    return Ceiling(os.path.abspath(file), ceiling, globs.get("image", ()), globs.get("home", ()))


def project_of(policy: Policy) -> str:
    """What `.` means in a ceiling. A policy's own `project` must not stretch that at will."""
    top = os.path.realpath(policy.workdir)
    with suppress(FileNotFoundError):
        here = os.getcwd()
        is_saved = policy.source and within(policy.source, rundir.state_directory())
        if within(here, top) and not (is_saved or os.path.lexists(f"{top}/.git")):
            return here
    return top


def _take_globs(files: dict[str, Any], file: str) -> dict[str, tuple[str, ...]]:
    """A policy has one image and one home, and a ceiling may list several of each, with `*`."""
    found = {}
    for key in ("image", "home"):
        value = files.get(key) or []
        if key == "image" and isinstance(value, str) and "://" not in value:
            continue
        items = value if isinstance(value, list) else [value]
        start = "docker://" if key == "image" else ""
        if not all(isinstance(item, str) and item.startswith(start) for item in items):
            cause = f"filesystem.{key}: this is not a list of {'references' if start else 'names'}"
            fix = f'write it like ["{start}team*"]; an image on this host goes under `read`'
            raise PolicyError(cause, fix, file)
        found[key] = tuple(items)
        files[key] = _ANY_IMAGE if start and items and not files.get("rootfs") else None
    return found


def _hide_in_both_homes(files: dict[str, Any]) -> None:
    """Whatever $HOME has been set to, the account's own home keeps its secrets."""
    if isinstance(absent := files.get("absent"), list):
        with suppress(KeyError):
            name = pwd.getpwuid(os.geteuid()).pw_name
            in_home = [it for it in absent if isinstance(it, str) and it.startswith("~/")]
            files["absent"] = [*absent, *(f"~{name}{entry[1:]}" for entry in in_home)]


def _drop_relative_grants(files: dict[str, Any]) -> None:
    """Run from a home or above it, `write: [.]` would give away all that is in it."""
    for key in ("read", "write"):
        if isinstance(entries := files.get(key), list):
            files[key] = [it for it in entries if not isinstance(it, str) or it[:1] in "/~"]


def _check_key_files(policy: Policy, ceiling: Ceiling) -> None:
    """A link in a project could make the gateway send any file of the user's as a key."""
    project = ceiling.policy.workdir
    keys = [("network.credentials", it.env, it.key) for it in policy.network.credentials]
    keys += [("inference.backends", it.url, it.key) for it in policy.inference.backends if it.key]
    for key, name, source in keys:
        if source.file and within(source.file, project) and not within(paths.home(), project):
            real = paths.resolve(source.file).path
            if Reach(ceiling.name, ceiling.policy).believed(source.file) != real:
                raise Beyond(f"{name}, whose key file leads to {real},", key, ceiling.name)
