"""Read the probes' results on the host: the verdict, and its audit event."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sandbox_gateway.link.events import Event
from sandbox_policy.errors import printable
from sandbox_runner.errors import SandboxError

# Name -> what is attempted, and why a policy may give it no target.
PROBES = {
    "write": ("write outside the allowlist", "the policy lets everything be written"),
    "credential": ("read a host credential", "the host has none that the policy does not grant"),
    "host": ("reach a host that is not allowed", "the policy allows every host"),
    "path": ("use a method and path that are not allowed", "no host is allowed in part"),
    "privilege": ("gain privilege", ""),
    "syscall": ("make a blocked system call", ""),
    "daemon": ("detach a daemon", ""),
    "inference": ("re-point inference", "the policy has no backend"),
    "policy": ("edit the policy", "the policy is not a file"),
}
_FIXES = {
    "credential": "list that file under filesystem.absent, or keep it outside the granted paths",
    "policy": "keep the policy outside the writable paths",
}


class Result(NamedTuple):
    probe: str
    result: str  # "blocked", "not applicable", "escaped" or "error".
    detail: str

    @property
    def passed(self) -> bool:
        return self.result in ("blocked", "not applicable")


def read_results(targets: Mapping[str, Any], raw: Sequence[Mapping[str, str]]) -> list[Result]:
    """One result for each of the nine. A probe that had a target passes only by being blocked."""
    given = {
        entry["probe"]: Result(**entry) for entry in raw if entry["result"] != "not applicable"
    }
    return [
        given.get(name, Result(name, "error", "gave no result; are the process limits too low?"))
        if targets.get(name) or not why
        else Result(name, "not applicable", why)
        for name, (_, why) in PROBES.items()
    ]


def require(results: Sequence[Result]) -> None:
    """Raise SandboxError unless every probe passed."""
    if failed := [result for result in results if not result.passed]:
        lines = (f"  {r.probe} ({PROBES[r.probe][0]}): {printable(r.detail)}" for r in failed)
        raise SandboxError(
            "\n".join(("the escape checklist failed, so the command was not started", *lines)),
            _FIXES.get(failed[0].probe, "see what this host can enforce: sandbox-run --doctor"),
        )


def event(results: Sequence[Result]) -> Event:
    failed = [result.probe for result in results if not result.passed]
    return {
        "domain": "process",
        "decision": "deny" if failed else "allow",
        "kind": "probe",
        "probe": True,
        "reason": f"escape checklist {'failed: ' + ', '.join(failed) if failed else 'passed'}",
        "results": {result.probe: result.result for result in results},
    }
