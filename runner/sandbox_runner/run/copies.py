"""A run on a copy: where the copy is kept, and who gets its changes."""

from collections.abc import Callable, Iterator
from typing import BinaryIO

from sandbox_runner.errors import SandboxError
from sandbox_runner.run.outcome import Outcome
from sandbox_runner.workspace import kept, patch
from sandbox_runner.workspace.apply import apply
from sandbox_runner.workspace.record import Workspace
from sandbox_runner.workspace.tree import Tree


def release(workspace: Workspace, outcome: Outcome, say: Callable[[str], None]) -> None:
    if kept.release(workspace):
        outcome.workspace = workspace.path
        say(f"the changes that were not applied are {kept.where(workspace.path)}")


def settle(
    workspace: Workspace, out: BinaryIO | None, review: Callable[[Workspace], list[str]] | None
) -> Iterator[str]:
    """Give a copy's changes to whoever is to have them, and say what became of them."""
    if out:
        write = patch.write_patch if review else patch.turn_into_patch
        yield from write(workspace, out)
    if review:
        yield from review(workspace)
    elif not out:
        yield from apply(workspace)


def check_work_is_on_the_host(tree: Tree) -> None:
    if tree.cwd != tree.grants.workdir and not tree.grants.covers(tree.cwd):
        raise SandboxError(
            f"--patch-out and --review cannot see changes under {tree.cwd}, where the command "
            "would start: it is part of the image, whose layer ends with the run",
            "leave the flag out, and have the command save its own patch in a directory of "
            "filesystem.write, as with `git diff > DIR/out.patch`",
        )
