"""An environment for Harbor: `--env sandbox_tools.harnesses.harbor:GatewayEnvironment`."""

import asyncio
import os
from collections import defaultdict
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import (
    EnvironmentCapabilities,
    EnvironmentResourceCapabilities,
)
from harbor.environments.definition import (
    COMPOSE_FILE_NAME,
    require_agent_environment_definition,
    should_use_prebuilt_docker_image,
)
from harbor.environments.options import EnvironmentOptions
from harbor.models.task.config import NetworkMode
from harbor.models.trial.config import ResourceMode

from sandbox_policy import Policy
from sandbox_runner import AsyncSandbox, SandboxError
from sandbox_tools.harnesses import buildah
from sandbox_tools.harnesses.policies import (
    Data,
    like_a_container,
    section,
    task_policy,
    without_keys,
)

AUDIT_LOG = "sandbox-gateway.jsonl"  # In the trial's folder.
_WAYS_OUT = {"network": ("rules", "tunnels", "credentials"), "inference": ("backends",)}
_KEEP_ALIVE = ["sh", "-c", "sleep infinity"]  # What Harbor's Docker gives an entry point.

# The trials of one task start together, and its image is built once.
_building: defaultdict[str | Path, asyncio.Lock] = defaultdict(asyncio.Lock)
_images: dict[str | Path, buildah.Image] = {}


class Options(EnvironmentOptions):
    policy: Path | None = None
    gateway: str | None = None


class GatewayEnvironment(BaseEnvironment):
    options_model = Options
    options: Options

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._stack = AsyncExitStack()
        self._started: AsyncSandbox | None = None

    @property
    def _sandbox(self) -> AsyncSandbox:
        if self._started is None:  # Harbor asks for a trial's logs even after a failed start.
            raise SandboxError(f"the sandbox of {self.environment_name} did not start")
        return self._started

    @staticmethod
    def type() -> str:
        return "sandbox-gateway"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        """Harbor refuses by name a task that needs any other."""
        return EnvironmentCapabilities(
            disable_internet=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(
            cpu_limit=True, memory_limit=True, fractional_cpus=True
        )

    def _validate_definition(self) -> None:
        if (self.environment_dir / COMPOSE_FILE_NAME).exists():
            raise SandboxError(
                f"{self.environment_name} has a {COMPOSE_FILE_NAME}; a sandbox is one container",
                "start its services from the Dockerfile's ENTRYPOINT, or leave the task out",
            )
        if self._host_mounts:
            raise SandboxError(
                "this environment takes no --mounts", "grant the paths in the policy"
            )
        require_agent_environment_definition(
            self.environment_dir, docker_image=self.task_env_config.docker_image
        )

    async def start(self, force_build: bool) -> None:
        self._image = await self._built(force_build)
        policy = await asyncio.to_thread(self._policy)
        if self.network_policy.network_mode == NetworkMode.PUBLIC and not self.options.policy:
            self.logger.warning(
                f"{self.environment_name} may use any network, and gets none: "
                "allow hosts in a policy, and pass `--ek policy=FILE`"
            )
        log = self.trial_paths.trial_dir / AUDIT_LOG
        sandbox = AsyncSandbox(
            policy, gateway=self.options.gateway, audit_log=log, copy_on_write=True
        )
        self._started = await self._stack.enter_async_context(sandbox)
        if workdir := self.task_env_config.workdir:
            await sandbox.run(["mkdir", "-p", "--", workdir])
        await self.ensure_dirs(self._mount_targets(writable_only=True))
        await self._upload_environment_dir_after_start()
        if entrypoint := self._image.entrypoint:
            env = without_keys(self._startup_env(), self._unrestricted)
            await sandbox.spawn([*entrypoint, *_KEEP_ALIVE], env=env, user=self._user(None))

    async def stop(self, delete: bool) -> None:
        if not delete:
            self.logger.warning("a sandbox cannot be kept after its trial, so it is deleted")
        await self._stack.aclose()

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        done = await self._sandbox.run(
            ["bash", "-c", command],
            cwd=cwd or self.task_env_config.workdir,
            env=without_keys(self._merge_env(env) or {}, self._unrestricted),
            timeout=timeout_sec or None,
            user=self._user(self._resolve_user(user)),
            keep="end",
        )
        if done.timed_out:
            raise RuntimeError(f"Command timed out after {timeout_sec} seconds")
        out, err = done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace")
        if callback := self._output_callback():
            await callback(out, "stdout")
            await callback(err, "stderr")
        return ExecResult(stdout=out, stderr=err, return_code=done.returncode)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        await self._sandbox.copy_in(source_path, target_path)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self._sandbox.copy_in(source_dir, target_dir)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self._sandbox.copy_out(source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self._sandbox.copy_out(source_dir, target_dir)

    async def _built(self, fresh: bool) -> buildah.Image:
        folder, name = self.environment_dir, self.task_env_config.docker_image
        prebuilt = should_use_prebuilt_docker_image(folder, docker_image=name, force_build=fresh)
        source: str | Path = name if name and prebuilt else folder
        async with _building[source]:
            if source not in _images:
                _images[source] = await (
                    buildah.pull(source)
                    if isinstance(source, str)
                    else buildah.build(source, fresh=fresh)
                )
        return _images[source]

    def _policy(self) -> Policy:
        cpus = self._resource_limit_value("cpu", auto_mode=ResourceMode.LIMIT)
        memory = self._resource_limit_value("memory", auto_mode=ResourceMode.LIMIT)
        disk = self.task_env_config.storage_mb
        container = like_a_container(
            self._image.reference,
            cpu=cpus and min(cpus, len(os.sched_getaffinity(0))),
            memory=memory and f"{memory}MiB",
            disk=disk and f"{disk}MiB",
        )
        # Its keys stay outside even for a task that has no network to use them on.
        self._unrestricted = task_policy(self.options.policy, container)
        return task_policy(self.options.policy, container, self._restrict_network)

    def _restrict_network(self, data: Data) -> None:
        """A task can narrow what the user's policy lets out, and never widen it."""
        mode, hosts = self.network_policy.network_mode, self.network_policy.allowed_hosts
        if mode == NetworkMode.PUBLIC:
            return
        if hosts and self.options.policy:
            raise SandboxError(
                f"{self.environment_name} has allowed_hosts, which could widen the policy",
                "run it without `--ek policy`, or make its network_mode public",
            )
        for domain, keys in _WAYS_OUT.items():
            for key in keys:
                section(data, domain).pop(key, None)
        places = [f"{scheme}://{host}/" for host in hosts for scheme in ("https", "http")]
        section(data, "network")["rules"] = [f"ANY,WS {place} -> allow" for place in places]

    def _user(self, named: str | int | None) -> str | int | None:
        return self._image.user if named is None else named
