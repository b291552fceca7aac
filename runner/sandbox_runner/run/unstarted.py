"""Why a command did not start."""

import os

from sandbox_gateway.link.wire import Message
from sandbox_runner.plan import exits
from sandbox_runner.run.outcome import CODES, Reason
from sandbox_runner.workspace.tree import Tree


def start_failure(answer: Message) -> Reason:
    return next(reason for reason, code in CODES.items() if code == exits.exit_code(answer))


def cannot_start(program: str, answer: Message, tree: Tree) -> str:
    why = os.strerror(answer["errno"])
    if answer["stage"] == "user":
        return (
            f"cannot run {program} as {answer['user']}: no such user in the sandbox's /etc/passwd"
        )
    if answer["stage"] == "cwd":
        return (
            f"cannot enter the working directory {tree.cwd}: {why}\n"
            "  fix: add it to filesystem.read or filesystem.write"
        )
    if exits.exit_code(answer) == exits.NOT_FOUND:
        return tree.explain_missing(program) or f"{program}: not found"
    return f"{program}: {why}"
