"""The targets that read what is on disk: policies, peers' files, paths, units and logs."""

import io
import json
import os
import tempfile
from contextlib import redirect_stderr, suppress
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

import yaml

from fuzz.targets import target
from sandbox_gateway.link.audit.reader import read_events
from sandbox_gateway.link.audit.verify import verify
from sandbox_policy.errors import PolicyError
from sandbox_policy.load.document import Document
from sandbox_policy.load.loader import parse_policy
from sandbox_policy.notices import notices
from sandbox_policy.paths import Pattern
from sandbox_policy.sealed import from_json, to_json
from sandbox_policy.units import format_size, parse_duration, parse_size
from sandbox_tools.authoring.peers.source import carry
from support.authoring import allowed, refused, write_log

_FILE = Path(f"/proc/self/fd/{os.memfd_create('input')}")
_POLICY = """\
filesystem: {read: &r [/usr, "~/a*"], absent: *r, home: h}
network:
  rules:
    - GET h/a?b=c -> allow  # why
  private: [10.0.0.0/8]
  tunnels: ["db:5432"]
  credentials: [{env: T, for: h/a, key: {command: "a 'b'", ttl: 1m}}]
process: {env: [A, {B: 1}], daemons: {allow: [a]}, limits: {memory: 512MB, cpu: 1.5}}
inference:
  backends: [{api: openai, url: "https://m/v1", models: [m], routes: [GET /v1/x]}]
"""


def _same(data, node):
    if isinstance(node, yaml.MappingNode):
        pairs = zip(data.items(), node.value, strict=True)
        return all(_same(k, key) and _same(v, value) for (k, v), (key, value) in pairs)
    if isinstance(node, yaml.SequenceNode):
        return all(_same(*pair) for pair in zip(data, node.value, strict=True))
    return data == node.value or (data is None and node.value.lower() in ("", "null"))


@target(_POLICY.encode(), json.dumps(yaml.safe_load(_POLICY), indent=1).encode())
def policies(data):
    """The data is what the library's own tree holds, and a policy that loads can be handed on."""
    text = data.decode(errors="replace")
    try:
        document = Document(text, "p")
        policy = parse_policy(text, workdir="/project")
    except PolicyError as error:
        assert error.fix and error.line
    else:
        assert _same(document.data, document.root)
        assert from_json(to_json(policy)).digest == policy.digest
        assert all(map(str.isprintable, notices(policy)))


@target(
    b'{"network":{"allowedDomains":["*.a.test:80"],"deniedDomains":["b.a.test"],'
    b'"deniedResolvedAddresses":["10.0.0.1"]},"filesystem":{"denyRead":["a/[bc]"],"allowWrite":["."]},'
    b'"credentials":{"envVars":[{"name":"T","mode":"mask","injectHosts":["c.test"]}]}}',
    b"version: 1\nnetwork_policies:\n  g:\n    binaries: [{path: /a}]\n    endpoints:\n"
    b"    - {host: h, port: 443, protocol: rest, deny_rules: [{path: /a/*/b}],\n"
    b"       rules: [{allow: {method: GET, path: /a/**, query: {q: {any: [a, b]}}}}]}\n"
    b"    - {host: g, ports: [80], protocol: graphql, path: /q, access: full}\n",
)
def peers(data):
    """Whatever is carried over loads."""
    _FILE.write_bytes(data)
    try:
        draft = carry(str(_FILE))
    except PolicyError as error:
        assert error.fix
    else:
        parse_policy(draft.text("peer"))


def _covers(parts, names):
    @cache
    def covers(p, n):
        if p == len(parts):
            return True
        if parts[p] == "**":
            return any(covers(p + 1, later) for later in range(n, len(names) + 1))
        glob = parts[p].replace("[", "[[]")
        return n < len(names) and fnmatchcase(names[n], glob) and covers(p + 1, n + 1)

    return covers(0, 0)


@target(b"a/**/b*c?/**/.env\0a/x/bcd/bxcd/.env/y", b"**/*a*b*/[c]/**\0ab/bab/[c]", b"*.*\0a.b\nc")
def path_patterns(data):
    """The matcher agrees with one that goes name by name."""
    parts, names = (
        [name for name in half.split("/") if name not in ("", ".")][:40]
        for half in data.decode(errors="replace").partition("\0")[::2]
    )
    found = Pattern("/" + "/".join(parts)).covers("".join(f"/{name}" for name in names))
    assert found == _covers(parts, names)


@target(b"512MB", b"1.5 GiB", b"64k", b"1h30m", b"90", b"2.5 days 3ms")
def units(data):
    text = data.decode(errors="replace")
    with suppress(PolicyError):
        size = parse_size(text)
        assert size >= 10**15 or parse_size(format_size(size)) == size
    with suppress(PolicyError):
        assert 0 <= parse_duration(text) < float("inf")


def _log():
    with tempfile.TemporaryDirectory() as folder:
        events = [allowed("GET https://h/a"), refused("POST https://h/\u00e9")]
        return write_log(Path(folder, "log"), events).read_bytes()


@target(_log())
def audit_logs(data):
    """A log that verifies can be read, and gives the events that were counted."""
    _FILE.write_bytes(data)
    verdict = events = None
    with suppress(PolicyError):
        verdict = verify(_FILE)
    with suppress(PolicyError), redirect_stderr(io.StringIO()):
        events = list(read_events(_FILE))
    assert all(event["decision"] in ("allow", "deny") for event in events or ())
    assert not verdict or verdict.faults or len(events) == verdict.events
