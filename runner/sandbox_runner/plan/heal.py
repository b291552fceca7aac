"""What counts as a refusal, and what follows one that is a violation.

log          the action was refused, and the run goes on
quarantine   cut the network, freeze the tree, save evidence, destroy the sandbox
rebuild      the same, then start again from the sealed policy and the first files
"""

from collections.abc import Mapping
from typing import Any

from sandbox_policy.sealed import Policy, Response

MAX_REBUILDS = 3
_STALLED = 408  # The client's own failure to send its request.


def is_refusal(event: Mapping[str, Any]) -> bool:
    """Whether the command was told no: a violation, or a 4xx for a budget, approval or limit.

    A probe, a quiet drop, a failure (5xx) and a call that programs do without are not refusals.
    """
    if event.get("decision") != "deny" or event.get("probe") or event.get("quiet"):
        return False
    status = event.get("status")
    return bool(event.get("violation")) or (status in range(400, 500) and status != _STALLED)


def response(policy: Policy, event: Mapping[str, Any]) -> Response:
    """The stricter of the run's own answer and the `response` that a gateway's ceiling demands."""
    if not event.get("violation"):
        return "log"
    # A violation in no known domain gets the process domain's answer, not none.
    chosen: dict[str, Response] = policy.on_violation._asdict()
    own = chosen.get(event.get("domain", ""), policy.on_violation.process)
    # A ceiling can end a run, but never make it repeat a command that it did not ask to repeat.
    return own if event.get("response", own) in (own, "log") else "quarantine"


def copy_on_write(policy: Policy) -> bool:
    """Whether the run must work on a copy, so that a rebuild can go back to the first files."""
    return "rebuild" in policy.on_violation
