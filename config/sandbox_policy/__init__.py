"""The policy: what a person writes, and the pure decisions that follow from it.

    file -> loader (model, resolve) -> sealed.Policy -> decider (trie) -> Decision

`canonical` gives a URL its one forwarded form, and `readings` lists the other ways a server might
take it. `trie` decides among the rules, as `scan` does slowly. Only `loader` reads a file, and
only it and `model` import YAML and pydantic, so each name below is imported on first use.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sandbox_policy.decider import Decider
    from sandbox_policy.errors import PolicyError
    from sandbox_policy.load.loader import load_policy, parse_policy, policy_from_dict
    from sandbox_policy.sealed import Policy

__all__ = ["Decider", "Policy", "PolicyError", "load_policy", "parse_policy", "policy_from_dict"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from sandbox_policy import decider, errors, sealed  # noqa: PLC0415

    light = {"Decider": decider.Decider, "Policy": sealed.Policy, "PolicyError": errors.PolicyError}
    if name in light:
        return light[name]
    from sandbox_policy.load import loader  # noqa: PLC0415

    return getattr(loader, name)
