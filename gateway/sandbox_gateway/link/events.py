"""Every kind and field that an audit event can have. A test holds docs/audit.md to this."""

from typing import Any, Literal, TypedDict

Kind = Literal[
    "request",
    "reply",
    "tunnel",
    "tls",
    "dns",
    "stray",
    "approval",
    "probe",
    "syscall",
    "daemon",
    "exec",
    "limit",
    "guard",
    "quarantine",
    "start",
    "seal",
    "attach",
    "end",
    "gateway",
    "worker",
    "gap",
    "rotate",
    "close",
]


class Event(TypedDict, total=False):
    """Built up in parts. One that is recorded has the first four."""

    kind: Kind
    domain: str
    decision: Literal["allow", "deny"]
    reason: str
    violation: bool
    response: str
    hint: str
    probe: bool
    quiet: bool
    count: int
    method: str
    url: str
    rule: str
    status: int
    error: str
    host: str
    port: int
    protocol: str
    sent: int
    received: int
    ms: int
    address: str
    query: bool
    refs: list[str]
    marked: list[str]
    leaks: list[str]
    model: str
    tokens: int
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    estimated: bool
    approval: str
    uid: int
    syscall: str
    program: str
    path: str
    results: dict[str, str]
    runtime: str
    user: str
    hostname: str
    workdir: str
    command: list[str]
    version: str
    sealed: str
    ceiling: str
    evidence: str
    manifest: str
    processes: list[list[Any]]
    changed: list[dict[str, object]]
    truncated: bool
    chains: list[str]
    signature: str
    previous: str
    key_added: bool
    altered: list[str]
    logged: dict[str, object]
    # The writer adds the rest.
    v: int
    time: str
    sandbox: str
    policy: str
    writer: str
    seq: int
    at: int
    hash: str
