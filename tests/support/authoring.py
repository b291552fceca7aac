"""Policies, audit logs and command runs for the tests of the authoring tools."""

import os
import subprocess
import sys
from pathlib import Path

from sandbox_gateway.link.audit.writer import AuditWriter, open_log
from sandbox_policy.canonical import parse_url
from sandbox_policy.decider import Decider
from sandbox_policy.load.loader import policy_from_dict

COMMAND = str(Path(sys.executable).with_name("sandbox-gateway"))
EMPTY = {"version": 1, "filesystem": {}, "network": {}, "process": {}, "inference": {}}


def sealed(*rules, **domains):
    data = EMPTY | {key.replace("_", "-"): value for key, value in domains.items()}
    data["network"] = {"rules": list(rules), **data["network"]}
    return policy_from_dict(data, workdir="/project")


def action(policy, request):
    """What a policy does with "GET https://host/path"."""
    method, url = request.split()
    return Decider(policy).decide(method, *parse_url(url)).action


def allowed(request, **fields):
    method, _, url = request.partition(" ")
    event = {"kind": "request", "domain": "network", "decision": "allow", "policy": "p"}
    return event | {"reason": "allowed by a rule", "method": method, "url": url} | fields


def refused(request, **fields):
    verdict = {"decision": "deny", "reason": "no rule allows it", "violation": True}
    return allowed(request, **verdict | fields)


def write_log(path, events, sandbox="0123456789abcdef"):
    fd = open_log(path)
    writer = AuditWriter(fd, sandbox, "f" * 64)
    for event in events:
        writer.record({key: value for key, value in event.items() if key != "policy"})
    writer.close()
    os.close(fd)
    return path


def cli(*words, **options):
    command = [COMMAND, *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert "Traceback" not in done.stderr, done.stderr
    return done
