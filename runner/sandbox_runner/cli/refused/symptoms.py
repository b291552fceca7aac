"""A hint for a failure that the policy may have caused, though nothing was refused.

We go by what the command prints. This enforces nothing, and none of that text is repeated.
"""

from collections.abc import Iterator

from sandbox_policy.ports import policy_ports
from sandbox_policy.sealed import Policy

_PORT_TAKEN = b"ddress already in use", b"EADDRINUSE"
# As pip, uv and npm put it.
_NO_RELEASE = b"No matching distribution", b"No solution found", b"No matching version"
_NAMED = 10


class Symptoms:
    def __init__(self, policy: Policy) -> None:
        self._hints = dict(_hints(policy))

    def hints(self, output: bytes) -> Iterator[str]:
        """Each is given once, whichever of the command's streams is first to call for it."""
        for signs in tuple(self._hints):
            if any(sign in output for sign in signs) and (hint := self._hints.pop(signs, None)):
                yield hint


def _hints(policy: Policy) -> Iterator[tuple[tuple[bytes, ...], str]]:
    if ports := policy_ports(policy)[1]:
        places = ", ".join(f"localhost:{port}" for port in ports[:_NAMED])
        hint = f"the policy leads {places} to the host, so no server inside can listen there"
        yield _PORT_TAKEN, hint
    if any(rule.age for rule in policy.network.rules):
        yield _NO_RELEASE, "age= hides young releases from an index; an --audit-log names them"
