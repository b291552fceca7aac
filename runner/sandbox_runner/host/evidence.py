"""The evidence of one violation: a directory, and a manifest of the hashes of all that is in it.

policy.json      the sealed policy, whose SHA-256 is the digest on every event
events.jsonl     the run's events, as an audit log of their own
processes.json   the frozen process tree
changes.json     each changed path, with the name of its copy
files/N          the copies, under plain numbers so that no tool mistakes one for its settings
manifest.json    the cause, and the hash of each file above. Its own hash is in the audit log.
"""

import hashlib
import itertools
import json
import os
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, cast

from sandbox_gateway.link.audit.verify import verify as verify_log
from sandbox_gateway.link.audit.writer import AuditWriter, open_log
from sandbox_gateway.link.events import Event
from sandbox_policy.errors import PolicyError, printable
from sandbox_policy.sealed import MIB, Policy, to_json
from sandbox_runner.host import paths
from sandbox_runner.host.changed import Change

VERSION = 1
MAX_CHANGES, MAX_FILE, MAX_TOTAL = 10_000, 8 * MIB, 64 * MIB

_MANIFEST = "manifest.json"
_MAX_MANIFEST = 8 * MIB
_REQUIRED = ("policy.json", "events.jsonl", "processes.json", "changes.json")
_CHAIN_FIELDS = ("v", "time", "sandbox", "policy", "writer", "seq", "at", "hash", "chains")


class Evidence(NamedTuple):
    path: str
    digest: str  # Of the manifest.
    cause: Event

    def message(self) -> str:
        what = " ".join(str(self.cause[key]) for key in ("method", "url") if key in self.cause)
        reason = f"{what}: {self.cause.get('reason')}".removeprefix(": ")
        return (
            f"quarantined after a {self.cause.get('domain')} violation: {printable(reason)}\n"
            f"  evidence: {self.path} (manifest {self.digest})"
        )

    def event(self) -> Event:
        return {
            "domain": self.cause.get("domain", "process"),
            "decision": "allow",
            "kind": "quarantine",
            "reason": "the sandbox was destroyed, and its evidence saved",
            "evidence": self.path,
            "manifest": self.digest,
        }


def save(
    parent: str,
    sandbox: str,
    policy: Policy,
    cause: Event,
    events: Iterable[Event],
    processes: Sequence[Mapping[str, Any]],
    changes: Iterable[Change],
) -> Evidence:
    now = time.gmtime()
    path = os.path.join(parent, f"{time.strftime('%Y%m%d-%H%M%S', now)}-{sandbox}")
    os.mkdir(path, 0o700)
    os.mkdir(f"{path}/files", 0o700)
    _write(f"{path}/policy.json", to_json(policy).encode())
    _write_events(f"{path}/events.jsonl", sandbox, policy.digest, events)
    _write_json(f"{path}/processes.json", {"processes": processes})
    _write_json(f"{path}/changes.json", _copy_changes(path, iter(changes)))
    manifest = {
        "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", now),
        "sandbox": sandbox,
        "policy": policy.digest,
        "cause": cause,
        "files": {name: _hash(f"{path}/{name}") for name in _listing(path)},
    }
    _write_json(f"{path}/{_MANIFEST}", manifest)
    return Evidence(path, _hash(f"{path}/{_MANIFEST}"), cause)


