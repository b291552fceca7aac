"""The memory that one sandbox's traffic takes up in the gateway."""

from sandbox_gateway.http.messages import Refusal, over
from sandbox_policy.sealed import NetworkLimits

_BODIES = 4  # How many bodies of the largest size may be in memory at once.


class Memory:
    def __init__(self, limits: NetworkLimits) -> None:
        self._limits = limits
        self.inspected = 0  # Bytes of the bodies and messages that are being read.
        self.lent = 0  # Bytes by which HTTP/2 windows have grown.

    def charge(self, more: int, size: int, what: str) -> None:
        """Count `more` bytes of something that must be read to be decided, and now has `size`."""
        self.inspected += more
        if size > self._limits.body:
            raise over(self._limits, "body", f"{what}, which must be read to be decided,", 413)
        if self.inspected > _BODIES * self._limits.body:
            reason = f"more than {_BODIES} times network.limits.body is waiting to be decided"
            raise Refusal(reason, 429, violation=False)
