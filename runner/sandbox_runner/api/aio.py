"""`Sandbox` for asyncio. Each call runs on a thread of its own, so none waits behind another."""

import asyncio
import socket
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Self, TypeVar

from sandbox_runner.api.blocking import (
    MAX_FILE,
    MAX_OUTPUT,
    BlockingSandbox,
    PolicySource,
    Result,
    StrPath,
)
from sandbox_runner.api.capture import Sink
from sandbox_runner.workspace.snapshot import Snapshot

_T = TypeVar("_T")
_Listener = Callable[[bytes], object]


class AsyncSandbox:
    """The same methods, awaited. It takes `Sandbox`'s arguments, or a `Sandbox`."""

    def __init__(self, policy: PolicySource | BlockingSandbox = None, **options: Any) -> None:
        if not isinstance(policy, BlockingSandbox):
            policy = BlockingSandbox(policy, **options)
        elif options:
            raise TypeError(f"a Sandbox has its own {', '.join(options)}; set it there")
        self._sandbox, self.policy = policy, policy.policy

    @property
    def audit_hash(self) -> str:
        return self._sandbox.audit_hash

    @property
    def id(self) -> str:
        return self._sandbox.id

    @property
    def workdir(self) -> str:
        return self._sandbox.workdir

    async def run(
        self,
        argv: Sequence[StrPath],
        *,
        stdin: bytes | str | None = None,
        cwd: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        max_output: int = MAX_OUTPUT,
        on_stdout: _Listener | None = None,
        on_stderr: _Listener | None = None,
    ) -> Result:
        """Listeners are called on the event loop. Cancelling kills the command."""
        sinks = Sink(max_output, _on_loop(on_stdout)), Sink(max_output, _on_loop(on_stderr))
        cancel, trigger = socket.socketpair()
        with cancel, trigger:
            return await in_thread(
                lambda: self._sandbox._run(argv, stdin, cwd, env, timeout, sinks, cancel),
                on_cancel=trigger.close,
            )

    async def read_file(self, path: StrPath, *, max_bytes: int = MAX_FILE) -> bytes:
        return await in_thread(lambda: self._sandbox.read_file(path, max_bytes=max_bytes))

    async def write_file(self, path: StrPath, data: bytes | str) -> None:
        await in_thread(lambda: self._sandbox.write_file(path, data))

    async def snapshot(self) -> Snapshot:
        return await in_thread(self._sandbox.snapshot)

    async def __aenter__(self) -> Self:
        try:
            await in_thread(self._sandbox.__enter__)
        except asyncio.CancelledError:
            await in_thread(self._sandbox.__exit__)
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await in_thread(self._sandbox.__exit__)


async def in_thread(work: Callable[[], _T], on_cancel: Callable[[], object] = bool) -> _T:
    """If cancelled, this calls `on_cancel` and still waits, so that no work is left running."""
    outcome: Future[_T] = Future()
    threading.Thread(target=_fulfil, args=(outcome, work), daemon=True).start()
    waiter = asyncio.wrap_future(outcome)
    try:
        await asyncio.wait([waiter])
    except asyncio.CancelledError:
        on_cancel()
        while not waiter.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([waiter])
        waiter.exception()  # Taken, so that asyncio does not report it as lost.
        raise
    return waiter.result()


def _fulfil(outcome: Future[_T], work: Callable[[], _T]) -> None:
    try:
        outcome.set_result(work())
    except BaseException as error:
        outcome.set_exception(error)


def _on_loop(listener: _Listener | None) -> _Listener | None:
    if listener is None:
        return None
    loop = asyncio.get_running_loop()

    def call(data: bytes) -> None:
        # Waiting slows the command down, where a queue would grow without bound.
        outcome: Future[object] = Future()
        loop.call_soon_threadsafe(_fulfil, outcome, lambda: listener(data))
        outcome.result()

    return call
