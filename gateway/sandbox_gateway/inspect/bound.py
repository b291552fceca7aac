"""`send=`: bytes are charged before they leave, and nothing is refunded."""

from collections.abc import Awaitable

from sandbox_gateway.http.messages import Refusal, Request
from sandbox_gateway.inspect.tally import Tally, key_for
from sandbox_gateway.proxy.outflow import Check, Part
from sandbox_policy.units import format_size

# The gateway writes the framing, but the sandbox chooses it: a length, or where a piece ends. So
# each is charged the most that it takes on the wire, and an empty message is not free.
_FIELDS = 80  # Content-Length or Transfer-Encoding, Expect, Connection and Upgrade.
_PIECE = 16  # A chunk's size, or a frame's header and a close code.


def head_charge(head: int, request: Request) -> int:
    """With a body of known length, so that it is sent whole or not at all."""
    return head + _FIELDS + (request.length or 0)


class Bound(Check):
    """`rule` is the policy's line, `level` and `whose` say which, and a tunnel has no `request`."""

    def __init__(
        self, tally: Tally, rule: str, level: int, whose: str, most: int, request: Request | None
    ) -> None:
        self._tally, self._most, self._request = tally, most, request
        self._rule, self._whose = rule, whose
        self._key = key_for(f"send {level} {rule}")
        self._paid = 0  # For the part of the body that has not come yet.

    def see(self, part: Part, data: bytes, end: bool) -> bytes | Awaitable[bytes]:
        size, request = len(data), self._request
        if request and part == "head":
            size, self._paid = head_charge(size, request), request.length or 0
        elif request and part == "body" and request.length is not None:
            # An inspection may have read a body of no stated length, or have made it longer.
            size, self._paid = max(0, size - self._paid), max(0, self._paid - size)
        elif request and (data or end):
            size += _PIECE
        if not size:
            return data
        before = self._tally.count(self._key, size, self._most)
        if isinstance(before, int):
            return self._judge(before, size, data)
        return self._later(before, size, data)

    async def _later(self, before: Awaitable[int], size: int, data: bytes) -> bytes:
        return self._judge(await before, size, data)

    def _judge(self, before: int, size: int, data: bytes) -> bytes:
        if before + size <= self._most:
            return data
        reason = (
            f"{self._whose}send={format_size(self._most)} is the most that may leave in this run:"
            f" {self._most - before} bytes are left, and this needs {size}"
        )
        raise Refusal(reason, violation=False, event={"rule": self._rule})
