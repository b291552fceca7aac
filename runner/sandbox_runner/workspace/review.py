"""`--review`: show the user what the run changed, then apply it or drop it."""

import collections
import contextlib
import os
import stat
import sys
import termios
from collections.abc import Iterator

from sandbox_policy.errors import printable
from sandbox_policy.protected import DEPENDENCIES, is_protected
from sandbox_runner.errors import SandboxError
from sandbox_runner.workspace import patch
from sandbox_runner.workspace.apply import apply, keep
from sandbox_runner.workspace.changes import Change, changes_of
from sandbox_runner.workspace.tree import Tree

_ANSWERS = dict.fromkeys(("a", "apply", "y", "yes"), True)
_ANSWERS |= dict.fromkeys(("d", "drop", "n", "no"), False)
_BULK = 200  # More changes than this in a folder of packages would bury the rest.
_COLOURS = {"+": 32, "-": 31, "@": 36, "d": 1}


def review(tree: Tree) -> list[str]:
    """Ask on the terminal, or else on stdin. Return sentences that say what became of it all."""
    steps = [step for step in changes_of(tree).steps if tree.grants.covers(step.path)]
    if not steps:
        return ["the command changed nothing", *apply(tree)]
    colour = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
    for line in _lines(steps, tree.grants.workdir):
        text = "\t".join(map(printable, line.split("\t")))
        code = _COLOURS.get(line[:1]) if colour else None
        print(f"\033[{code}m{text}\033[m" if code else text, file=sys.stderr)
    answer = _ask()
    if answer:
        problems = apply(tree)
        return [*problems, "applied the rest" if problems else "applied the changes"]
    if answer is None and (place := keep(steps)):
        return [f"no answer, so nothing was applied; the new files are kept under {place}"]
    return ["dropped the changes"]


def _lines(steps: list[Change], top: str) -> Iterator[str]:
    def short(step: Change) -> str:
        return step.path.removeprefix(top + "/")

    def risky(step: Change) -> bool:
        return is_protected(step.path, top) or step.path.endswith("/.git")

    # git's objects and refs are only counted, but its settings and hooks are shown.
    shown = [step for step in steps if not patch.in_git(step.path) or risky(step)]
    in_git = len(steps) - len(shown)
    counts = collections.Counter(_package_folder(short(step)) for step in shown)
    bulk = {folder: count for folder, count in counts.items() if folder and count > _BULK}
    shown = [step for step in shown if risky(step) or _package_folder(short(step)) not in bulk]
    files = [step for step in shown if not stat.S_ISDIR(step.mode)]
    try:
        text = patch.difference([s for s in files if not patch.too_large(s)], top, binary=False)
        yield from text.decode(errors="backslashreplace").split("\n")
    except (OSError, SandboxError) as error:
        yield f"no diff can be shown: {error}"
    # The list comes last, and the warnings last in it, so that no long diff scrolls them away.
    parents = {os.path.dirname(step.path) for step in steps}
    parents -= {step.path for step in steps if step.action == "modify"}
    for step in sorted((step for step in shown if step.path not in parents), key=risky):
        note = "  <- the host may run or trust this" if risky(step) else ""
        note += "  (too large to show)" if patch.too_large(step) else ""
        yield f"  {step.action:6}  {short(step)}{'/' * stat.S_ISDIR(step.mode)}{note}"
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
            try:
                line = os.read(fd, 256)
            except (KeyboardInterrupt, OSError):
                line = b""
            word = os.fsdecode(line).strip().lower()
            if not (line and os.isatty(fd)):
                print(file=sys.stderr)
                return _ANSWERS.get(word)
            if word in _ANSWERS:
                return _ANSWERS[word]
