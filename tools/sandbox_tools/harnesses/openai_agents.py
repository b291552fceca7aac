"""A client for the OpenAI Agents SDK: `SandboxRunConfig(client=GatewayClient("policy.yaml"))`."""

import io
import shlex
import uuid
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Literal

from agents.sandbox import errors
from agents.sandbox.manifest import Manifest
from agents.sandbox.session import pty_types, tar_workspace
from agents.sandbox.session.base_sandbox_session import BaseSandboxSession
from agents.sandbox.session.pty_types import PtyExecUpdate
from agents.sandbox.session.sandbox_client import BaseSandboxClient
from agents.sandbox.session.sandbox_session import SandboxSession
from agents.sandbox.session.sandbox_session_state import SandboxSessionState
from agents.sandbox.snapshot import SnapshotBase, SnapshotSpec, resolve_snapshot
from agents.sandbox.types import ExecResult, User

from sandbox_policy import Policy
from sandbox_runner import AsyncProcess, AsyncSandbox, SandboxError
from sandbox_tools.harnesses.policies import (
    Data,
    PolicyPath,
    like_a_container,
    section,
    task_policy,
)

_MAX_BYTES = 1 << 30  # Of a file, a command's output or the workspace's archive.
_SCRATCH_ROOT = "/tmp/workspace"  # Without an image, nothing can be made in `/`.
_START_SECONDS, _WRITE_SECONDS = 10, 0.25  # How long the SDK's own clients wait for output.


class State(SandboxSessionState):
    """It holds no policy, so a stored run cannot choose its own."""

    type: Literal["sandbox_gateway"] = "sandbox_gateway"


class GatewayClient(BaseSandboxClient[None]):
    """Each session is a sandbox that writes to a throwaway copy."""

    backend_id = "sandbox_gateway"
    supports_default_options = True

    def __init__(
        self, policy: PolicyPath = None, *, image: str | None = None, gateway: str | None = None
    ) -> None:
        if image:
            self._policy = task_policy(policy, like_a_container(image))
        else:
            self._policy = task_policy(policy) if policy else task_policy(None, _show_the_system)
        self._gateway = gateway

    async def create(
        self,
        *,
        snapshot: SnapshotSpec | SnapshotBase | None = None,
        manifest: Manifest | None = None,
        options: None = None,
    ) -> SandboxSession:
        if options is not None:
            raise SandboxError("this client takes no options", "state them in its policy")
        manifest, files = manifest or Manifest(), self._policy.filesystem
        if manifest.root == Manifest().root and not (files.image or files.rootfs):
            manifest = manifest.model_copy(update={"root": _SCRATCH_ROOT})
        name = uuid.uuid4()
        stored = resolve_snapshot(snapshot, str(name))
        return await self.resume(State(session_id=name, manifest=manifest, snapshot=stored))

    async def resume(self, state: SandboxSessionState) -> SandboxSession:
        """A sandbox ends with its process, so this makes another from the state's snapshot."""
        if not isinstance(state, State):
            raise TypeError(f"this client cannot resume a session of {state.type}")
        state.assert_path_grants_rebound()
        _refuse_mounts(state.manifest)
        state.workspace_root_ready = False
        return self._wrap_session(_Session(state, self._policy, self._gateway))

    async def delete(self, session: SandboxSession) -> SandboxSession:
        await session.shutdown()
        return session

    def deserialize_session_state(self, payload: dict[str, object]) -> SandboxSessionState:
        return self._deserialize_session_state_payload(payload, State)