def verify(path: str, digest: str | None = None) -> list[str]:
    """What is wrong with the evidence at `path`. `digest` is the manifest's, as the run gave it."""
    path = os.path.realpath(path)
    try:
        with open(paths.open_file(f"{path}/{_MANIFEST}"), "rb") as file:
            text = file.read(_MAX_MANIFEST + 1)
        if len(text) > _MAX_MANIFEST:
            return [f"{_MANIFEST} is larger than the limit of {_MAX_MANIFEST // MIB} MiB"]
        manifest = json.loads(text)
        if manifest["v"] != VERSION:
            return [f"{_MANIFEST} has version {manifest['v']}, and this build reads {VERSION}"]
        listed, sealed = {**manifest["files"]}, manifest["policy"]
    except OSError as error:
        return [f"{_MANIFEST} cannot be read: {error.strerror}"]
    except (KeyError, RecursionError, TypeError, ValueError):
        return [f"{_MANIFEST} is not a manifest of evidence"]
    found = {name: _hash(f"{path}/{name}") for name in _listing(path)}
    faults = [f"{name} is missing" for name in sorted({*listed, *_REQUIRED} - found.keys())]
    faults += [f"{name} is not in the manifest" for name in found if name not in listed]
    faults += [
        f"{name} was changed" for name in found if listed.get(name) not in (None, found[name])
    ]
    if digest and digest != _hash(f"{path}/{_MANIFEST}"):
        faults.append(f"{_MANIFEST} does not have the hash {digest}")
    if found.get("policy.json", sealed) != sealed:
        faults.append("policy.json is not the policy that the run was sealed with")
    if found.get("events.jsonl"):
        try:
            log = verify_log(f"{path}/events.jsonl")
            faults += [f"events.jsonl:{fault.line}: {fault.cause}" for fault in log.faults]
        except PolicyError as error:
            faults.append(f"events.jsonl:{error.line}: {error.cause}")
    return faults


def check(path: str) -> int:
    """`sandbox-run --check-evidence`."""
    if faults := verify(path):
        for fault in faults:
            print(printable(f"{path}: {fault}"), file=sys.stderr)
        return 1
    digest = _hash(f"{os.path.realpath(path)}/{_MANIFEST}")
    print(f"intact: manifest {digest}\nCompare that hash with the one that the run gave.")
    return 0


def _write_events(path: str, sandbox: str, digest: str, events: Iterable[Event]) -> None:
    """The run's own chains are still open, so its events go into a new and closed one."""
    fd = open_log(path)
    try:
        writer = AuditWriter(fd, sandbox, digest, schedule=lambda: None)
        for event in events:
            copy = {name: value for name, value in event.items() if name not in _CHAIN_FIELDS}
            logged = {name: event[name] for name in ("time", "hash") if name in event}
            if copy.get("kind") != "close":
                writer.record(cast(Event, {**copy, "logged": logged}))
        writer.close()
    finally:
        os.close(fd)


def _copy_changes(directory: str, changes: Iterable[Change]) -> dict[str, object]:
    entries, room = [], MAX_TOTAL
    for number, change in enumerate(itertools.islice(changes, MAX_CHANGES)):
        entry: dict[str, object] = {"path": change.path, "kind": change.kind}
        try:
            if change.kind == "link":
                entry["target"] = os.readlink(change.source)
            elif change.kind == "file":
                entry |= {"size": change.size, "mode": f"{change.mode:04o}"}
                with open(paths.open_file(change.source), "rb") as file:
                    data = file.read(min(change.size, MAX_FILE, room))
                room -= len(data)
                if data or not change.size:
                    _write(f"{directory}/files/{number}", data)
                    entry["copy"] = f"files/{number}"
                entry["whole"] = len(data) == change.size
        except OSError as error:
            entry["error"] = error.strerror
        entries.append(entry)
    return {"changes": entries, "complete": not any(True for _ in changes)}


def _listing(path: str) -> list[str]:
    names = (
        (prefix + entry.name)[len(path) + 1 :]
        for prefix, _, entries in paths.walk(path, lambda _: None)
        for entry in entries
        if not entry.is_dir(follow_symlinks=False)
    )
    return sorted(name for name in names if name != _MANIFEST)


def _hash(path: str) -> str:
    """Empty for anything but a regular file that can be read."""
    try:
        with open(paths.open_file(path), "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return ""


def _write_json(path: str, fields: Mapping[str, object]) -> None:
    _write(path, json.dumps({"v": VERSION, **fields}, indent=1).encode() + b"\n")


def _write(path: str, data: bytes) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(data)
