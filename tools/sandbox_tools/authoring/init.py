"""A first policy for a project, made of presets expanded to plain rules.

A preset is a policy fragment in `presets/`, with a `preset` header: `about`, the project files
that `detect` it, the `programs` it needs to read, a command to `run` and a `note` to show.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from sandbox_policy.builtin import SYSTEM_PATHS
from sandbox_policy.errors import PolicyError
from sandbox_tools.authoring import document
from sandbox_tools.authoring.discover import Host
from sandbox_tools.authoring.document import Document, Noted

_FOLDER = Path(__file__).with_name("presets")
_DISCOVER = {"python": Host.pip, "node": Host.npm, "git": Host.git}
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


def detect(project: Path) -> list[str]:
    return [
        name
        for name, header in presets().items()
        if any((project / file).exists() for file in header.get("detect", ()))
    ]


def starter(project: Path, names: Sequence[str], repo: str | None = None) -> Starter:
    """The policy that the presets `names` give for `project`."""
    host = Host(project)
    if Path.home().resolve().is_relative_to(host.project):
        raise PolicyError(
            f"{host.project} holds your whole home folder", "run init in a project's own folder"
        )
    filesystem: Document = {
        Noted("read", "system programs and libraries"): list(SYSTEM_PATHS),
        Noted("write", "the folder that sandbox-run starts in"): ["."],
        Noted("absent", "not found, even inside an allowed folder"): ["**/.env", "**/.env.local"],
    }
    policy = document.blank(
        filesystem=filesystem,
        network={Noted("rules", "the first match wins; no match is a deny"): []},
        process={Noted("env", "NAME passes yours in, NAME=value sets it"): ["LANG", "TERM"]},
    )
    chosen = [name for name in dict.fromkeys(names) if name != "git" or "github" not in names]
    commands = []
    for name in chosen:
        text = (_FOLDER / f"{name}.yaml").read_text("utf-8")
        if _REPO in text:
            text = text.replace(_REPO, _repository(host, repo))
        fragment = document.read(text)
        header = fragment.pop("preset")
        if name in _DISCOVER:
            document.merge(policy, _DISCOVER[name](host))
        document.merge(policy, fragment)
        for program in header.get("programs", ()):
            document.merge(policy, host.program(program))
        if "note" in header:
            host.notes.append(header["note"])
        if "run" in header:
            commands.append(("inference" not in fragment, header["run"]))
    used = ", ".join(chosen) or "none"
    title = (
        f"What a sandboxed command may do; all else is denied. Presets: {used}."
        "\nTo see what to add, run with --audit-log F, then: sandbox-gateway policy suggest F"
    )
    command = min(commands)[1] if commands else "bash"
    return Starter(document.write(policy, title), chosen, command, [*dict.fromkeys(host.notes)])


def _repository(host: Host, given: str | None) -> str:
    if not given and (url := host.remote()) and url.netloc == "github.com":
        given = url.path.strip("/")
    repo = (given or "").removesuffix(".git")
    if not re.fullmatch(r"\w[\w-]*/(?!\.+$)[\w.-]+", repo, re.ASCII):
        raise PolicyError("the github preset needs one repository", "add --repo OWNER/NAME")
    return repo
