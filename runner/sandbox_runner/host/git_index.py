"""Which hidden files git tracks, and the mounts that keep it from committing their masks."""

import os
import re
from collections.abc import Iterable

from sandbox_runner.errors import SandboxError
from sandbox_runner.host import paths
from sandbox_runner.host.git import (
    MOST_CONFIG,
    SYSTEM_CONFIG,
    common_directory,
    config_text,
    directory_of,
    pattern,
)
from sandbox_runner.plan.mounts import Mount

_SKIP_MASKS = "/etc/gitconfig.masks"
_MOST_INDEX = 1 << 28


def tracked(work_tree: str, files: Iterable[str]) -> set[str]:
    """Those of `files` that the index names. `git ls-files` would run the repository's monitor."""
    directory = directory_of(work_tree)
    index = paths.read(f"{directory}/index", _MOST_INDEX) if directory else b""
    # Version 4 compresses names, so any of them may be there, as in the part that we do not read.
    if index[4:8] == b"\0\0\0\4" or len(index) == _MOST_INDEX:
        return set(files)
    found = set()
    for path in files:
        name = os.fsencode(path[len(work_tree) + 1 :])
        # Before a name come flags that end in its length, or extended flags that end in zero.
        if any(bytes([end]) + name + b"\0" in index for end in (len(name) & 255, 0)):
            found.add(path)
        elif paths.is_directory(path) and name + b"/" in index:
            found.add(path)
    return found


def skip_masks(work_tree: str, masks: list[str]) -> tuple[list[Mount], set[str]]:
    """Mounts that keep git from committing `masks`, and the tracked ones for which they cannot.

    To git a mask is a link where a file was. It adds no path that is excluded, or that lies outside
    a sparse checkout, so the sandbox gets its own copy of both lists.
    """
    directory = directory_of(work_tree)
    if directory is None:
        return [], set()
    known = tracked(work_tree, masks)
    lines = {path: pattern(work_tree, path) for path in masks}
    steps = []
    info = f"{common_directory(directory)}/info"
    if paths.is_directory(info):
        if len(excluded := paths.read(f"{info}/exclude", MOST_CONFIG)) == MOST_CONFIG:
            raise SandboxError(f"{info}/exclude has 4 MiB or more", "shorten it")
        text = "\n".join([os.fsdecode(excluded), *lines.values(), ""])
        steps.append(Mount("cover", info, "exclude", text=text))
        quiet = config_text([("repack.updateServerInfo", "false")])  # That copy is read-only.
        steps.append(Mount("append", SYSTEM_CONFIG, text=quiet))
    info = f"{directory}/info"
    if not known or not paths.is_directory(info) or os.path.lexists(f"{info}/sparse-checkout"):
        return steps, known
    text = "# sandbox\n/*\n" + "".join(f"!{lines[path]}\n" for path in sorted(known))
    where = re.sub(r"([\\*?\[])", r"\\\1", directory)
    include = config_text([(f"includeIf.gitdir:{where}.path", _SKIP_MASKS)])
    sparse = [("core.sparseCheckout", "true"), ("core.sparseCheckoutCone", "false")]
    return [
        *steps,
        Mount("cover", info, "sparse-checkout", text=text),
        Mount("file", _SKIP_MASKS, text=config_text(sparse)),
        Mount("append", SYSTEM_CONFIG, text=include),
    ], set()
