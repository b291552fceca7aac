"""Which changes to a repository's settings may reach the host. No I/O.

A setting is harmless if it can neither start a program, nor name a file, nor change what the user
commits, nor send what the user fetches or pushes to another place. All that is not listed is not.
"""

import re

Table = dict[str, list[str]]  # A key that is not set has no values.

SKIPPED = "skipdefaultupdate"  # On a new remote, so that an editor's `fetch --all` dials nothing.

_NAME = r"\w[\w./+@#=-]{0,200}"
_BOOL = "true|false"
_HOST = r"[a-z0-9][a-z0-9.-]{0,100}"
# No `ext::` or other helper, no local path, no password, and nothing that reads as an option.
_URL = rf"((https://|ssh://(\w+@)?){_HOST}(:\d+)?/|\w+@{_HOST}:)[\w~][\w./~+-]{{0,200}}"
_VALUES = {
    "branch.*.merge": rf"refs/(heads|pull)/{_NAME}",
    "branch.*.rebase": f"{_BOOL}|merges",
    "branch.*.remote": _NAME + r"|\.",
    "branch.*.pushremote": _NAME,
    "branch.*.description": r"[\w\n .,:;'()/#-]{0,2000}",
    "branch.*.vscode-merge-base": _NAME,
    "branch.*.gh-merge-base": _NAME,
    "remote.*.url": _URL,
    "remote.*.fetch": r"\+?refs/heads/([\w./-]+|\*):refs/remotes/NAME/(\*|\w[\w./-]*)",
    "remote.*.prune": _BOOL,
    "remote.*.tagopt": "--no-tags",
    "remote.*.gh-resolved": "base",
    "submodule.*.url": _URL,
    "submodule.*.active": _BOOL,
    "submodule.*.update": "checkout|rebase|merge|none",
    "lfs.repositoryformatversion": "0",
    "lfs.*.access": "basic",
    "pull.rebase": f"{_BOOL}|merges",
    "pull.ff": f"{_BOOL}|only",
    "push.autosetupremote": _BOOL,
    "fetch.prune": _BOOL,
    "rebase.autostash": _BOOL,
    "merge.conflictstyle": "merge|diff3|zdiff3",
}


def harmless(changes: Table, first: Table, now: Table) -> Table:
    """Those of `changes` that may be made to `now`. `first` are the settings that are the user's.

    The changes to one branch, remote or submodule pass together, or not at all.
    """
    refused = {_group(key) for key, values in changes.items() if not _allows(key, values, first)}
    # git takes the name of a remote with no URL for a path, which the command may have made.
    after = now | changes
    for key, values in after.items():
        if values and key.startswith("remote.") and split(key)[2] != SKIPPED:
            refused.update([] if after.get(f"{_group(key)}.url") else [_group(key)])
    return {key: values for key, values in changes.items() if _group(key) not in refused}


def split(key: str) -> tuple[str, str, str]:
    """The section, the subsection (which may be empty, or hold dots) and the name."""
    section, _, rest = key.partition(".")
    subsection, _, name = rest.rpartition(".")
    return section, subsection, name


def _group(key: str) -> str:
    return key.rpartition(".")[0] if split(key)[1] else key


def _allows(key: str, values: list[str], first: Table) -> bool:
    section, subsection, name = split(key)
    pattern = _VALUES.get(f"{section}.*.{name}" if key.count(".") > 1 else key)
    if pattern is None or len(values) > (20 if name == "fetch" else 1):
        return False
    if key.count(".") > 1:
        shape = _URL if section == "lfs" else _NAME
        if not re.fullmatch(shape, subsection, re.ASCII) or ".." in subsection:
            return False
    pattern = pattern.replace("NAME", re.escape(subsection))
    if not all(re.fullmatch(pattern, value, re.ASCII) for value in values):
        return False
    remotes = {split(k)[1] for k in first if k.startswith("remote.") and k.endswith(".url")}
    if name == "url":
        # git falls back on `origin`, and takes a name that is no remote's for a path.
        named = section == "remote" and any(
            subsection in it
            for k, it in first.items()
            if split(k)[2] in ("remote", "pushremote", "pushdefault")
        )
        return key not in first and not named and not (key == "remote.origin.url" and remotes)
    if name in ("remote", "pushremote"):
        # One that an earlier run added must not become where the user pushes and pulls.
        own = {it for it in remotes if not first.get(f"remote.{it}.{SKIPPED}")}
        return set(values) <= {".", *own} or values == first.get(key)
    return True
