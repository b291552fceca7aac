"""How a run ended: its exit status, and the record that `--result-json` writes."""

import json
from typing import Literal

from sandbox_runner.plan import exits

VERSION = 1

Reason = Literal[
    "exited",
    "signalled",
    "verified",
    "quarantined",
    "time-limit",
    "stopped",
    "failed",
    "not-executable",
    "not-found",
]
CODES: dict[Reason, int] = {
    "verified": 0,
    "quarantined": exits.QUARANTINED,
    "time-limit": exits.TIMED_OUT,
    "stopped": exits.STOPPED,
    "failed": exits.FAILED,
    "not-executable": exits.NOT_EXECUTABLE,
    "not-found": exits.NOT_FOUND,
}


class Outcome:
    """A command can exit 123 by itself, so only `reason` says what happened."""

    def __init__(self) -> None:
        self.reason: Reason = "failed"
        self.exit_code = exits.FAILED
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
        self.workspace: str | None = None
        self.seconds = 0.0

    def end(self, reason: Reason, message: str | None = None) -> None:
        self.reason, self.exit_code, self.message = reason, CODES[reason], message

    def end_with(self, status: int) -> None:
        """`status` is negative for a signal."""
        self.message, self.exit_code = None, exits.exit_code({"status": status})
        if status < 0:
            self.reason, self.signal = "signalled", -status
        else:
            self.reason, self.status = "exited", status

    def as_json(self) -> str:
        return json.dumps({"v": VERSION, **vars(self)}, indent=2) + "\n"
