"""The error that stops a run."""

from sandbox_policy.errors import printable

ASK_DOCTOR = "run `sandbox-run --doctor`"


class SandboxError(Exception):
    """The sandbox could not be built, verified or kept. `sandbox-run` exits 125."""

    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__(cause, fix)
        self.cause, self.fix = cause, fix

    def __str__(self) -> str:
        lines = self.cause.splitlines()
        if self.fix:
            lines += f"  fix: {self.fix}".splitlines()
        return "\n".join(map(printable, lines))


class SandboxEnded(SandboxError):
    """The sandbox is gone. `reason` is quarantined, time-limit, stopped, failed or closed."""

    def __init__(self, reason: str, cause: str, evidence: str | None = None) -> None:
        super().__init__(cause)
        self.args = (reason, cause, evidence)
        self.reason, self.evidence = reason, evidence
