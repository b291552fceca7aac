"""`--review`: show the user what the run changed, then apply it or drop it."""

import collections
import contextlib
import itertools
import os
import stat
import sys
import termios
from collections.abc import Iterable, Iterator
from typing import TextIO

from sandbox_policy.errors import printable
from sandbox_policy.paths import ancestors
from sandbox_policy.protected import DEPENDENCIES
from sandbox_policy.sealed import MIB
from sandbox_runner.errors import SandboxError
from sandbox_runner.workspace import patch
from sandbox_runner.workspace.apply import apply
from sandbox_runner.workspace.changes import SKIPPED, Change, Changes
from sandbox_runner.workspace.record import Workspace

RISKY = "<- the host may run or trust this"
_ANSWERS = dict.fromkeys(("a", "apply", "y", "yes"), "apply")
_ANSWERS |= dict.fromkeys(("d", "drop", "n", "no"), "drop")
_OR_EACH = _ANSWERS | dict.fromkeys(("f", "file"), "each")
_BULK = 200  # More changes than this in a folder of packages would bury the rest.
_LARGEST = MIB  # And so would a larger file.
_COLOURS = {"+": 32, "-": 31, "@": 36, "d": 1}


def review(workspace: Workspace) -> list[str]:
    """Ask on the terminal, or else on stdin. Return sentences that say what became of it all."""
    with contextlib.closing(Changes(workspace)) as steps:
        if not any(_granted(workspace, steps)):
            return [f"the command changed nothing{' else' * bool(steps.notes)}", *apply(workspace)]
        answer, declined = None, set[str]()
        with contextlib.suppress(OSError):  # The terminal has been closed.
            show(workspace, steps, sys.stderr)
            first = _ask("apply these changes, drop them, or go file by file? [a/d/f] ", _OR_EACH)
            answer = _each(workspace, steps, declined) if first == "each" else first
    if answer is None:
        return ["no answer, so nothing was applied"]
    if answer == "drop":
        workspace.drop()
        return ["dropped the changes"]
    said = apply(workspace, lambda path: path not in declined)
    problems = [sentence for sentence in said if sentence not in steps.notes]  # They were shown.
    done = "applied the changes that you chose" if declined else "applied the changes"
    return [*problems, "applied the rest" if problems else done]


def show(workspace: Workspace, steps: Changes, out: TextIO) -> None:
    _print(itertools.chain(_lines(workspace, steps), steps.notes), out)


def _print(lines: Iterable[str], out: TextIO) -> None:
    colour = out.isatty() and not os.environ.get("NO_COLOR")
    for line in lines:
        text = "\t".join(map(printable, line.split("\t")))
        code = _COLOURS.get(line[:1]) if colour else None
        print(f"\033[{code}m{text}\033[m" if code else text, file=out)


def _each(workspace: Workspace, steps: Changes, declined: set[str]) -> str | None:
    """Ask about each file, and about each folder that is merely counted. Fill in `declined`."""
    granted, top = list(_granted(workspace, steps)), workspace.record.workdir
    bulk = _bulk(workspace, granted)
    parents = {os.path.dirname(step.path) for step in granted}
    parts: dict[str, list[Change]] = {}
    for step in granted:
        group = _group(workspace, step)
        if group in bulk or not _is_implied(step, parents):
            name = f"{group}/" if group in bulk else step.path.removeprefix(top + "/")
            parts.setdefault(name, []).append(step)
    needed: set[str] = set()
    for name, part in parts.items():
        _print(_lines(workspace, part), sys.stderr)
        answer = _ask(f"apply {printable(name)}? [y/n] ", _ANSWERS)
        if answer is None:
            return None
        if answer == "apply":
            needed.update(up for step in part for up in (step.path, *ancestors(step.path)))
        else:
            declined.update(step.path for step in part)
    declined.update(step.path for step in granted if step.path not in needed)
    return "apply"


def _granted(workspace: Workspace, steps: Iterable[Change]) -> Iterator[Change]:
    """Without the persistent home, which the host never uses."""
    return (s for s in steps if s.action not in SKIPPED and workspace.grants.covers(s.path))


def _group(workspace: Workspace, step: Change) -> str:
    """Where it may be merely counted. git's settings and hooks never are."""
    name = step.path.removeprefix(workspace.record.workdir + "/")
    folder = ".git" if patch.in_git(step.path) else _package_folder(name)
    return "" if not folder or workspace.is_risky(step.path) else folder


def _bulk(workspace: Workspace, steps: Iterable[Change]) -> dict[str, int]:
    counts = collections.Counter(_group(workspace, step) for step in steps)
    return {name: n for name, n in counts.items() if name == ".git" or (name and n > _BULK)}


def _is_implied(step: Change, parents: set[str]) -> bool:
    """Whether it is a directory that comes or goes with its files."""
    return stat.S_ISDIR(step.mode) and step.path in parents and step.action != "modify"


def _lines(workspace: Workspace, steps: Iterable[Change]) -> Iterator[str]:
    top = workspace.record.workdir

    def short(step: Change) -> str:
        return step.path.removeprefix(top + "/")

    def shown() -> Iterator[Change]:
        return (s for s in _granted(workspace, steps) if _group(workspace, s) not in bulk)

    bulk = _bulk(workspace, _granted(workspace, steps))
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
            if _is_implied(step, parents):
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


def _ask(question: str, answers: dict[str, str]) -> str | None:
    with contextlib.ExitStack() as stack:
        fd = 0
        with contextlib.suppress(OSError):
            fd = stack.enter_context(open("/dev/tty", "rb", buffering=0)).fileno()
        with contextlib.suppress(termios.error):
            termios.tcflush(fd, termios.TCIFLUSH)  # The command can make a terminal type replies.
        while True:
            print(question, end="", file=sys.stderr, flush=True)
            line = _read_line(fd)
            word = os.fsdecode(line).strip().lower()
            if not (line and os.isatty(fd)):
                print(file=sys.stderr)
                return answers.get(word)
            if word in answers:
                return answers[word]


def _read_line(fd: int) -> bytes:
    """And no more, as the next line of a pipe answers the next question."""
    with open(fd, "rb", buffering=0, closefd=False) as file:
        return file.readline(256)
