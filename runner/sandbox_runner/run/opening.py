"""What the log says at a run's start: who runs what, where, and under which policy."""

import os
import pwd
import re
from collections.abc import Iterator, Sequence

from sandbox_gateway.link.events import Event
from sandbox_policy.release import __version__
from sandbox_policy.sealed import MIB, Policy, to_json

_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASSW|CREDENTIAL", re.IGNORECASE).search
_SHORTEST_SECRET = 8
_LONGEST_COMMAND = 32 * 1024


def opening(policy: Policy, command: Sequence[str]) -> Iterator[Event]:
    """The `start` event, then the rest of a sealed policy that is too long for one line."""
    sealed = to_json(policy)
    event: Event = {"domain": "process", "decision": "allow"}
    start: Event = {
        "kind": "start",
        "reason": "sandbox handed over",
        "runtime": policy.runtime,
        "user": user_name(os.getuid()),
        "uid": os.getuid(),
        "hostname": os.uname().nodename,
        "workdir": policy.workdir,
        "version": __version__,
        "sealed": sealed[:MIB],
    }
    yield event | start | (_command(command, policy) if command else {})
    for at in range(MIB, len(sealed), MIB):
        yield event | {"kind": "seal", "reason": "continued", "sealed": sealed[at : at + MIB]}


def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def _command(words: Sequence[str], policy: Policy) -> Event:
    """A shell may have put a key among the arguments."""
    text, keys = "\0".join(words), {key.env for key in policy.keys}
    for name, value in os.environ.items():
        if (name in keys or _SECRET_NAME(name)) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, "[withheld]")
    event: Event = {"command": text[:_LONGEST_COMMAND].split("\0")}
    return event | {"truncated": True} if len(text) > _LONGEST_COMMAND else event
