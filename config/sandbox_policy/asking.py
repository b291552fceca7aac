"""The two parts of a rule that only `ask` may have: the host `*`, and `for=`."""

from sandbox_policy.addresses import destination, non_public_kind
from sandbox_policy.canonical import is_address
from sandbox_policy.errors import PolicyError
from sandbox_policy.units import parse_duration

_LONGEST = 24 * 3600
# No public name ends so. Any other name is judged by its address, once a person has said yes.
_NOT_PUBLIC = frozenset("arpa corp home internal invalid lan local localdomain localhost".split())


def is_public(host: str) -> bool:
    """Whether `*` covers a canonical host, as far as can be told with no look-up."""
    if is_address(host):
        return non_public_kind(destination(host)) is None
    return "." in host and host.rpartition(".")[2] not in _NOT_PUBLIC


def parse_for(text: str, action: str, already: int) -> int:
    """The seconds of `for=`."""
    if action != "ask":
        raise PolicyError("`for=` is how long a yes lasts, so it goes with ask", "write `-> ask`")
    if already:
        raise PolicyError("the rule has `for=` twice", "keep one")
    seconds = parse_duration(text)
    if not 1 <= seconds <= _LONGEST or seconds % 1:
        raise PolicyError(
            f"`for={text}` is not a whole number of seconds from 1s to 24h",
            "write it like for=30m, or leave it out to be asked about each request",
        )
    return int(seconds)
