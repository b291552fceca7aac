"""A policy after sealing: resolved, frozen and hashed.

Everything that enforces a policy reads these types. They need only the standard library, so a
process that is handed a sealed policy pays for neither YAML nor pydantic.
"""

import hashlib
import json
from typing import Any, Literal, NamedTuple

from sandbox_policy.collector import paused_collector
from sandbox_policy.errors import PolicyError
from sandbox_policy.rules import Rule, parse_rule

SEAL_VERSION = 1
KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

# Fields newer than the first release. Each is left out of the JSON while it has its default, so
# that a policy which does not use it keeps its digest.
_NEWER = {
    "cloud",
    "root",
    "pass_own",
    "headers",
    "mounts",
    "mapped",
    "tunnel_send",
    "any_daemon",
    "debug",
}
_NEWER |= {"cloud", "leaks", "locked", "disk", "clipboard", "require", "ceilings"}

Api = Literal["anthropic", "openai", "gemini", "bedrock", "vertex", "azure"]
Runtime = Literal["namespaces", "gvisor", "microvm"]
Response = Literal["log", "quarantine", "rebuild"]


class Mount(NamedTuple):
    source: str  # A host path, shown at another. Both are absolute, and neither is a pattern.
    at: str
    write: bool = False


class Filesystem(NamedTuple):
    """Entries are absolute, and `paths` says what they cover. A run expands them once."""

    read: tuple[str, ...] = ()
    write: tuple[str, ...] = ()
    absent: tuple[str, ...] = ()
    programs: tuple[str, ...] = ()
    rootfs: str | None = None
    image: str | None = None
    home: str | None = None
    devices: tuple[str, ...] = ()
    mounts: tuple[Mount, ...] = ()


class Cloud(NamedTuple):
    vendor: str  # "aws", which has the next three, or "google" or "azure", which have the last.
    profile: str = ""
    region: str = ""
    service: str = ""
    scope: str = ""


class KeySource(NamedTuple):
    """Where the gateway reads a secret: one of the first three, or else a `cloud`'s login."""

    env: str | None = None
    file: str | None = None
    command: tuple[str, ...] = ()
    ttl: float = 300.0  # Seconds before a file or command is read again.
    cloud: Cloud | None = None  # Its library makes the key, from that source.

    @property
    def place(self) -> object:
        return self.env, self.file, self.command, self.cloud


class Credential(NamedTuple):
    env: str  # The variable that holds the placeholder inside.
    key: KeySource
    scopes: tuple[Rule, ...]  # Each reads `ANY,WS host/path -> allow`.
    header: str = "authorization"
    user: str | None = None  # If set, the secret goes as this user's basic password.
    pass_own: bool = False  # A credential that the command brings is sent as it is.

    @property
    def identity(self) -> object:
        """Which secret goes, and how. A ceiling must list the same."""
        return self.env, self.key.place, self.header, self.user


class Endpoint(NamedTuple):
    host: str
    port: int


class NetworkLimits(NamedTuple):
    """Per sandbox. Sizes are bytes and times are seconds."""

    header_size: int = 64 * KIB
    url_length: int = 16 * KIB
    connections: int = 1024
    streams: int = 128
    body: int = 32 * MIB  # Only for a body that must be read to be decided.
    idle: float = 300.0  # A connection with no request under way.
    reply: float = 900.0  # Silence from an upstream, before or within a reply.
    ask: float = 120.0
    log: int = 256 * MIB  # Added to an audit log in an hour.


class Leaks(NamedTuple):
    find: tuple[str, ...] = ("hidden",)  # And "patterns".
    action: str = "deny"  # Or "ask", or "log".
    canaries: tuple[KeySource, ...] = ()


class Network(NamedTuple):
    proxy: str = "embedded"
    rules: tuple[Rule, ...] = ()
    private: tuple[str, ...] = ()
    tunnels: tuple[Endpoint, ...] = ()
    publish: tuple[int, ...] = ()
    credentials: tuple[Credential, ...] = ()
    limits: NetworkLimits = NetworkLimits()
    mapped: tuple[tuple[int, int], ...] = ()  # Published under another number.
    tunnel_send: tuple[tuple[str, int, int], ...] = ()  # A tunnel's host, port and `send=`.
    leaks: Leaks | None = None
    locked: tuple[tuple[str, str, str], ...] = ()  # A lock file, a download in it, its hashes.

    @property
    def published(self) -> list[tuple[int, int]]:
        """Each port on the host, where 0 is any free one, and the port inside that it shows."""
        return [*((port, port) for port in self.publish), *self.mapped]


