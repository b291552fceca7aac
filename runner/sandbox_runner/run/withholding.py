"""The secrets that a policy brings along, and its seal without them, for a run's `start` event."""

import json
import os
from collections.abc import Callable, Iterator

from sandbox_gateway.link.messages import Sought
from sandbox_policy.sealed import Policy, from_json, to_json
from sandbox_runner.host import paths


def secrets_of(policy: Policy, sought: Sought) -> Iterator[str]:
    yield from (os.fsdecode(paths.read(key.file).strip()) for key in policy.keys if key.file)
    for _, value in (*sought.get("hidden", ()), *sought.get("canaries", ())):
        yield os.fsdecode(bytes.fromhex(value))


def sealed_without(policy: Policy, withheld: Callable[[str], str]) -> str:
    """Only a variable's value and a key command's words are free text."""
    sealed = to_json(policy)
    owners = [policy, *(from_json(text) for _, text in policy.ceilings)]
    words = [word for owner in owners for key in owner.keys for word in key.command]
    for text in (*words, *(value for _, value in policy.process.values)):
        if (shown := withheld(text)) != text:
            old, new = json.dumps(text), json.dumps(shown)
            sealed = sealed.replace(json.dumps(old)[1:-1], json.dumps(new)[1:-1])  # In a ceiling.
            sealed = sealed.replace(old, new)
    return sealed
