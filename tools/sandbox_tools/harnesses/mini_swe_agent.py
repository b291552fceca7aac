"""An environment for mini-swe-agent, named by `--environment-class`."""

import platform
import weakref
from pathlib import Path
from typing import Any

from minisweagent.exceptions import Submitted
from pydantic import BaseModel

from sandbox_runner import Sandbox
from sandbox_tools.harnesses.policies import like_a_container, task_policy

_SUBMIT = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"


class Config(BaseModel, extra="forbid"):
    policy: Path | None = None
    image: str | None = None  # With one, the agent is root there, and changes nothing on the host.
    cwd: str = ""
    env: dict[str, str] = {}
    timeout: int = 30
    interpreter: list[str] = ["bash", "-c"]


class GatewayEnvironment:
    """One sandbox, which lasts until `cleanup` or for as long as this object."""

    def __init__(self, **settings: Any) -> None:
        self.config = config = Config(**settings)
        if config.image:
            policy = task_policy(config.policy, like_a_container(config.image))
            self._sandbox = Sandbox(policy, copy_on_write=True).__enter__()
        else:
            self._sandbox = Sandbox(config.policy).__enter__()
        self.cleanup = weakref.finalize(self, self._sandbox.__exit__)

    def execute(
        self, action: dict[str, Any], cwd: str = "", *, timeout: int | None = None
    ) -> dict[str, Any]:
        config, seconds = self.config, timeout or self.config.timeout
        merged = ["sh", "-c", 'exec "$@" 2>&1', "sh", *config.interpreter]
        done = self._sandbox.run(
            [*merged, action.get("command", "")],
            cwd=cwd or config.cwd or None,
            env=config.env,
            timeout=seconds,
        )
        output = (done.stdout + done.stderr).decode(errors="replace")
        if done.timed_out:
            problem = f"The command timed out after {seconds} seconds."
            return {"output": output, "returncode": -1, "exception_info": problem}
        if done.truncated:  # And so no submission, which would be half of one.
            problem = "The output was too long, and its end is missing."
            return {"output": output, "returncode": done.returncode, "exception_info": problem}
        first, _, rest = output.lstrip().partition("\n")
        if first.strip() == _SUBMIT and done.returncode == 0:
            extra = {"exit_status": "Submitted", "submission": rest}
            raise Submitted({"role": "exit", "content": rest, "extra": extra})
        return {"output": output, "returncode": done.returncode, "exception_info": ""}

    def get_template_vars(self, **more: Any) -> dict[str, Any]:
        return {**self.config.model_dump(), **platform.uname()._asdict(), **more}

    def serialize(self) -> dict[str, Any]:
        settings = {
            "environment": self.config.model_dump(mode="json"),
            "environment_type": f"{type(self).__module__}.{type(self).__name__}",
            "policy_digest": self._sandbox.policy.digest,
        }
        return {"info": {"config": settings}}
