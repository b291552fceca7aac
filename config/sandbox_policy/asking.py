"""The host `*`, which only a rule that asks may have."""

from sandbox_policy.addresses import destination, non_public_kind
from sandbox_policy.canonical import is_address

# No public name ends so. Any other name is judged by its address, once a person has said yes.
_NOT_PUBLIC = frozenset("arpa corp home internal invalid lan local localdomain localhost".split())


def is_public(host: str) -> bool:
    """Whether `*` covers a canonical host, as far as can be told with no look-up."""
    if is_address(host):
        return non_public_kind(destination(host)) is None
    return "." in host and host.rpartition(".")[2] not in _NOT_PUBLIC
