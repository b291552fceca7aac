"""git's side of the sandbox: who commits, tokens in its settings, and masks that it must ignore."""

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from sandbox_runner.errors import SandboxError
from sandbox_runner.host import paths, tools
from sandbox_runner.plan.mounts import Mount

Setting = tuple[str, str]

SYSTEM_CONFIG = "/etc/gitconfig"
_SKIP_MASKS = "/etc/gitconfig.masks"
_MOST_CONFIG, _MOST_INDEX = 1 << 22, 1 << 28

# A file in which this finds nothing needs no closer look, so most starts never run git.
_NOTABLE = re.compile(
    rb"(?i)https?://[^/\s]*@|extraheader|pass|token|secret|helper|hookspath|fsmonitor|\[include"
    rb"|worktree\s*="
)
_USERINFO = re.compile(r"(?i)(https?://)[^/\s]*@")
_SECRET_KEY = re.compile(r"\.(extraheader|[\w-]*(pass|password|token|secret))$")


class Config(NamedTuple):
    scrubbed: str | None = None  # The file without its secrets, if it has any.
    includes: tuple[str, ...] = ()
    runs: tuple[str, ...] = ()  # Hook directories and monitors, as the file spells them.
    work_tree: str = ""
    problem: str = ""


def examine(path: str) -> Config:
    text = paths.read(path, _MOST_CONFIG)
    if len(text) == _MOST_CONFIG:
        return Config("", problem=f"{path} is too long to check for tokens")
    if not _NOTABLE.search(text):
        return Config()
    argv = ["git", "config", "--null", "--no-includes", "--file", "-", "--list"]
    try:
        settings = _settings(tools.run(argv, "", data=text))
    except SandboxError:
        return Config("", problem=f"git cannot read {path} to check it for tokens")
    kept = [
        (_USERINFO.sub(r"\1", key), _USERINFO.sub(r"\1", value))
        for key, value in settings
        if not _SECRET_KEY.search(key) and not (key.endswith(".helper") and "password=" in value)
    ]
    includes = [value for key, value in settings if re.fullmatch(r"include(if\..*)?\.path", key)]
    return Config(
        None if kept == settings else _text(kept),
        tuple(os.path.join(os.path.dirname(path), os.path.expanduser(p)) for p in includes),
        tuple(value for key, value in settings if key in ("core.hookspath", "core.fsmonitor")),
        dict(settings).get("core.worktree", ""),
    )


def system_config(workdir: str) -> Mount:
    settings = [
        ("safe.directory", "*"),  # Owners differ in a user namespace, and the sandbox is the guard.
        ("gc.autoDetach", "false"),  # Detached, housekeeping would be killed as a daemon.
        ("maintenance.autoDetach", "false"),
        ("http.version", "HTTP/1.1"),  # Over HTTP/2, libcurl 7.84 to 8.4 can hang a large push.
        *({"user.name": "sandbox", "user.email": "sandbox@localhost"} | _identity(workdir)).items(),
    ]
    return Mount("append", SYSTEM_CONFIG, text="\n" + _text(settings))


def directory_of(work_tree: str) -> str | None:
    """Where `work_tree` says git's files are. A sandbox may have written that: grant nothing."""
    if paths.is_directory(f"{work_tree}/.git"):
        return f"{work_tree}/.git"
    return _pointer(f"{work_tree}/.git", "gitdir: ")


def common_directory(directory: str) -> str:
    return _pointer(f"{directory}/commondir") or directory


def owns(directory: str, work_tree: str) -> bool:
    """Whether git's `directory` names `work_tree` in return, so that the pointer is honest."""
    if _pointer(f"{directory}/gitdir") == f"{work_tree}/.git":
        return True
    named = re.search(rb"(?m)^\s*worktree = (.+)$", paths.read(f"{directory}/config"))
    return bool(named and os.path.normpath(f"{directory}/{os.fsdecode(named[1])}") == work_tree)


def tracked(work_tree: str, files: Iterable[str]) -> set[str]:
    """Those of `files` that the index names. `git ls-files` would run the repository's monitor."""
    directory = directory_of(work_tree)
    index = paths.read(f"{directory}/index", _MOST_INDEX) if directory else b""
    if index[4:8] == b"\0\0\0\4":  # Version 4 compresses names, so any of them may be there.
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
    lines = {
        p: re.sub(r"([\\*?\[ ])", r"\\\1", p[len(work_tree) :]).replace("\n", "?") for p in masks
    }
    steps = []
    info = f"{common_directory(directory)}/info"
    if paths.is_directory(info):
        text = "\n".join([os.fsdecode(paths.read(f"{info}/exclude")), *lines.values(), ""])
        steps.append(Mount("cover", info, "exclude", text=text))
        quiet = _text([("repack.updateServerInfo", "false")])  # That copy is read-only.
        steps.append(Mount("append", SYSTEM_CONFIG, text=quiet))
    info = f"{directory}/info"
    if not known or not paths.is_directory(info) or os.path.lexists(f"{info}/sparse-checkout"):
        return steps, known
    text = "/*\n" + "".join(f"!{lines[path]}\n" for path in sorted(known))
    where = re.sub(r"([\\*?\[])", r"\\\1", directory)
    sparse = [("core.sparseCheckout", "true"), ("core.sparseCheckoutCone", "false")]
    return [
        *steps,
        Mount("cover", info, "sparse-checkout", text=text),
        Mount("file", _SKIP_MASKS, text=_text(sparse)),
        Mount(
            "append", SYSTEM_CONFIG, text=_text([(f"includeIf.gitdir:{where}.path", _SKIP_MASKS)])
        ),
    ], set()


def user_configs() -> list[str]:
    base = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    found = [os.path.expanduser("~/.gitconfig"), f"{base}/git/config"]
    return [path for path in found if os.path.isabs(path) and os.path.exists(path)]


def _identity(workdir: str) -> dict[str, str]:
    if not user_configs():
        return {}
    env = {name: os.environ[name] for name in ("HOME", "XDG_CONFIG_HOME") if name in os.environ}
    argv = ["git", "config", "--null", "--global", "--includes", "--get-regexp"]
    try:
        found = tools.run([*argv, r"^user\.(name|email)$"], "", cwd=workdir, env=env, seconds=5)
    except SandboxError:
        return {}
    return dict(_settings(found))


def _pointer(path: str, prefix: str = "") -> str | None:
    text = os.fsdecode(paths.read(path, 4096)).strip()
    if not text or not text.startswith(prefix) or "\0" in text:
        return None
    return paths.resolve(os.path.join(os.path.dirname(path), text[len(prefix) :])).path


def _settings(listing: bytes) -> list[Setting]:
    pairs = [entry.partition("\n") for entry in os.fsdecode(listing).split("\0") if entry]
    return [(key, value if has_value else "true") for key, has_value, value in pairs]


def _text(settings: Iterable[Setting]) -> str:
    lines = []
    for key, value in settings:
        rest, _, name = key.rpartition(".")
        section, dot, subsection = rest.partition(".")
        header = f"{section} {_quoted(subsection)}" if dot else section
        lines.append(f"[{header}]\n\t{name} = {_quoted(value)}\n")
    return "".join(lines)


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'
