"""The one confinement sequence, for init in every runtime, and for an outer sandbox."""

from collections.abc import Sequence
from typing import NotRequired, TypedDict

from sandbox_runner.inside import landlock, oom, privileges, rlimits, seccomp
from sandbox_runner.inside.steps import step


class Controls(TypedDict):
    rlimits: dict[str, int]
    landlock: NotRequired[tuple[int, Sequence[str]]]  # Its version, and the writable paths.
    seccomp: str  # The compiled filter, in hex.
    notify: bool  # Whether that hands refused calls to a listener.


def confine(controls: Controls) -> list[int]:
    """Call this with the root and the user in place. It cannot be undone, and children inherit it.

    Returns the filter's listener, if any. Send it out, and close it before any command runs.
    """
    with step("set the resource limits"):
        oom.prepare()
        rlimits.apply_rlimits(controls["rlimits"])
    with step("drop the capabilities"):
        privileges.drop_privileges()
    if "landlock" in controls:
        with step("apply Landlock"):
            landlock.restrict(*controls["landlock"])
    with step("install the seccomp filter"):
        listener = seccomp.install(bytes.fromhex(controls["seccomp"]), notify=controls["notify"])
    return [listener] if controls["notify"] else []
