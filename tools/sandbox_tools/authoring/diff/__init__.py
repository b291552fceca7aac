"""Whether one policy allows anything that another did not, with an example of each widening."""

from sandbox_policy.sealed import Policy
from sandbox_tools.authoring.diff import network, paths, settings
from sandbox_tools.authoring.diff.widening import Widening


def widenings(old: Policy, new: Policy) -> list[Widening]:
    """All that `new` allows and `old` does not. Both must have the same working directory."""
    return [
        *paths.widenings(old.filesystem, new.filesystem, new.workdir),
        *network.widenings(old, new),
        *settings.widenings(old, new),
    ]