class Limits(NamedTuple):
    """For the whole process tree. Sizes are bytes and `time` is seconds."""

    cpu: float = 4.0
    memory: int = 4 * GIB
    pids: int = 2048
    open_files: int = 8192
    scratch: int = 2 * GIB
    time: float = 24 * 3600.0
    written: tuple[str, ...] = ()  # The fields that the file set: enforced, or no run.
    disk: int = 0  # If set, private files go on disk, and `scratch` is left with /dev/shm.


class Process(NamedTuple):
    daemons: tuple[str, ...] = ()  # Programs that may detach.
    env: tuple[str, ...] = ()  # Host variables passed in.
    values: tuple[tuple[str, str], ...] = ()  # Variables that the policy sets.
    allow_syscalls: tuple[str, ...] = ()
    deny_syscalls: tuple[str, ...] = ()
    limits: Limits = Limits()
    any_daemon: bool = False  # Every program may detach.
    debug: bool = False  # A process may trace the command's others.
    root: bool = False  # The command is uid 0, over a range of ids.
    clipboard: bool = False  # The command may set the terminal's clipboard.

    @property
    def may_detach(self) -> tuple[str, ...] | None:
        """The programs that init spares, or None for all."""
        return None if self.any_daemon else self.daemons


class Backend(NamedTuple):
    api: Api
    url: str  # As the API's SDK spells it, with no trailing slash. The next four are its parts.
    scheme: str
    host: str
    port: int
    path: str  # "" or "/v1".
    key: KeySource | None = None
    models: tuple[str, ...] = ()  # Globs.
    allow: tuple[str, ...] = ()  # Provider-side features.
    routes: tuple[Rule, ...] = ()  # Further routes, written `GET /v1/files` from the host's root.
    headers: tuple[str, ...] = ()  # Further request headers that pass, in lower case.


class Budget(NamedTuple):
    tokens: int = 100_000_000
    requests: int = 10_000


class Inference(NamedTuple):
    backends: tuple[Backend, ...] = ()
    budget: Budget = Budget()


class OnViolation(NamedTuple):
    filesystem: Response = "log"
    network: Response = "log"
    process: Response = "log"
    inference: Response = "log"


class Policy(NamedTuple):
    workdir: str
    runtime: Runtime = "namespaces"
    filesystem: Filesystem = Filesystem()
    network: Network = Network()
    process: Process = Process()
    inference: Inference = Inference()
    on_violation: OnViolation = OnViolation()
    digest: str = ""  # Set by `seal`.
    source: str | None = None  # The file it came from, which is not part of the seal.
    require: tuple[str, ...] = ()  # Of "cgroup", "landlock" and "log".
    ceilings: tuple[tuple[str, str], ...] = ()  # Each one's file, and its sealed JSON.
    bases: tuple[str, ...] = ()  # The files that it extends. No part of the seal either.

    @property
    def keys(self) -> list[KeySource]:
        """The source of each credential's and backend's key."""
        sources = [credential.key for credential in self.network.credentials]
        return sources + [backend.key for backend in self.inference.backends if backend.key]


def seal(policy: Policy) -> Policy:
    """Return `policy` with the SHA-256 of its canonical JSON as its digest."""
    return policy._replace(digest=hashlib.sha256(to_json(policy).encode()).hexdigest())


def to_json(policy: Policy) -> str:
    """The canonical text of a policy: the bytes that its digest covers."""
    fields = _plain(policy)
    del fields["digest"], fields["source"], fields["bases"]
    return json.dumps({"v": SEAL_VERSION, **fields}, sort_keys=True, separators=(",", ":"))


def from_json(text: str | bytes) -> Policy:
    """Read what `to_json` wrote. The digest is computed again, never taken on trust."""
    try:
        fields = json.loads(text)
        version = fields.pop("v")
        if version == SEAL_VERSION:
            with paused_collector():
                return seal(_typed(Policy, fields))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise PolicyError(
            f"this is not a sealed policy ({error!r})", "seal the policy file again"
        ) from None
    raise PolicyError(
        f"the sealed policy has version {version!r}, and this build reads {SEAL_VERSION}",
        "use the same release of sandbox-gateway on both sides",
    )


def _plain(value: Any) -> Any:
    if type(value) is Rule:
        return str(value)
    if hasattr(value, "_fields"):
        return {
            name: _plain(item)
            for name, item in value._asdict().items()
            if name not in _NEWER or item != value._field_defaults[name]
        }
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return value


def _typed(kind: Any, value: Any) -> Any:
    """Undo `_plain`, led by the annotations above."""
    if kind is Rule:
        return parse_rule(value)
    if isinstance(value, list):
        return tuple([_typed(kind.__args__[0], item) for item in value])
    if isinstance(value, dict):
        record = kind if hasattr(kind, "_fields") else kind.__args__[0]  # `X | None`
        return record(**{k: _typed(record.__annotations__[k], v) for k, v in value.items()})
    return value