class _Session(BaseSandboxSession):
    def __init__(self, state: State, policy: Policy, gateway: str | None) -> None:
        self.state, self._policy, self._gateway = state, policy, gateway
        self._stack = AsyncExitStack()
        self._open: AsyncSandbox | None = None
        self._env: dict[str, str] = {}
        self._processes: dict[int, tuple[AsyncProcess, bool]] = {}  # And whether it has a terminal.

    @property
    def _sandbox(self) -> AsyncSandbox:
        if not self._open:
            raise SandboxError("the session is not running", "start it first")
        return self._open

    async def running(self) -> bool:
        return self._open is not None

    async def _ensure_backend_started(self) -> None:
        _refuse_mounts(self.state.manifest)
        if not self._open:
            sandbox = AsyncSandbox(self._policy, gateway=self._gateway, copy_on_write=True)
            self._open = await self._stack.enter_async_context(sandbox)

    async def _prepare_backend_workspace(self) -> None:
        self._env = await self.state.manifest.environment.resolve()
        root = self.state.manifest.root
        if (done := await self._sandbox.run(["mkdir", "-p", "--", root], cwd="/")).returncode:
            said = done.stderr.decode(errors="replace")
            raise errors.WorkspaceStartError(path=Path(root), message=said)

    async def _after_start_failed(self) -> None:
        await self._shutdown_backend()

    async def _shutdown_backend(self) -> None:
        self._open = None
        await self._stack.aclose()

    async def exec(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: str | User | None = None,
    ) -> ExecResult:
        """The SDK would reach another user through sudo, which few images have."""
        argv = self._prepare_exec_command(*command, shell=shell, user=None)
        return await self._run(argv, timeout, _name(user))

    async def _exec_internal(
        self, *command: str | Path, timeout: float | None = None
    ) -> ExecResult:
        return await self._run([str(word) for word in command], timeout)

    async def _run(
        self,
        argv: list[str],
        timeout: float | None = None,
        user: str | None = None,
        stdin: bytes | None = None,
    ) -> ExecResult:
        done = await self._sandbox.run(
            argv,
            stdin=stdin,
            cwd=self.state.manifest.root,
            env=self._env,
            timeout=timeout,
            user=user,
            max_output=_MAX_BYTES,
        )
        if done.timed_out:
            raise errors.ExecTimeoutError(command=argv, timeout_s=timeout)
        if done.truncated:
            raise errors.ExecTransportError(command=argv, message="its output passed 1 GiB")
        return ExecResult(stdout=done.stdout, stderr=done.stderr, exit_code=done.returncode)

    async def _validate_path_access(self, path: Path | str, *, for_write: bool = False) -> Path:
        return await self._validate_remote_path_access(path, for_write=for_write)

    async def read(self, path: Path, *, user: str | User | None = None) -> io.IOBase:
        path = await self._validate_path_access(path)
        try:
            data = await self._sandbox.read_file(path, max_bytes=_MAX_BYTES, user=_name(user))
        except FileNotFoundError as error:
            raise errors.WorkspaceReadNotFoundError(path=path, cause=error) from error
        except OSError as error:
            raise errors.WorkspaceArchiveReadError(path=path, cause=error) from error
        return io.BytesIO(data)

    async def write(self, path: Path, data: io.IOBase, *, user: str | User | None = None) -> None:
        path = await self._validate_path_access(path, for_write=True)
        try:
            await self._sandbox.write_file(path, data.read(), user=_name(user))
        except OSError as error:
            raise errors.WorkspaceArchiveWriteError(path=path, cause=error) from error

    async def persist_workspace(self) -> io.IOBase:
        skipped = shlex.split(" ".join(tar_workspace.workspace_tar_exclude_args(self)))
        done = await self._run(argv := ["tar", *skipped, "-cf", "-", "."])
        if not done.ok():
            raise errors.ExecNonZeroError(done, command=argv)
        return io.BytesIO(done.stdout)

    async def hydrate_workspace(self, data: io.IOBase) -> None:
        """The archive is unpacked inside, with a command's rights."""
        done = await self._run(argv := ["tar", "-xf", "-"], stdin=data.read())
        if not done.ok():
            raise errors.ExecNonZeroError(done, command=argv)

    def supports_pty(self) -> bool:
        return True

    async def pty_exec_start(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: str | User | None = None,
        tty: bool = False,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> PtyExecUpdate:
        if len(self._processes) >= pty_types.PTY_PROCESSES_MAX:
            await self._processes.pop(next(iter(self._processes)))[0].kill()
        argv = self._prepare_exec_command(*command, shell=shell, user=None)
        process = await self._sandbox.spawn(
            argv if tty else ["sh", "-c", 'exec "$@" 2>&1 </dev/null', "sh", *argv],
            terminal=tty,
            cwd=self.state.manifest.root,
            env=self._env,
            timeout=timeout,
            user=_name(user),
        )
        number = pty_types.allocate_pty_process_id(set(self._processes))
        self._processes[number] = process, tty
        seconds = _START_SECONDS if yield_time_s is None else yield_time_s
        wait = pty_types.clamp_pty_yield_time_ms(int(seconds * 1000))
        return await self._update(number, process, wait, max_output_tokens)

    async def pty_write_stdin(
        self,
        *,
        session_id: int,
        chars: str,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> PtyExecUpdate:
        process, tty = self._resolve_pty_session_entry(
            pty_processes=self._processes, session_id=session_id
        )
        if chars and not tty:  # The SDK's tool knows this error by its words.
            raise RuntimeError("stdin is not available for this process")
        with suppress(BrokenPipeError):  # It has ended, as the update will say.
            await process.write(chars)
        seconds = _WRITE_SECONDS if yield_time_s is None else yield_time_s
        wait = pty_types.resolve_pty_write_yield_time_ms(
            yield_time_ms=int(seconds * 1000), input_empty=not chars
        )
        return await self._update(session_id, process, wait, max_output_tokens)

    async def pty_terminate_all(self) -> None:
        while self._processes:
            await self._processes.popitem()[1][0].__aexit__()

    async def _update(
        self, number: int, process: AsyncProcess, milliseconds: int, max_tokens: int | None
    ) -> PtyExecUpdate:
        code, output = None, b""
        with suppress(TimeoutError):
            code = (await process.wait(milliseconds / 1000)).returncode
            self._processes.pop(number, None)
        with suppress(TimeoutError):
            output = await process.read(0)
        text, tokens = pty_types.truncate_text_by_tokens(
            output.decode(errors="replace"), max_tokens
        )
        return PtyExecUpdate(number if code is None else None, text.encode(), code, tokens)


def _show_the_system(data: Data) -> None:
    section(data, "filesystem")["read"] = ["/usr"]


def _refuse_mounts(manifest: Manifest) -> None:
    if manifest.mount_targets():
        raise SandboxError(
            "a sandbox cannot hold a manifest's storage mounts",
            "mount the storage on the host, and grant its folder in the policy",
        )
    if any(grant.host_path for grant in manifest.extra_path_grants):
        raise SandboxError("a manifest cannot grant a host_path", "grant it in the policy")


def _name(user: str | User | None) -> str | None:
    return user.name if isinstance(user, User) else user
