"""Audit events in the Open Cybersecurity Schema Framework."""

import contextlib
import ipaddress
import os
import shlex
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import urlsplit

from sandbox_gateway.link.events import Event
from sandbox_tools.reports.events import host_of, time_of
from sandbox_tools.reports.outbound import number

VERSION = "1.6.0"
PROFILES = ["host", "security_control"]

Record = dict[str, Any]

_FILE, _PROCESS, _NETWORK, _HTTP, _DNS, _APPLICATION = 1001, 1007, 4001, 4002, 4003, 6002
_OTHER = 99
_METHODS = "CONNECT DELETE GET HEAD OPTIONS POST PUT TRACE PATCH".split()  # Activities 1 to 9.
_PRODUCT = {"name": "sandbox-gateway", "vendor_name": "sandbox-gateway"}
_MAPPED = {"v", "time", "sandbox", "policy", "kind", "decision", "reason", "hash", "seq"}
_MOST_RUNS = 100_000


def records(events: Iterable[Event], runs: dict[str, Event]) -> Iterator[Record]:
    """`runs` keeps the user and host that a sandbox's first events name, for its later ones."""
    for event in events:
        if "user" in event:
            runs[event["sandbox"]] = {"user": event["user"], "hostname": event.get("hostname", "")}
            if len(runs) > _MOST_RUNS:
                del runs[next(iter(runs))]
        yield _record(event, runs.get(event["sandbox"], {}))


def _record(event: Event, run: Event) -> Record:
    class_uid, activity, own = _class_of(event)
    allowed, moment, user = event["decision"] == "allow", time_of(event), run.get("user")
    alert = bool(event.get("violation") or event.get("leaks") or event.get("kind") == "quarantine")
    alert &= not event.get("probe")
    record = {
        "category_uid": class_uid // 1000,
        "class_uid": class_uid,
        "activity_id": activity,
        "type_uid": class_uid * 100 + activity,
        "time": round(moment.timestamp() * 1000) if moment else 0,
        "message": event["reason"],
        "severity_id": 3 if alert else 1 if allowed or event.get("probe") else 2,
        "is_alert": alert,
        "action_id": 1 if allowed else 2,
        "disposition_id": 3 if event.get("kind") == "quarantine" else 1 if allowed else 2,
        "policy": {"uid": event["policy"]},
        "actor": {"session": {"uid": event["sandbox"]}}
        | ({"user": {"name": user}} if user else {}),
        "device": {"type_id": 0, "name": run.get("hostname") or "unknown"},
        "metadata": {
            "version": VERSION,
            "profiles": PROFILES,
            "product": _PRODUCT,
            "uid": str(event.get("hash", "")),
            "sequence": number(event, "seq"),
            "correlation_uid": event["sandbox"],
            "event_code": str(event.get("kind", "")),
        },
        "unmapped": {name: value for name, value in event.items() if name not in _MAPPED},
        **own,
    }
    if activity == _OTHER:
        record["activity_name"] = str(event.get("method") or event.get("kind"))
    return record


def _class_of(event: Event) -> tuple[int, int, Record]:
    """The class, the activity and the fields that only this class has."""
    kind = event.get("kind")
    if "method" in event and "url" in event:
        return _http(event)
    if kind == "dns" and "host" in event:
        return _DNS, 1, {"query": {"hostname": event["host"]}, **_ends(event)}
    if kind in ("request", "reply", "tunnel", "tls", "dns", "stray"):
        refused = event["decision"] == "deny"
        return _NETWORK, 5 if refused else 6 if kind == "reply" else 1, _ends(event)
    if path := str(event.get("path", "")):
        return _FILE, _OTHER, {"file": {"name": os.path.basename(path), "path": path, "type_id": 0}}
    if event["domain"] == "process":
        process: Record = {"uid": event["sandbox"]}
        if isinstance(command := event.get("command"), list):
            process["cmd_line"] = shlex.join(map(str, command))
        if "program" in event:
            process["name"] = event["program"]
        ended = kind == "end" or (kind == "exec" and "status" in event)
        activity = 2 if ended else 1 if kind in ("start", "exec") else _OTHER
        status = {"exit_code": number(event, "status")} if "status" in event else {}
        return _PROCESS, activity, {"process": process, **status}
    return _APPLICATION, 3 if kind == "start" else _OTHER, {"app": _PRODUCT}


def _http(event: Event) -> tuple[int, int, Record]:
    method, fields = event["method"], _ends(event)
    fields["http_request"] = request = {"url": {"url_string": event["url"]}}
    if "status" in event:
        fields["http_response"] = {"code": number(event, "status")}
    if method not in _METHODS:
        return _HTTP, _OTHER, fields
    fields["http_request"] = request | {"http_method": method}
    return _HTTP, _METHODS.index(method) + 1, fields


def _ends(event: Event) -> Record:
    there: Record = {"name": host_of(event) or "unknown"}
    with contextlib.suppress(ValueError):
        if port := number(event, "port") or urlsplit(str(event.get("url", ""))).port:
            there["port"] = port
    with contextlib.suppress(ValueError):
        there["ip"] = str(ipaddress.ip_address(event.get("address") or host_of(event)))
    fields: Record = {"src_endpoint": {"uid": event["sandbox"]}, "dst_endpoint": there}
    if "sent" in event:
        fields["traffic"] = {
            "bytes_out": number(event, "sent"),
            "bytes_in": number(event, "received"),
        }
        fields["duration"] = number(event, "ms")
    return fields
