"""How a run ended: its exit status, and the record that `--result-json` writes."""

from __future__ import annotations

import errno
import json
import os
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from sandbox_runner.inside.wire import Message
    from sandbox_runner.workspace.tree import Tree

VERSION = 1
QUARANTINED, TIMED_OUT, FAILED, NOT_EXECUTABLE, NOT_FOUND = 123, 124, 125, 126, 127

Reason = Literal[
    "exited",
    "signalled",
    "verified",
    "quarantined",
    "time-limit",
    "failed",
    "not-executable",
    "not-found",
]
_CODES: dict[Reason, int] = {
    "verified": 0,
    "quarantined": QUARANTINED,
    "time-limit": TIMED_OUT,
    "failed": FAILED,
    "not-executable": NOT_EXECUTABLE,
    "not-found": NOT_FOUND,
}


class Outcome:
    """A command can exit 123 by itself, so only `reason` says what happened."""

    def __init__(self) -> None:
        self.reason: Reason = "failed"
        self.exit_code = FAILED
        self.status: int | None = None
        self.signal: int | None = None
        self.message: str | None = None
        self.sandbox: str | None = None
        self.policy: str | None = None
        self.refused = 0
        self.limits: list[str] = []
        self.rebuilds = 0
        self.gateway_lost = False
        self.evidence: str | None = None
        self.audit_log: str | None = None
        self.audit_hash: str | None = None
        self.seconds = 0.0

    def end(self, reason: Reason, message: str | None = None) -> None:
        self.reason, self.exit_code, self.message = reason, _CODES[reason], message

    def end_with(self, status: int) -> None:
        """`status` is negative for a signal."""
        self.message = None
        if status < 0:
            self.reason, self.signal, self.exit_code = "signalled", -status, 128 - status
        else:
            self.reason, self.status, self.exit_code = "exited", status, status

    def as_json(self) -> str:
        return json.dumps({"v": VERSION, **vars(self)}, indent=2) + "\n"


def start_failure(answer: Message) -> Reason:
    if answer["stage"] != "exec":
        return "failed"
    return "not-found" if answer["errno"] == errno.ENOENT else "not-executable"


def exit_code(answer: Message) -> int:
    """What a shell would make of init's answer."""
    if "errno" in answer:
        return _CODES[start_failure(answer)]
    status = int(answer["status"])
    return 128 - status if status < 0 else status


def cannot_start(program: str, answer: Message, tree: Tree) -> str:
    why = os.strerror(answer["errno"])
    if answer["stage"] == "cwd":
        return (
            f"cannot enter the working directory {tree.cwd}: {why}\n"
            "  fix: add it to filesystem.read or filesystem.write"
        )
    if start_failure(answer) == "not-found":
        return tree.explain_missing(program) or f"{program}: not found"
    return f"{program}: {why}"
