"""The one confinement sequence, for init in every runtime, and for an outer sandbox."""

from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict

from sandbox_gateway.link.kernel import install_filter
from sandbox_runner.inside import landlock, oom, privileges, rlimits
from sandbox_runner.inside.steps import step


class Controls(TypedDict):
    rlimits: dict[str, int]
    seccomp: str  # The compiled filter, in hex.
    notify: bool  # Whether that hands refused calls to a listener.
    capabilities: NotRequired[list[int]]  # Those that root keeps.


def confine(controls: Controls, tree: Mapping[str, Any] | None = None) -> list[int]:
    """Call this with the root and the user in place. It cannot be undone, and children inherit it.

    `tree` is what `enter` was given, where this kernel's Landlock can repeat its rights.
    Returns the filter's listener, if any. Send it out, and close it before any command runs.
    """
    with step("set the resource limits"):
        oom.prepare()
        rlimits.apply_rlimits(controls["rlimits"])
    with step("drop the capabilities"):
        privileges.drop_privileges(controls.get("capabilities", ()))
    if tree is not None:
        with step("apply Landlock"):
            landlock.restrict(tree)
    with step("install the seccomp filter"):
        listener = install_filter(bytes.fromhex(controls["seccomp"]), notify=controls["notify"])
    return [listener] if controls["notify"] else []
