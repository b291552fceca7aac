"""The fields of the link's messages, version 1, less `v` and `type`.

`hand_over`, `cut`, `flush` and `detach` have none, and each is answered by one of the same type.
The gateway also sends `hello` (private), `refusal` and `waiting` (event), and `error` (cause, fix).
"""

from typing import NotRequired, TypedDict


class Attach(TypedDict):
    """With a descriptor for each of `listeners`, and then the log's if `audit` is set."""

    sandbox: str
    policy: str
    listeners: list[str]
    audit: bool


class RemoteAttach(TypedDict):
    digest: str
    proxy: str  # The address that the command will dial.
    etc: str  # Where the trust files will be.
    handed_over: bool


class Setup(TypedDict):
    """`attached`, the answer to either."""

    env: dict[str, str]
    files: dict[str, str]  # In hex, by path.
    responses: NotRequired[dict[str, str]]  # A ceiling's `on-violation`, by domain.
