"""At exit: disarm a rebase, cherry-pick or `am` that would run a program when the user goes on.

git keeps the rest of such a job in files that the command can write. Without the file, `--abort`
still works.
"""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress

from sandbox_runner.host import git, paths, reserved

_WHY = "could have the host's git run a program or write elsewhere on `--continue`"
_STEP = re.compile(
    rb"\s*(#.*|(p|pick|revert|r|reword|e|edit|s|squash|f|fixup|d|drop|b|break|noop"
    rb"|l|label|t|reset|m|merge|u|update-ref)(\s.*)?)?"
)
_STRATEGY = rb"(ort|recursive|resolve|octopus|ours|subtree)"  # Any other names a program.
_OPTION = rb"\s*(\[options\]|strategy = %b|(?!(?i:strategy)(?!-))[\w-]+ = .*)?" % _STRATEGY
# For each job's files, what a harmless line looks like.
_LINES = {
    "rebase-merge": {"git-rebase-todo": _STEP, "strategy": re.compile(_STRATEGY + b"?")},
    "sequencer": {"todo": _STEP, "opts": re.compile(_OPTION)},
    "rebase-apply": {
        "apply-opt": re.compile(rb"( '(-q|-[pC]\d+|--whitespace=[\w-]+|--ignore-[\w-]+)')*")
    },
}


def disarm(directory: str, since: int) -> Iterator[str]:
    """In git's `directory` and those of its worktrees, which may be new."""
    places = [directory]
    with suppress(OSError):
        places += [entry.path for entry in os.scandir(f"{directory}/worktrees")]
    for place in places:
        for job, files in _LINES.items():
            if not (folder := paths.status(path := f"{place}/{job}")):
                continue
            if not (stat.S_ISDIR(folder.st_mode) and os.access(path, os.X_OK)):
                yield f"{path} {_WHY}, {reserved.rename(place, job)}"
                continue
            for name, line in files.items():
                found = paths.status(file := f"{path}/{name}")
                if found and max(found.st_ctime_ns, folder.st_ctime_ns) >= since:
                    if not _is_harmless(file, found, line):
                        yield f"{file} {_WHY}, {reserved.rename(path, name)}"


def _is_harmless(path: str, found: os.stat_result, line: re.Pattern[bytes]) -> bool:
    text = paths.read(path, git.MOST_CONFIG)
    whole = stat.S_ISREG(found.st_mode) and len(text) == found.st_size
    return whole and all(map(line.fullmatch, text.split(b"\n")))
