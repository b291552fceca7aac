"""A gateway as one run of a group's member has it.

The member controls all that the run sends: policy, id and descriptors. So keys, the day's budget
and the member's own name come from elsewhere, and nothing of the run's is shared with another.
"""

from __future__ import annotations

import fcntl
import os
import re
import socket
from typing import TYPE_CHECKING, cast

from sandbox_gateway.inspect.budget import MemoryLedger, Store
from sandbox_gateway.link.wire import SAME_RELEASE, LinkError
from sandbox_gateway.sandbox.approvals import Approvals
from sandbox_gateway.sandbox.daily_budget import DailyLedger, Days
from sandbox_gateway.sandbox.gateway import Gateway, compile_policy
from sandbox_policy.ceiling import Bounded
from sandbox_policy.errors import PolicyError

if TYPE_CHECKING:
    from sandbox_gateway.inspect.leaks.lookout import Lookout
    from sandbox_gateway.link.events import Event
    from sandbox_gateway.link.messages import Attach, Sought
    from sandbox_policy.decider import Decider
    from sandbox_policy.sealed import Backend, Policy

_ID = re.compile(r"[\w.-]{1,64}", re.ASCII)
_ADD_SEALS, _SEAL_SHRINK = 1033, 2
_WHERE = ("method", "host", "model")


class Member(Gateway):
    def __init__(self, gateway: Gateway, days: Days, uid: int, name: str) -> None:
        vars(self).update(vars(gateway), dialer=gateway.dialer)
        self._days, self._uid = days, uid
        self.user = {"user": name, "uid": uid}
        self.prefix = prefix = f"{uid}/"
        self.approvals = None
        if (store := gateway.store) and (tallies := gateway.tallies):
            self.store = lambda sandbox: store(prefix + sandbox)
            self.tallies = lambda sandbox: tallies(prefix + sandbox)

    def screen(self, message: Attach, fds: list[int]) -> None:
        """Check an `attach`, and take its last descriptor, on which its user gives answers."""
        if not (isinstance(message["sandbox"], str) and _ID.fullmatch(message["sandbox"])):
            raise LinkError("the sandbox's id is not a plain name", SAME_RELEASE)
        if not (message.get("approvals") and message.get("standing") and len(fds) > 1):
            raise LinkError("this run cannot link to a group's gateway", SAME_RELEASE)
        try:
            # It will be mapped, and a mapped file that shrinks kills the worker.
            fcntl.fcntl(fds[-2], _ADD_SEALS, _SEAL_SHRINK)
        except OSError:
            raise LinkError("the run's standing is not a memory file", SAME_RELEASE) from None
        self.approvals = Approvals(socket.socket(fileno=fds.pop()), self._uid)

    async def admit(self, sealed: str) -> tuple[Policy, Decider]:
        assert self.policy
        policy, decider = compile_policy(sealed)
        offered = set(map(_place, self.policy.inference.backends))
        for each in Bounded(decider).policies:
            _check_numbers(each)
        for backend in policy.inference.backends:
            # With another path, it could have a call read as one that costs nothing.
            if _place(backend) not in offered:
                raise PolicyError(
                    f"the gateway has no {backend.api} backend at {backend.url}",
                    "give it the `api` and `url` that the gateway's policy has, or remove it",
                )
        # Another user's sandbox has none of our files, and must have no say in a command's PATH.
        if self.keys and self._uid in (0, os.geteuid()):
            self.keys.keep_from(policy)
        return policy, decider

    async def lookout_for(self, policy: Policy, sought: Sought) -> Lookout | None:
        """The member's own expressions would be compiled by native code, beside the keys."""
        leaks = policy.network.leaks
        if leaks and "patterns" in leaks.find and "patterns" not in self.sought:
            raise PolicyError(
                "a group's gateway looks for `patterns` only if its own policy does",
                "take `patterns` out of network.leaks.find, or have the gateway's owner add it",
            )
        return await super().lookout_for(policy, sought)

    def logged(self, event: Event, shown: Event) -> Event:
        """A member chooses what `shown` withholds, and must not hide where a request went."""
        if shown is event or event["decision"] != "allow":
            return shown
        kept = self.lookout.withheld(event) if self.lookout else event
        where = {name: value for name, value in kept.items() if name in _WHERE}
        if shown.get("url") != kept.get("url"):
            where["url"] = "/".join([*kept["url"].split("/")[:3], "[withheld]"])
        return shown | cast("Event", where)

    def within_day(self, store: Store | None) -> Store:
        assert self.policy
        daily = self.policy.inference.budget
        return lambda sandbox: DailyLedger(
            self._days, self._uid, daily, store(sandbox) if store else MemoryLedger()
        )

    def close(self) -> None:
        if self.approvals:
            self.approvals.close()


def _place(backend: Backend) -> tuple[object, ...]:
    return backend.api, backend.scheme, backend.host, backend.port, backend.path


def _check_numbers(policy: Policy) -> None:
    """Of two limits the lower holds, and a NaN or a negative one would win and bound nothing."""
    limits = all(type(n) in (int, float) and n >= 0 for n in policy.network.limits)
    if not (limits and all(type(n) is int and n >= 0 for n in policy.inference.budget)):
        raise PolicyError("the sealed policy has a limit that is no amount", "seal it again")
