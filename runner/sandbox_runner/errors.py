"""The error that stops a run."""

from sandbox_policy.errors import printable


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
