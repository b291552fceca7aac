"""`--review`: show the user what the run changed, then apply it or drop it."""

import collections
import contextlib
import os
import stat
import sys
import termios
from collections.abc import Iterator
from typing import TextIO

from sandbox_policy.errors import printable
from sandbox_policy.protected import DEPENDENCIES
from sandbox_policy.sealed import MIB
from sandbox_runner.errors import SandboxError
from sandbox_runner.workspace import patch
from sandbox_runner.workspace.apply import apply
from sandbox_runner.workspace.changes import SKIPPED, Change, Changes
from sandbox_runner.workspace.record import Workspace

RISKY = "<- the host may run or trust this"
_ANSWERS = dict.fromkeys(("a", "apply", "y", "yes"), True)
_ANSWERS |= dict.fromkeys(("d", "drop", "n", "no"), False)
_BULK = 200  # More changes than this in a folder of packages would bury the rest.
_LARGEST = MIB  # And so would a larger file.
_COLOURS = {"+": 32, "-": 31, "@": 36, "d": 1}


def review(workspace: Workspace) -> list[str]:
    """Ask on the terminal, or else on stdin. Return sentences that say what became of it all."""
    with contextlib.closing(Changes(workspace)) as steps:
        if not any(_granted(workspace, steps)):
            return ["the command changed nothing", *apply(workspace)]
        answer = None
        with contextlib.suppress(OSError):  # The terminal has been closed.
            show(workspace, steps, sys.stderr)
            answer = _ask()
    if answer is None:
        return ["no answer, so nothing was applied"]
    if not answer:
        workspace.drop()
        return ["dropped the changes"]
    problems = apply(workspace)
    return [*problems, "applied the rest" if problems else "applied the changes"]


def show(workspace: Workspace, steps: Changes, out: TextIO) -> None:
    colour = out.isatty() and not os.environ.get("NO_COLOR")
    for line in _lines(workspace, steps):
        text = "\t".join(map(printable, line.split("\t")))
        code = _COLOURS.get(line[:1]) if colour else None
        print(f"\033[{code}m{text}\033[m" if code else text, file=out)


def _granted(workspace: Workspace, steps: Changes) -> Iterator[Change]:
    """Without the persistent home, which the host never uses."""
    return (s for s in steps if s.action not in SKIPPED and workspace.grants.covers(s.path))


def _lines(workspace: Workspace, steps: Changes) -> Iterator[str]:
    top = workspace.record.workdir

    def group(step: Change) -> str:
        """Where it may be merely counted. git's settings and hooks never are."""
        folder = ".git" if patch.in_git(step.path) else _package_folder(short(step))
        return "" if not folder or workspace.is_risky(step.path) else folder

    def short(step: Change) -> str:
        return step.path.removeprefix(top + "/")

    def shown() -> Iterator[Change]:
        return (step for step in _granted(workspace, steps) if group(step) not in bulk)

    counts = collections.Counter(map(group, _granted(workspace, steps)))
    bulk = {name: n for name, n in counts.items() if name == ".git" or (name and n > _BULK)}
    files = (s for s in shown() if not stat.S_ISDIR(s.mode) and patch.size(s) <= _LARGEST)
    try:
        for text in patch.differences(files, top, binary=False):
            yield from text.decode(errors="backslashreplace").removesuffix("\n").split("\n")
    except (OSError, SandboxError) as error:
        yield f"no diff can be shown: {error}"
    # The list comes last, and the warnings last in it, so that no long diff scrolls them away.
    yield ""
    parents = {os.path.dirname(step.path) for step in _granted(workspace, steps)}
    for risky in (False, True):
        for step in (step for step in shown() if workspace.is_risky(step.path) == risky):
            is_directory = stat.S_ISDIR(step.mode)
            if is_directory and step.path in parents and step.action != "modify":
                continue
            note = f"  {RISKY}" * risky
            if not is_directory and (size := patch.size(step)) > _LARGEST:
                note += f"  ({size / MIB:,.1f} MiB, too large to show)"
            yield f"  {step.action:6}  {short(step)}{'/' * is_directory}{note}"
    in_git = bulk.pop(".git", 0)
    for folder, count in bulk.items():
        yield f"  and {count} changes under {folder}/, not shown, which the host may run"
    if in_git:
        yield f"  and {in_git} changes to git's own data: commits, branches or the index"


def _package_folder(path: str) -> str:
    parts = path.split("/")
    return next(("/".join(parts[: i + 1]) for i, p in enumerate(parts) if p in DEPENDENCIES), "")


def _ask() -> bool | None:
    with contextlib.ExitStack() as stack:
        fd = 0
        with contextlib.suppress(OSError):
            fd = stack.enter_context(open("/dev/tty", "rb", buffering=0)).fileno()
        with contextlib.suppress(termios.error):
            termios.tcflush(fd, termios.TCIFLUSH)  # The command can make a terminal type replies.
        while True:
            print("apply these changes, or drop them? [a/d] ", end="", file=sys.stderr, flush=True)
            line = os.read(fd, 256)
            word = os.fsdecode(line).strip().lower()
            if not (line and os.isatty(fd)):
                print(file=sys.stderr)
                return _ANSWERS.get(word)
            if word in _ANSWERS:
                return _ANSWERS[word]
