"""`Sandbox` for asyncio. Each call runs on a thread of its own, so none waits behind another."""

import asyncio
import socket
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from typing import Any, Self, TypeVar

from sandbox_runner.api.blocking import (
    MAX_FILE,
    MAX_FOLDER,
    MAX_OUTPUT,
    BlockingSandbox,
    PolicySource,
    StrPath,
    Terminal,
    User,
    _as,
    _command,
)
from sandbox_runner.api.capture import Keep, Sink
from sandbox_runner.api.process import Process
from sandbox_runner.api.result import Result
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

    @property
    def ports(self) -> list[tuple[int, int]]:
        return self._sandbox.ports

    async def run(
        self,
        argv: Sequence[StrPath],
        *,
        stdin: bytes | str | None = None,
        cwd: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        user: User = None,
        timeout: float | None = None,
        max_output: int = MAX_OUTPUT,
        keep: Keep = "start",
        on_stdout: _Listener | None = None,
        on_stderr: _Listener | None = None,
    ) -> Result:
        """Listeners are called on the event loop. Cancelling kills the command."""
        fields = _command(argv, cwd, env) | _as(user)
        out, err = (Sink(max_output, _on_loop(each), keep) for each in (on_stdout, on_stderr))
        cancel, trigger = socket.socketpair()
        with cancel, trigger:
            return await in_thread(
                lambda: self._sandbox._run(fields, stdin, timeout, (out, err), cancel),
                on_cancel=trigger.close,
            )

    async def spawn(
        self,
        argv: Sequence[StrPath],
        *,
        terminal: Terminal = False,
        cwd: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        user: User = None,
        timeout: float | None = None,
        max_output: int = MAX_OUTPUT,
    ) -> "AsyncProcess":
        with ExitStack() as unclaimed:  # If this is cancelled, nobody else could kill it.

            def start() -> Process:
                process = self._sandbox.spawn(
                    argv,
                    terminal=terminal,
                    cwd=cwd,
                    env=env,
                    user=user,
                    timeout=timeout,
                    max_output=max_output,
                )
                unclaimed.callback(process.kill)
                return process

            process = await in_thread(start)
            unclaimed.pop_all()
        return AsyncProcess(process)

    async def read_file(
        self, path: StrPath, *, max_bytes: int = MAX_FILE, user: User = None
    ) -> bytes:
        return await in_thread(
            lambda: self._sandbox.read_file(path, max_bytes=max_bytes, user=user)
        )

    async def write_file(self, path: StrPath, data: bytes | str, *, user: User = None) -> None:
        await in_thread(lambda: self._sandbox.write_file(path, data, user=user))

    async def copy_in(self, source: StrPath, target: StrPath, *, user: User = None) -> list[str]:
        return await in_thread(lambda: self._sandbox.copy_in(source, target, user=user))

    async def copy_out(
        self, source: StrPath, target: StrPath, *, max_bytes: int = MAX_FOLDER, user: User = None
    ) -> list[str]:
        return await in_thread(
            lambda: self._sandbox.copy_out(source, target, max_bytes=max_bytes, user=user)
        )

    async def snapshot(self) -> Snapshot:
        return await in_thread(self._sandbox.snapshot)

    async def __aenter__(self) -> Self:
        try:
            await in_thread(self._sandbox.__enter__)
            self.policy = self._sandbox.policy
        except asyncio.CancelledError:
            await in_thread(self._sandbox.__exit__)
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await in_thread(self._sandbox.__exit__)


class AsyncProcess:
    """`Process`, awaited. Cancelling a call loses no output, and the command goes on."""

    def __init__(self, process: Process) -> None:
        self._process = process

    @property
    def running(self) -> bool:
        return self._process.running

    @property
    def truncated(self) -> bool:
        return self._process.truncated

    async def write(self, data: bytes | str) -> None:
        abandoned = threading.Event()
        await in_thread(lambda: self._process._write(data, abandoned), abandoned.set)

    async def close_stdin(self) -> None:
        abandoned = threading.Event()
        await in_thread(lambda: self._process._close_stdin(abandoned), abandoned.set)

    async def read(self, timeout: float | None = None, *, stderr: bool = False) -> bytes:
        while True:
            with suppress(TimeoutError):  # Also if another reader was quicker.
                return self._process.read(0, stderr=stderr)
            await self._until(lambda: bool(self._process._sinks[stderr].kept), timeout)

    async def resize(self, columns: int, rows: int) -> None:
        await in_thread(lambda: self._process.resize(columns, rows))

    async def signal(self, number: int) -> None:
        await in_thread(lambda: self._process.signal(number))

    async def kill(self) -> None:
        self._process.kill()

    async def wait(self, timeout: float | None = None) -> Result:
        await self._until(bool, timeout)
        return self._process.wait()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await in_thread(self._process.__exit__)

    async def _until(self, holds: Callable[[], bool], timeout: float | None) -> None:
        abandoned = threading.Event()

        def abandon() -> None:
            abandoned.set()
            self._process._wake()

        await in_thread(
            lambda: self._process._until(lambda: abandoned.is_set() or holds(), timeout), abandon
        )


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
