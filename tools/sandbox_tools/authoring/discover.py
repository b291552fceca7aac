"""What `init` learns from the user's own tools: package indexes, the git remote, programs.

An earlier run may have written anything in the project, or in another. So no program is taken from
one, and pip and npm are asked from outside, where `.npmrc` and virtual environments have no say.
"""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import SplitResult, urlsplit

from sandbox_policy.builtin import SYSTEM_PATHS
from sandbox_runner.host import history, managers
from sandbox_runner.host.paths import read
from sandbox_runner.host.repository.harmless import SKIPPED
from sandbox_tools.authoring.document import Document, Noted, merge

# Our one use of pip's internals: offline, no command or setting names its default file host.
_ASK_DEFAULTS = """
from pip._internal.models.index import PyPI
print(PyPI.simple_url, PyPI.file_storage_domain)
"""
_PLAIN = re.compile(r"[\w.:\[\]-]+(/[\w.~@+%-]+)*/?", re.ASCII)


class Host:
    """The user's machine as seen from one project. `notes` gathers what they should be told."""

    def __init__(self, project: Path) -> None:
        self.project = project.resolve()
        self.notes: list[str] = []
        entries = os.environ.get("PATH", os.defpath).split(os.pathsep)
        self._path = os.pathsep.join(filter(self._is_users, entries))

    def pip(self) -> Document:
        for python in ("python3", sys.executable):
            if answer := self.ask(python, "-c", _ASK_DEFAULTS):
                break
        else:
            self.notes.append("pip did not say which index it uses, so none is allowed yet")
            return {}
        default, files = answer.split()[-2:]
        settings = _pip_settings(self.ask(python, "-m", "pip", "config", "list"))
        named = [*settings.get("index-url", [default]), *settings.get("extra-index-url", [])]
        if settings.get("no-index", [""])[0].lower() in ("1", "y", "yes", "t", "true", "on"):
            named = []
        indexes = [url for text in named if (url := self.url(text, "pip index"))]
        rules: list[str] = []
        env = []
        for url in indexes:
            if url.geturl() == default:
                rules.append(Noted(download(url), "pip's index"))
                rules.append(f"GET,HEAD {files}/packages -> allow")
            else:  # Mirrors keep their files beside the `simple` pages, not below them.
                parent = url._replace(path=re.sub(r"/\+?simple$", "", url.path))
                rules.append(Noted(download(parent), "from your pip settings"))
        urls = [url.geturl() for url in indexes]
        if urls and urls != [default]:
            env += [f"PIP_INDEX_URL={urls[0]}", f"UV_DEFAULT_INDEX={urls[0]}"]
        if extra := " ".join(urls[1:]):
            env.append(f"PIP_EXTRA_INDEX_URL={extra}")
        if plain := [url.netloc for url in indexes if url.scheme == "http"]:
            hosts = settings.get("trusted-host", [])
            if trusted := [h for h in hosts if any(n.startswith(h) for n in plain)]:
                env.append(f"PIP_TRUSTED_HOST={' '.join(trusted)}")
        return {"network": {"rules": rules}, "process": {"env": env}}

    def npm(self) -> Document:
        answer = self.ask("npm", "config", "list", "--json", "--no-update-notifier")
        if not answer:
            self.notes.append("npm did not say which registry it uses, so none is allowed yet")
            return {}
        found: Document = {}
        for key, text in json.loads(answer).items():
            if key.rpartition(":")[2] == "registry" and (url := self.url(text, "npm registry")):
                rule = Noted(download(url), f"{key} in your npm settings")
                merge(found, {"network": {"rules": [rule]}})
                if key == "registry":
                    merge(found, {"process": {"env": [f"npm_config_registry={url.geturl()}/"]}})
                else:
                    self.notes.append(f"put {key} in the project's .npmrc: yours stays outside")
        return found

    def remote(self) -> SplitResult | None:
        """The project's `origin`, as an HTTP URL."""
        get = ("git", "-C", str(self.project), "config", "--get")
        text = self.ask(*get, "remote.origin.url")
        if text and self.ask(*get, f"remote.origin.{SKIPPED}"):
            self.notes.append(
                "left out origin, which a sandbox may have added: check `git remote -v`, then "
                f"`git config --unset remote.origin.{SKIPPED}`"
            )
            return None
        ssh = re.fullmatch(r"ssh://(?:[^@/]+@)?([^:/]+)(?::\d+)?/(.+)", text) or re.fullmatch(
            r"(?:[^@/]+@)?([^:/]+):(?!//)/?(.+)", text
        )
        if ssh:
            self.notes.append("origin uses SSH, which rules cannot read: fetch its HTTPS address")
            text = f"https://{ssh[1]}/{ssh[2]}"
        elif text.startswith(("/", ".", "~", "file://")):
            self.notes.append("origin is a folder: to fetch from it, add it to filesystem.read")
        url = self.url(text, "git remote") if text.startswith("http") else None
        # A run can make a whole repository where there was none.
        if url and history.last_run(str(self.project)):
            self.notes.append(f"a sandbox has worked here: see that {url.geturl()} is your origin")
        return url

    def git(self) -> Document:
        if not (url := self.remote()):
            return {}
        base = _target(url)
        rules = [
            Noted(f"GET {base}/info/refs$?service=git-upload-pack -> allow", "git fetch"),
            f"POST {base}/git-upload-pack$ -> allow",
        ]
        return {"network": {"rules": rules}}

    def program(self, name: str) -> Document:
        """The grants that let `name` run, if it is installed outside the system's folders."""
        if not (found := self.find(name)):
            return {}
        link, real = Path(found), Path(found).resolve()
        paths = [_installation(real)]
        if not link.is_relative_to(paths[0]):
            environment = link.parent.parent
            paths.append(environment if (environment / "pyvenv.cfg").exists() else link)
        base = name == "python3" and self.ask(name, "-c", "import sys;print(sys.base_prefix)")
        if base and not any(Path(base).is_relative_to(path) for path in paths):
            paths.append(Path(base))
        shims, variables = managers.needs(str(link.parent))
        grants = self.grant([*paths, *map(Path, shims)], f"where {name} is installed")
        return grants | {"process": {"env": ["PATH", *variables]}} if grants else {}

    def grant(self, paths: Iterable[Path], why: str) -> Document:
        """Those of `paths` that exist, and that the sandbox would not have anyway, to read."""
        entries = [
            Noted(tilde(path), why)
            for path in paths
            if os.path.exists(path)
            and not any(path.is_relative_to(system) for system in SYSTEM_PATHS)
            and not self._in_project(str(path))
            and not Path.home().is_relative_to(path)
        ]
        return {"filesystem": {"read": entries}} if entries else {}

    def find(self, program: str) -> str | None:
        return shutil.which(program, path=self._path)

    def settings(self, file: Path) -> str:
        """The text of one of the user's own files, or "" if there is none."""
        return "" if self._in_project(str(file)) else head(os.path.realpath(file))

    def _is_users(self, entry: str) -> bool:
        """Whether programs may be taken from this entry of PATH."""
        if not os.path.isabs(entry) or self._in_project(entry):
            return False
        if written := any(map(history.last_run, (entry, os.path.realpath(entry)))):
            self.notes.append(f"passed over {entry} on your PATH: a sandbox could write there")
        return not written

    def _in_project(self, path: str) -> bool:
        return any(p.is_relative_to(self.project) for p in (Path(path), Path(path).resolve()))

    def ask(self, program: str, *arguments: str) -> str:
        """A program's output, or "" if it is missing or fails."""
        found = self.find(program)
        if not found or self._in_project(found):
            return ""
        try:
            return subprocess.check_output(
                [found, *arguments],
                cwd="/",
                env={**os.environ, "PATH": self._path, "PIP_QUIET": "0", "GOTOOLCHAIN": "local"},
                stdin=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                text=True,
                errors="replace",
                timeout=60,
            ).strip()
        except (OSError, subprocess.SubprocessError):
            return ""

    def url(self, text: str, what: str) -> SplitResult | None:
        """A URL without its login, if a rule can name it."""
        try:
            url = urlsplit(text)
        except ValueError:
            url = urlsplit("")
        netloc = url.netloc.rpartition("@")[2]
        if url.scheme not in ("http", "https") or not _PLAIN.fullmatch(netloc + url.path):
            self.notes.append(f"left out a {what} that is not a plain HTTP address")
            return None
        if netloc != url.netloc:
            self.notes.append(f"the login for {netloc} stays outside: add it to `credentials`")
        return SplitResult(url.scheme, netloc, url.path.rstrip("/"), "", "")


