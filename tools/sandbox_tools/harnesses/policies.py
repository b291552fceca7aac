"""The policy of one task: the user's file, with what the harness knows about the task."""

import os
from collections.abc import Callable
from typing import Any

from sandbox_gateway.inspect.environment import placeholder, sandbox_env
from sandbox_policy import Policy, load_policy, policy_from_dict
from sandbox_policy.clouds import secret_variables

Data = dict[str, Any]
PolicyPath = str | os.PathLike[str] | None


def task_policy(path: PolicyPath, *amendments: Callable[[Data], None]) -> Policy:
    """Relative paths start at the file's folder. With no file, nothing is allowed."""

    def amend(data: Data) -> None:
        for each in amendments:
            each(data)

    if path is not None:
        return load_policy(path, workdir=os.path.dirname(os.path.abspath(path)), amend=amend)
    data: Data = {"filesystem": {}, "network": {}, "process": {}, "inference": {}}
    amend(data)
    return policy_from_dict(data)


def like_a_container(image: str, **limits: object) -> Callable[[Data], None]:
    """Run in `image` as its root, with services. What the user's file says of those stands."""

    def amend(data: Data) -> None:
        section(data, "filesystem")["image"] = image
        process = section(data, "process")
        process.setdefault("user", "root")
        process.setdefault("daemons", "allow")
        process.setdefault("limits", {})
        wanted: Data = {"time": "24h"}  # A harness has its own limits, some of them over an hour.
        if data.get("runtime") != "microvm":  # Which cannot enforce it.
            wanted["disk"] = "10GiB"
        wanted |= {name: value for name, value in limits.items() if value is not None}
        for name, value in wanted.items():
            section(process, "limits").setdefault(name, value)

    return amend


def section(data: Data, key: str) -> Data:
    """One that is missing or malformed is left so, for the loader to report."""
    if data.get(key, {}) is None:
        data[key] = {}
    return found if isinstance(found := data.get(key), dict) else {}


def without_keys(env: dict[str, str], policy: Policy) -> dict[str, str]:
    """Harnesses pass an agent its real key. Without that variable, it finds the placeholder."""
    names = {name for key in policy.keys for name in secret_variables(key)}
    names |= {name for name, value in sandbox_env(policy).items() if value == placeholder(name)}
    names |= {"AWS_SESSION_TOKEN"} if "AWS_SECRET_ACCESS_KEY" in names else set()
    values = {os.environ.get(name) for name in names} - {""}
    return {name: value for name, value in env.items() if name not in names and value not in values}
