"""The `sandbox-gateway` sandbox for Inspect AI: one sealed sandbox for each sample."""

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterator
from typing import Any, Literal, overload

from inspect_ai.log import transcript
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)

from sandbox_runner import AsyncSandbox, SandboxEnded
from sandbox_runner.api.result import NotPermitted
from sandbox_runner.plan.heal import is_refusal


@sandboxenv(name="sandbox-gateway")
class GatewaySandbox(SandboxEnvironment):
    def __init__(self, sandbox: AsyncSandbox, stack: contextlib.AsyncExitStack) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self._sandbox, self._stack = sandbox, stack

    @classmethod
    def default_concurrency(cls) -> int:
        return 8 * len(os.sched_getaffinity(0))

    def default_polling_interval(self) -> float:
        return 0.2

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        if config is not None and not isinstance(config, str):
            raise TypeError("this sandbox's configuration is the path of a policy file")
        async with contextlib.AsyncExitStack() as stack:
            if config:
                # Samples share the policy's paths, so each writes to a copy of its own.
                folder = os.path.dirname(os.path.abspath(config))
                sandbox = AsyncSandbox(config, workdir=folder, copy_on_write=True)
            else:
                sandbox = AsyncSandbox(workdir=stack.enter_context(tempfile.TemporaryDirectory()))
            await stack.enter_async_context(sandbox)
            return {"default": cls(sandbox, stack.pop_all())}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            await environment.as_type(cls)._stack.aclose()

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        user = await self._other(user)
        limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        with _translated():
            done = await self._sandbox.run(
                cmd, stdin=input, cwd=cwd, env=env, user=user, timeout=timeout, max_output=limit
            )
        if refused := [event for event in done.events if is_refusal(event)]:
            transcript().info({"refused": list[Any](refused)}, source="sandbox-gateway")
        out, err = done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace")
        if done.timed_out:
            message = f"Command timed out after {timeout} seconds"
            raise SandboxTimeoutError(message, truncated_output=out + err, reason="command")
        if done.truncated:
            size = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR
            raise OutputLimitExceededError(size, out + err)
        if isinstance(done, NotPermitted):
            raise PermissionError(errno.EACCES, err.strip())
        return ExecResult(done.returncode == 0, done.returncode, out, err)

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        user = await self._other(user)
        with _translated():
            await self._sandbox.write_file(file, contents, user=user)

    @overload
    async def read_file(
        self, file: str, text: Literal[True] = True, *, user: str | None = None
    ) -> str: ...

    @overload
    async def read_file(
        self, file: str, text: Literal[False], *, user: str | None = None
    ) -> bytes: ...

    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        user = await self._other(user)
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        with _translated():
            data = await self._sandbox.read_file(file, max_bytes=limit, user=user)
        return data.decode() if text else data

    async def _other(self, user: str | None) -> str | None:
        """Without root a sandbox has one user, so naming another must fail, not be ignored."""
        if user is None or self._sandbox.policy.process.root:
            return user
        with _translated():
            own = await self._sandbox.run(["/bin/sh", "-c", "id -u; id -un"])
        if user not in own.stdout.decode(errors="replace").split():
            raise SandboxUserUnsupportedError(
                f"this sandbox has one user, and it is not {user!r}; "
                "write `user: root` under process, with an image"
            )
        return None


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except SandboxEnded as ended:
        raise SandboxUnavailableError(str(ended)) from ended
    except OSError as error:
        if error.errno == errno.EFBIG:
            size = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR
            raise OutputLimitExceededError(size, None) from None
        if error.errno == errno.EROFS:
            raise PermissionError(errno.EACCES, error.strerror, error.filename) from None
        raise
