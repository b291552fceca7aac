"""The user's own settings that shape a commit: carry them in, or say that they are not."""

import os
import re

from sandbox_policy.paths import nearest
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import git, paths
from sandbox_runner.host.grants import Grants
from sandbox_runner.plan.mounts import Mount

# None of these names a program, a file or a server, so none holds a token.
_CARRIED = re.compile(
    r"""(user|author|committer)\.(name|email) | init\.defaultbranch | i18n\.\w+
    | core\.(autocrlf|eol|safecrlf|whitespace|comment(char|string)|checkroundtripencoding)
    | core\.(filemode|symlinks|ignorecase|precomposeunicode|quotepath|abbrev)
    | commit\.(cleanup|verbose|status) | (pull|rebase|rerere|am|apply|stash|revert)\.\w+
    | merge\.(ff|log|conflictstyle|autostash|renormalize|renames|renamelimit|directoryrenames)
    | push\.(default|autosetupremote|followtags) | fetch\.prune(tags)? | submodule\.recurse
    | branch\.autosetup(merge|rebase) | checkout\.(defaultremote|guess) | format\.signoff
    | diff\.(algorithm|renames) | trailer\.(.+\.)?(key|where|ifexists|ifmissing|separators)""",
    re.VERBOSE,
)
_COMMAND = re.compile(r"alias\.[\w-]+|filter\..+\.(clean|smudge|process)|merge\..+\.driver")
# Short words only: a command line can hold a token.
_PLAIN = re.compile(r"(?i)(?!.*(token|secret|passw|key|\w{20}))[\w %./=,'\"-]*")
_FILES = {
    "core.excludesfile": "ignore",
    "core.attributesfile": "attributes",
    "commit.template": "",
}
_TRUE = ("true", "yes", "on", "1")


class Carried:
    def __init__(self, grants: Grants, hidden: set[str]) -> None:
        self.settings: dict[str, str] = {}
        self.mounts: list[Mount] = []
        self.notices: list[str] = []  # Worth saying only where there is a repository.
        self._grants, self._hidden = grants, hidden
        try:
            found = self._read()
        except SandboxError as error:
            self.notices.append(f"your git settings do not apply inside: {error.cause}")
            return
        for key, value in found.items():
            if _CARRIED.fullmatch(key) or (_COMMAND.fullmatch(key) and _PLAIN.fullmatch(value)):
                self.settings[key] = value
            elif _COMMAND.fullmatch(key) and not key.startswith("alias."):
                self.settings[key] = "false"
                self._name(key, "may hold a secret, so git stops at a file that needs it")
        # Where its program is missing, git would pass over a filter and commit the raw file.
        for name in {key.rpartition(".")[0] for key in self.settings if key.startswith("filter.")}:
            self.settings[f"{name}.required"] = "true"
            for way in () if f"{name}.process" in self.settings else ("clean", "smudge"):
                self.settings.setdefault(f"{name}.{way}", "cat")
        for key, usual in _FILES.items():
            if path := found.get(key, usual and f"{git.user_directory()}/{usual}"):
                self._copy(key, os.path.join(grants.workdir, os.path.expanduser(path)))
        for key in ("commit.gpgsign", "tag.gpgsign"):
            if found.get(key, "").lower() in _TRUE:
                self._name(key, "does not apply inside, where there is no key to sign with")
        if hooks := os.path.expanduser(found.get("core.hookspath", "")):
            if not os.path.isabs(hooks) or grants.covers(os.path.realpath(hooks)):
                self.settings["core.hookspath"] = hooks
            else:
                self._name("core.hooksPath", f"does not apply: add {hooks} to filesystem.read")

    def _read(self) -> dict[str, str]:
        """One git reads them all, as includes. Its place decides each `includeIf`."""
        present = filter(os.path.isfile, (git.SYSTEM_CONFIG, *git.user_configs()))
        if not (files := [("include.path", path) for path in present]):
            return {}
        listing = git.ask(
            ["--file", "-", "--includes", "--show-origin", "--list"],
            data=os.fsencode(git.config_text(files)),
            cwd=self._grants.workdir,
            env={"HOME": os.path.expanduser("~")},
            seconds=5,
        )
        found = {}
        for (origin, _), (key, value) in zip(listing[::2], listing[1::2], strict=True):
            # A file that a sandbox could write must not choose which of the host's files we copy.
            if key in _FILES and self._grants.hostile(os.path.realpath(origin.partition(":")[2])):
                self._name(key, "does not apply inside: a sandbox could have set it")
            else:
                found[key] = value
        return found

    def _copy(self, key: str, path: str) -> None:
        found = paths.resolve(path)
        if not paths.status(found.path) or found.path == os.devnull:
            return
        text = paths.read(found.path, git.MOST_CONFIG)
        if self._grants.planted(found) or nearest(found.path, self._hidden):
            self._name(key, f"does not apply inside: {path} is hidden, or a link leads to it")
        elif len(text) == git.MOST_CONFIG:
            self._name(key, f"does not apply inside: {path} has 4 MiB or more")
        else:
            self.settings[key] = place = f"{git.SYSTEM_CONFIG}.{key.partition('.')[2]}"
            self.mounts.append(Mount("file", place, text=os.fsdecode(text)))

    def _name(self, key: str, why: str) -> None:
        self.notices.append(f"your git setting {key} {why}")
