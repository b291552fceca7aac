"""git's side of the sandbox: where its files are, and tokens in its settings."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from sandbox_runner.errors import SandboxError
from sandbox_runner.host import paths
from sandbox_runner.plan.mounts import Mount

Setting = tuple[str, str]

SYSTEM_CONFIG = "/etc/gitconfig"
CREDENTIALS = ("~/.git-credentials", "~/.config/git/credentials")
MOST_CONFIG = 1 << 22

# A file in which this finds nothing needs no closer look, so most starts never run git.
_NOTABLE = re.compile(
    rb"(?i)https?://[^/\s]*@|extraheader|pass|token|secret|helper|hookspath|fsmonitor|\[include"
    rb"|worktree\s*="
)
_USERINFO = re.compile(r"(?i)(https?://)[^/\s]*@")
_SECRET_KEY = re.compile(r"\.(extraheader|[\w-]*(pass|password|token|secret))$")


class Config(NamedTuple):
    text: bytes
    scrubbed: str | None = None  # The file without its secrets, if it has any.
    includes: tuple[str, ...] = ()
    runs: tuple[str, ...] = ()  # Hook directories and monitors, as the file spells them.
    work_tree: str = ""
    problem: str = ""

    @property
    def shown(self) -> bytes:
        return self.text if self.scrubbed is None else os.fsencode(self.scrubbed)


def examine(path: str) -> Config:
    text = paths.read(path, MOST_CONFIG)
    if len(text) == MOST_CONFIG:
        return Config(text, "", problem=f"{path} is too long to check for tokens (4 MiB)")
    if not _NOTABLE.search(text):
        return Config(text)
    try:
        settings = parse(text)
    except SandboxError:
        return Config(text, "", problem=f"git cannot read {path} to check it for tokens")
    kept = [
        (_USERINFO.sub(r"\1", key), _USERINFO.sub(r"\1", value))
        for key, value in settings
        if not _SECRET_KEY.search(key) and not (key.endswith(".helper") and "password=" in value)
    ]
    includes = [value for key, value in settings if re.fullmatch(r"include(if\..*)?\.path", key)]
    return Config(
        text,
        None if kept == settings else config_text(kept),
        tuple(os.path.join(os.path.dirname(path), os.path.expanduser(p)) for p in includes),
        tuple(value for key, value in settings if key in ("core.hookspath", "core.fsmonitor")),
        dict(settings).get("core.worktree", ""),
    )


def parse(text: bytes) -> list[Setting]:
    return ask(["--no-includes", "--file", "-", "--list"], data=text, seconds=20)


def system_config(users: Mapping[str, str]) -> Mount:
    settings = [
        ("safe.directory", "*"),  # Owners differ in a user namespace, and the sandbox is the guard.
        ("gc.autoDetach", "false"),  # Detached, housekeeping would be killed as a daemon.
        ("maintenance.autoDetach", "false"),
        ("http.version", "HTTP/1.1"),  # Over HTTP/2, libcurl 7.84 to 8.4 can hang a large push.
        *({"user.name": "sandbox", "user.email": "sandbox@localhost"} | dict(users)).items(),
    ]
    if os.geteuid() == 0:  # The index has each file's owner, which is another inside.
        settings.append(("core.checkStat", "minimal"))
    return Mount("append", SYSTEM_CONFIG, text="\n" + config_text(settings))


def directory_of(work_tree: str) -> str | None:
    """Where `work_tree` says git's files are. A sandbox may have written that: grant nothing."""
    if paths.is_directory(f"{work_tree}/.git"):
        return f"{work_tree}/.git"
    return pointer(f"{work_tree}/.git", "gitdir: ")


def common_directory(directory: str) -> str:
    return pointer(f"{directory}/commondir") or directory


def user_directory() -> str:
    return (os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")) + "/git"


def user_configs() -> list[str]:
    """In the order in which git reads them."""
    found = [f"{user_directory()}/config", os.path.expanduser("~/.gitconfig")]
    if "GIT_CONFIG_GLOBAL" in os.environ:
        found = [os.environ["GIT_CONFIG_GLOBAL"]]
    return [path for path in found if os.path.isabs(path) and os.path.isfile(path)]


def pattern(work_tree: str, path: str) -> str:
    """The line of an ignore file that matches `path`."""
    return re.sub(r"([\\*?\[ ])", r"\\\1", path[len(work_tree) :]).replace("\n", "?")


def pointer(path: str, prefix: str = "") -> str | None:
    text = os.fsdecode(paths.read(path, 4096)).strip()
    if not text or not text.startswith(prefix) or "\0" in text:
        return None
    return paths.resolve(os.path.join(os.path.dirname(path), text[len(prefix) :])).path


def ask(query: list[str], **how: Any) -> list[Setting]:
    from sandbox_runner.host import tools  # noqa: PLC0415

    listing = tools.run(["git", "config", "--null", *query], "", **how)
    pairs = [entry.partition("\n") for entry in os.fsdecode(listing).split("\0") if entry]
    return [(key, value if has_value else "true") for key, has_value, value in pairs]


def config_text(settings: Iterable[Setting]) -> str:
    lines = []
    for key, value in settings:
        rest, _, name = key.rpartition(".")
        section, dot, subsection = rest.partition(".")
        header = f"{section} {_quoted(subsection)}" if dot else section
        lines.append(f"[{header}]\n\t{name} = {_quoted(value)}\n")
    return "".join(lines)


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'
