"""`Sandbox`, which is entered with `with` or with `async with`."""

from typing import TYPE_CHECKING

from sandbox_runner.api.blocking import BlockingSandbox
from sandbox_runner.api.process import Process
from sandbox_runner.api.result import Result
from sandbox_runner.errors import SandboxEnded, SandboxError
from sandbox_runner.workspace.snapshot import Snapshot

if TYPE_CHECKING:
    from sandbox_runner.api.aio import AsyncSandbox

__all__ = ["Process", "Result", "Sandbox", "SandboxEnded", "SandboxError", "Snapshot"]


class Sandbox(BlockingSandbox):
    """One sealed sandbox, and any number of commands in it. `async with` gives an AsyncSandbox."""

    async def __aenter__(self) -> "AsyncSandbox":
        from sandbox_runner.api.aio import AsyncSandbox  # noqa: PLC0415

        self._awaited = AsyncSandbox(self)
        return await self._awaited.__aenter__()

    async def __aexit__(self, *_: object) -> None:
        await self._awaited.__aexit__()
