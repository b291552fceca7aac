"""What follows a violation.

    log          the action was refused, and the run goes on
    quarantine   cut the network, freeze the tree, save evidence, destroy the sandbox
    rebuild      the same, then start again from the sealed policy and the first files

The supervisor cuts the network; `quarantine` does the rest. Every run imports this module, so it
holds only the decisions.
"""

from collections.abc import Mapping
from typing import Any

from sandbox_policy.sealed import Policy, Response

MAX_REBUILDS = 3


def response(policy: Policy, event: Mapping[str, Any]) -> Response:
    if not event.get("violation"):
        return "log"
    # A violation in no known domain gets the process domain's answer, not none.
    chosen: dict[str, Response] = policy.on_violation._asdict()
    return chosen.get(event.get("domain", ""), policy.on_violation.process)


def copy_on_write(policy: Policy) -> bool:
    """Whether the run must work on a copy, so that a rebuild can go back to the first files."""
    return "rebuild" in policy.on_violation


def should_rebuild(policy: Policy, cause: Mapping[str, Any], rebuilds: int) -> bool:
    return response(policy, cause) == "rebuild" and rebuilds < MAX_REBUILDS
