"""Run commands in a sealed sandbox whose only way out is the gateway.

with Sandbox("policy.yaml") as sandbox:
    print(sandbox.run(["python3", "-c", "print(6 * 7)"]).stdout)
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandbox_runner.api.aio import AsyncProcess, AsyncSandbox
    from sandbox_runner.api.process import Process
    from sandbox_runner.api.result import Result
    from sandbox_runner.api.sandbox import Sandbox
    from sandbox_runner.errors import SandboxEnded, SandboxError
    from sandbox_runner.workspace.snapshot import Snapshot

__all__ = [
    "AsyncProcess",
    "AsyncSandbox",
    "Process",
    "Result",
    "Sandbox",
    "SandboxEnded",
    "SandboxError",
    "Snapshot",
]


def __getattr__(name: str) -> object:
    """Import on first use: every sandbox's init imports this package too."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name.startswith("Async"):  # Nothing else needs asyncio.
        from sandbox_runner.api import aio  # noqa: PLC0415

        return getattr(aio, name)
    from sandbox_runner.api import sandbox  # noqa: PLC0415

    return getattr(sandbox, name)
