"""A first policy for a project, made of presets expanded to plain rules.

A preset is a policy fragment in `presets/`, with a `preset` header: `about`, the project files
that `detect` it, the `programs` it needs to read, a command to `run` and a `note` to show. An
agent's also has the variables that may hold its `keys`, and the user's `instructions` to it.
"""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from sandbox_policy.builtin import SYSTEM_PATHS
from sandbox_policy.errors import PolicyError
from sandbox_policy.paths import ancestors
from sandbox_runner.host import worktree
from sandbox_tools.authoring import agents, claude_clouds, document, secrets, toolchains
from sandbox_tools.authoring.discover import Host, tilde
from sandbox_tools.authoring.document import Document, Noted

_FOLDER = Path(__file__).with_name("presets")
_DISCOVER: dict[str, Callable[[Host], Document]] = {
    "apt": toolchains.apt,
    "git": Host.git,
    "go": toolchains.go,
    "gradle": toolchains.gradle,
    "maven": toolchains.maven,
    "node": Host.npm,
    "opencode": agents.backends_with_keys,
    "python": Host.pip,
    "rust": toolchains.cargo,
}
_REPO = "${repo}"


class Starter(NamedTuple):
    text: str
    presets: list[str]
    command: str  # One worth running first.
    notes: list[str]


def presets() -> dict[str, Document]:
    """Each preset's header, by name."""
    return {
        f.stem: document.read(f.read_text("utf-8"))["preset"]
        for f in sorted(_FOLDER.glob("*.yaml"))
    }


def detect(project: Path) -> tuple[list[str], list[str]]:
    """The presets for this project's files and this user's agents, and notes on those left out."""
    host, headers = Host(project), presets()
    by_files = [
        name
        for name, header in headers.items()
        if any((project / file).exists() for file in header.get("detect", ()))
    ]
    keys = {name: header["keys"] for name, header in headers.items() if "keys" in header}
    had = [name for name in keys if name in by_files or host.find(headers[name]["programs"][0])]
    # No run starts without each backend's key, so one agent without its key would stop the others.
    ready = [name for name in had if any(map(os.environ.get, keys[name]))]
    if "claude-code" in had and "claude-code" not in ready and claude_clouds.in_use(host):
        ready.insert(0, "claude-code")
    chosen = ready or [name for name in by_files if name in keys]
    notes = [
        f"left out {name}: set {' or '.join(keys[name])} first, or name it with --preset"
        for name in had
        if name not in chosen
    ]
    return chosen + [name for name in by_files if name not in keys], notes


def starter(project: Path, names: Sequence[str], repo: str | None = None) -> Starter:
    """The policy that the presets `names` give for `project`."""
    host = Host(project)
    if Path.home().resolve().is_relative_to(host.project):
        raise PolicyError(
            f"{host.project} holds your whole home folder", "run init in a project's own folder"
        )
    filesystem: Document = {
        Noted("read", "system programs and libraries"): list(SYSTEM_PATHS),
        Noted("write", "the project, or elsewhere the folder that you start in"): ["."],
        Noted("absent", "not found, even inside an allowed folder"): secrets.entries(host),
    }
    policy: Document = document.blank(
        filesystem=filesystem,
        network={Noted("rules", "the first match wins; no match is a deny"): []},
        process={Noted("env", "NAME passes yours in, NAME=value sets it"): ["LANG", "TERM"]},
    )
    top = Noted("project", "its subfolders and linked worktrees get the same")
    policy = {"version": 1, top: tilde(host.project), **policy}
    chosen = [name for name in dict.fromkeys(names) if name != "git" or "github" not in names]
    commands = []
    for name in chosen:
        text = (_FOLDER / f"{name}.yaml").read_text("utf-8")
        if _REPO in text:
            text = text.replace(_REPO, _repository(host, repo))
        # As a TOML string that is also plain YAML, and one word.
        quoted = re.sub(r"[^\w/.-]", lambda c: f"\\U{ord(c[0]):08x}", str(host.project))
        fragment = document.read(agents.with_base_urls(host, text).replace("${project}", quoted))
        header = fragment.pop("preset")
        if name == "claude-code":
            claude_clouds.carry_over(host, fragment)
        if name in _DISCOVER:
            document.merge(policy, _DISCOVER[name](host))
        document.merge(policy, fragment)
        for program in header.get("programs", ()):
            document.merge(policy, host.program(program))
        own = [Path(path).expanduser() for path in header.get("instructions", ())]
        document.merge(policy, host.grant(own, "your instructions"))
        if "note" in header:
            host.notes.append(header["note"])
        if "run" in header:
            commands.append(("keys" not in header, header["run"]))
    for backend in policy["inference"].get("backends", ()):
        if (key := backend["key"].get("env")) and not os.environ.get(key):
            host.notes.append(f"set {key} before a run, or name a file or a command as the key")
    host.notes += _about_git(str(host.project))
    used = ", ".join(chosen) or "none"
    title = (
        f"What a sandboxed command may do; all else is denied. Presets: {used}."
        "\nTo add what a run was refused: sandbox-gateway widen"
    )
    command = min(commands)[1] if commands else "bash"
    return Starter(document.write(policy, title), chosen, command, [*dict.fromkeys(host.notes)])


def _about_git(project: str) -> Iterator[str]:
    for top, repository, sure in worktree.claimed(project):
        if top == project and not sure:
            yield (
                f"a sandbox could have written .git, so it grants nothing; if this is a worktree "
                f"that you want to commit from, add {repository} to filesystem.write"
            )
    holders = (top for top in (project, *ancestors(project)) if os.path.lexists(f"{top}/.git"))
    if (top := next(holders, project)) not in (project, str(Path.home())):
        yield f"git's repository starts at {top}: to use git inside, run init there"


def _repository(host: Host, given: str | None) -> str:
    if not given and (url := host.remote()) and url.netloc == "github.com":
        given = url.path.strip("/")
    repo = (given or "").removesuffix(".git")
    if not re.fullmatch(r"\w[\w-]*/(?!\.+$)[\w.-]+", repo, re.ASCII):
        raise PolicyError("the github preset needs one repository", "add --repo OWNER/NAME")
    return repo