def head(path: str) -> str:
    """The first MiB of a regular file, reached through no link; or else nothing."""
    return read(path).decode("utf-8-sig", "replace")


def _pip_settings(listing: str) -> dict[str, list[str]]:
    """The words of each setting that `pip install` takes. A later section wins."""
    return {
        name: words
        for section in ("global", "install", ":env:")
        for name, value in re.findall(rf"(?m)^{section}\.([\w-]+)=(.*)$", listing)
        if (words := ast.literal_eval(value).split())
    }


def _target(url: SplitResult) -> str:
    return url.geturl().removeprefix("https://")


def download(url: SplitResult) -> str:
    return f"GET,HEAD {_target(url)}{'' if url.path else '/'} -> allow"


def _installation(program: Path) -> Path:
    """The folder that a program needs, or the program alone if its folder is shared."""
    parts = program.parts
    if "node_modules" in parts:
        at = parts.index("node_modules") + 1
        if parts[at - 2] != "lib":  # Only a global install keeps each package's needs inside it.
            return Path(*parts[:at])
        return Path(*parts[: at + (2 if parts[at].startswith("@") else 1)])
    prefix = program.parent.parent
    # ~/.local holds other programs' data, and ~/.cargo a registry token.
    shared = prefix in (Path.home(), Path.home() / ".local", Path.home() / ".cargo", Path("/"))
    return prefix if program.parent.name in ("bin", "shims") and not shared else program


def tilde(path: Path) -> str:
    return f"~/{path.relative_to(Path.home())}" if path.is_relative_to(Path.home()) else str(path)
