"""The fields of the link's messages, version 1, less `v` and `type`.

`hand_over`, `cut`, `flush` and `detach` have none, and each is answered by one of the same type.
The gateway also sends `hello` (private), `refusal` and `waiting` (event), and `error` (cause, fix).
An `error` with `stopped` invites a new link. A remote link echoes each `spent` as `noted`.
"""

from typing import Any, NotRequired, TypedDict

# What `network.leaks` looks for. `hidden` and `canaries` list a name and a value in hex, and
# `patterns` a name and an expression.
Sought = dict[str, list[list[str]]]


class Attach(TypedDict):
    """With a descriptor for each of `listeners`, then those of `audit`, `tally`, `standing`."""

    sandbox: str
    policy: str
    listeners: list[str]
    audit: bool
    tally: NotRequired[bool]  # A memory file that lasts the whole run, if `hello` has `tally`.
    standing: NotRequired[bool]  # A memory file for the gateway's use, if `hello` has `relinks`.
    approvals: NotRequired[bool]  # Last, a listener for the user's answers, if `hello` has `group`.
    sought: NotRequired[Sought]  # For the policy's `leaks`, or if `hello` has `seeks_hidden`.


class RemoteAttach(TypedDict):
    digest: str
    proxy: str  # The address that the command will dial.
    etc: str  # Where the trust files will be.
    handed_over: bool
    spent: NotRequired[list[Any]]  # Tokens, requests and any tally, from the last `spent`.


class Setup(TypedDict):
    """`attached`, the answer to either."""

    env: dict[str, str]
    files: dict[str, str]  # In hex, by path.
    responses: NotRequired[dict[str, str]]  # A ceiling's `on-violation`, by domain.
    writer: NotRequired[str]  # The id of the gateway's chain in the run's log.
