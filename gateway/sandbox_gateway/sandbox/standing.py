"""How a sandbox stands with a shared gateway, in a memory file that its run holds.

It is written before it takes effect, so it is right however a worker ends, and the next gateway
goes on from it. The run only holds it, and the command never sees it. Under `--group` the run is
another user's, so there it has no CA key, and the day's budget is counted elsewhere.

    0    the budget's counts (`WorkersLedger`)
    16   the allowance of log
    32   JSON lines: the terms of the first link, then each name given an address, and the cut
"""

import functools
import json
import mmap
import os
from collections.abc import Callable
from typing import Any

from sandbox_certs.authority import Authority
from sandbox_gateway.link.events import Event
from sandbox_gateway.link.wire import LinkError
from sandbox_gateway.proxy.session import Session
from sandbox_gateway.sandbox.gateway import Gateway
from sandbox_gateway.sandbox.shared_budget import WorkersLedger

_ALLOWANCE, _LINES = 16, 32
_AS_BEFORE = "start the gateway as before, or start the sandbox again"


class Standing:
    """Raises LinkError if `gateway` cannot serve the sandbox on the terms of its first link."""

    def __init__(self, fd: int, gateway: Gateway) -> None:
        os.ftruncate(fd, size := max(os.fstat(fd).st_size, _LINES))
        whole = os.pread(fd, size, _LINES).rpartition(b"\n")[0]
        self.entries: list[dict[str, Any]] = [json.loads(line) for line in whole.splitlines()]
        self.relinked = bool(self.entries)
        self._named: set[str] = set()
        self.authority = _honour(self.entries[0], gateway) if self.relinked else gateway.authority
        self._fd, self._end = fd, _LINES + len(whole) + self.relinked
        if not self.relinked:
            self.add(**_terms(gateway))
        self._head = mmap.mmap(fd, _LINES)
        self.allowance = memoryview(self._head)[_ALLOWANCE:].cast("d")
        self.ledger = WorkersLedger(os.dup(fd))

    def add(self, **entry: object) -> None:
        self._end += os.pwrite(self._fd, json.dumps(entry, default=str).encode() + b"\n", self._end)

    def add_name(self, name: str) -> None:
        if name not in self._named:
            self._named.add(name)
            self.add(name=name)

    def restore(self, session: Session, tell: Callable[[str, Event], None]) -> None:
        for entry in self.entries:
            if "name" in entry:  # In this order, each gets the address that clients remember.
                self._named.add(entry["name"])
                session.names.address_for(entry["name"])
            if "cut" in entry:
                session.cut()
                if entry["cut"]:  # The run may never have heard of it.
                    tell("refusal", entry["cut"])

    def close(self) -> None:
        self.allowance.release()
        self._head.close()
        self.ledger.close()


@functools.lru_cache(maxsize=1)
def _terms(gateway: Gateway) -> dict[str, Any]:
    assert gateway.policy
    return {
        "ceiling": gateway.policy.digest,
        "store": gateway.store is not None,
        "private": gateway.private_paths,
        "ca": gateway.authority.ca_pem.decode(),
        # A CA with no folder would end with the gateway. It stays in memory all the same.
        "key": None if gateway.authority.stored else gateway.authority.key_file().decode(),
    }


def _honour(first: dict[str, Any], gateway: Gateway) -> Authority:
    """Check the terms, and return the CA that the sandbox trusts."""
    now = _terms(gateway)
    if now["ceiling"] != first["ceiling"]:
        raise LinkError(
            f"the gateway's ceiling is now {now['ceiling'][:12]}, and this sandbox started under"
            f" {first['ceiling'][:12]}",
            "start the gateway with the same policy in the same folder, or the sandbox again",
        )
    if now["store"] != first["store"]:
        raise LinkError("--valkey has changed, so this sandbox's budget is not known", _AS_BEFORE)
    if new := sorted({*now["private"]} - {*first["private"]}):
        raise LinkError(f"the gateway's {new[0]} was not hidden from this sandbox", _AS_BEFORE)
    if now["ca"] == first["ca"]:
        return gateway.authority
    if not first["key"]:
        raise LinkError("this sandbox does not trust the gateway's new CA", _AS_BEFORE)
    return _earlier_authority(first["ca"], first["key"])


@functools.lru_cache(maxsize=8)
def _earlier_authority(certificate: str, key: str) -> Authority:
    return Authority.from_pem(certificate.encode(), key.encode())
