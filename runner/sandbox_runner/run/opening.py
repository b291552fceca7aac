"""What the log says at a run's start: who runs what, where, and under which policy."""

import os
import pwd
import re
from collections.abc import Iterator, Sequence

from sandbox_gateway.link.events import Event
from sandbox_gateway.link.messages import Sought
from sandbox_policy.release import __version__
from sandbox_policy.sealed import MIB, Policy, to_json

_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASSW|CREDENTIAL", re.IGNORECASE).search
_URL_PASSWORD = re.compile(r"(://[^\s\0/:@]*+:)[^\s\0/@]++@")
_WITHHELD = "[withheld]"
_SHORTEST_SECRET = 8
_LONGEST_COMMAND = 32 * 1024


def opening(
    policy: Policy, command: Sequence[str], sought: Sought | None = None
) -> Iterator[Event]:
    """The `start` event, then the rest of a sealed policy that is too long for one line."""
    keys = {key.env for key in policy.keys}
    variables = (*os.environ.items(), *policy.process.values)
    secrets = {value for name, value in variables if name in keys or _SECRET_NAME(name)}
    secrets = {value for value in secrets if not value.startswith("sandbox-placeholder-")}
    sealed = whole = to_json(policy)
    if sought or keys or policy.process.values or policy.ceilings:
        from sandbox_runner.run import withholding  # noqa: PLC0415

        secrets.update(withholding.secrets_of(policy, sought or {}))
        sealed = withholding.sealed_without(policy, lambda text: _without(secrets, text))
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
    if sealed != whole:
        start["altered"] = ["withheld a secret from the sealed policy"]
    if command:  # A shell may have put a key among the arguments.
        text = _without(secrets, "\0".join(command))
        start["command"] = text[:_LONGEST_COMMAND].split("\0")
        start |= {"truncated": True} if len(text) > _LONGEST_COMMAND else {}
    yield event | start
    for at in range(MIB, len(sealed), MIB):
        yield event | {"kind": "seal", "reason": "continued", "sealed": sealed[at : at + MIB]}


def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def _without(secrets: set[str], text: str) -> str:
    for secret in sorted(secrets, key=len, reverse=True):  # One may hold another.
        text = text.replace(secret, _WITHHELD) if len(secret) >= _SHORTEST_SECRET else text
    return _URL_PASSWORD.sub(rf"\1{_WITHHELD}@", text)
