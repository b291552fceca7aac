"""What a runtime is given to play."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from sandbox_policy.sealed import Policy
    from sandbox_runner.host.rundir import RunDir
    from sandbox_runner.workspace.tree import Tree


class Plan(NamedTuple):
    policy: Policy  # For the host's side only: it never enters the sandbox.
    run: RunDir
    tree: Tree
    files: Mapping[str, bytes]  # Trust and name files by path. Reading it waits for the gateway.
