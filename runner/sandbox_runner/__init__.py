"""Run commands in a sealed sandbox whose only way out is the gateway.

with Sandbox("policy.yaml") as box:
    print(box.run(["python3", "-c", "print(6 * 7)"]).stdout)
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandbox_runner.api.aio import AsyncSandbox
    from sandbox_runner.api.sandbox import Result, Sandbox
    from sandbox_runner.errors import SandboxEnded, SandboxError
    from sandbox_runner.workspace.snapshot import Snapshot

__all__ = ["AsyncSandbox", "Result", "Sandbox", "SandboxEnded", "SandboxError", "Snapshot"]

_MODULES = {
    "AsyncSandbox": "api.aio",
    "Result": "api.sandbox",
    "Sandbox": "api.sandbox",
    "SandboxEnded": "errors",
    "SandboxError": "errors",
    "Snapshot": "workspace.snapshot",
}


def __getattr__(name: str) -> object:
    """Import on first use: every sandbox's init imports this package too."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import importlib

    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
