"""Run commands in a sealed sandbox whose only way out is the gateway.

with Sandbox("policy.yaml") as sandbox:
    print(sandbox.run(["python3", "-c", "print(6 * 7)"]).stdout)
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandbox_runner.api.aio import AsyncSandbox
    from sandbox_runner.api.blocking import Result
    from sandbox_runner.api.sandbox import Sandbox
    from sandbox_runner.errors import SandboxEnded, SandboxError
    from sandbox_runner.workspace.snapshot import Snapshot

__all__ = ["AsyncSandbox", "Result", "Sandbox", "SandboxEnded", "SandboxError", "Snapshot"]


def __getattr__(name: str) -> object:
    """Import on first use: every sandbox's init imports this package too."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "AsyncSandbox":  # Nothing else needs asyncio.
        from sandbox_runner.api.aio import AsyncSandbox  # noqa: PLC0415

        return AsyncSandbox
    from sandbox_runner.api.blocking import Result  # noqa: PLC0415
    from sandbox_runner.api.sandbox import Sandbox  # noqa: PLC0415
    from sandbox_runner.errors import SandboxEnded, SandboxError  # noqa: PLC0415
    from sandbox_runner.workspace.snapshot import Snapshot  # noqa: PLC0415

    exported = (Result, Sandbox, SandboxEnded, SandboxError, Snapshot)
    return next(each for each in exported if each.__name__ == name)
