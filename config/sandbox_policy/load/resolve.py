"""From a well-shaped policy file to a sealed policy: spellings, defaults and consistency."""

import os
import re
import shlex
from collections.abc import Callable, Iterable, Sequence
from difflib import get_close_matches
from ipaddress import ip_network
from typing import Any, TypeVar

from sandbox_policy import sealed
from sandbox_policy.apis import FEATURES
from sandbox_policy.canonical import is_loopback, parse_url, split_authority
from sandbox_policy.clouds import secret_variables
from sandbox_policy.endpoints import cannot_be_named, never_passes
from sandbox_policy.errors import PolicyError, UrlError
from sandbox_policy.listable import allowable, deniable
from sandbox_policy.load import clouds, model
from sandbox_policy.options import parse_send
from sandbox_policy.paths import sealed_entry
from sandbox_policy.ports import policy_ports, service
from sandbox_policy.rules import Rule, covers_host, parse_rule
from sandbox_policy.units import format_size

T = TypeVar("T")
Place = tuple[str | int, ...]  # The keys and indexes that lead to a value in the file.

_PROVIDER_URLS = {
    "anthropic": "https://api.anthropic.com",
    "openai": "https://api.openai.com/v1",
    "gemini": "https://generativelanguage.googleapis.com",
}
_CLOUD_URLS = {  # Only examples.
    "bedrock": "https://bedrock-runtime.us-east-1.amazonaws.com",
    "vertex": "https://aiplatform.googleapis.com/v1/projects/my-project/locations/global",
    "azure": "https://my-resource.openai.azure.com",
}
_REFERENCE = (
    r"docker://(\w[\w.-]*(:\d+)?/)?[a-z0-9][a-z0-9._/-]*(:\w[\w.-]*)?(@sha256:[0-9a-f]{64})?"
)
_MIN_DISK = 16 * sealed.MIB
_MIN_MEMORY = 16 * sealed.MIB
_HEADER_NAME = re.compile(r"[a-z0-9_-]+")
_FRAMING_HEADERS = ("host", "content-length", "transfer-encoding", "connection", "upgrade")


class PlacedError(Exception):
    """An error whose line the loader has yet to look up."""

    def __init__(self, place: Place, cause: str, fix: str) -> None:
        self.place, self.cause, self.fix = place, cause, fix


def resolve(file: model.PolicyFile, workdir: str) -> sealed.Policy:
    policy = sealed.Policy(
        workdir,
        file.runtime,
        _filesystem(file.filesystem, workdir),
        _network(file.network, workdir),
        _process(file.process),
        _inference(file.inference, workdir),
        sealed.OnViolation(**_written(file.on_violation)),
        require=_set(file.require),
    )
    _check_exits(policy)
    _check_root(policy)
    _check_secrets_stay_out(policy)
    return sealed.seal(policy)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    names = sorted(choices)
    close = get_close_matches(word.lower(), names, n=1)
    return f"did you mean `{close[0]}`?" if close else f"use one of: {', '.join(names)}"


def _at(place: Place, read: Callable[..., T], *values: Any) -> T:
    try:
        return read(*values)
    except PolicyError as error:
        raise PlacedError(place, error.cause, error.fix) from None
    except PlacedError as error:
        raise PlacedError((*place, *error.place), error.cause, error.fix) from None


def _each(place: Place, read: Callable[..., T], items: list[Any], *more: Any) -> tuple[T, ...]:
    return tuple(_at((*place, index), read, item, *more) for index, item in enumerate(items))


def _set(items: Iterable[Any]) -> tuple[Any, ...]:
    """Where order and repeats mean nothing, they do not change the seal."""
    return tuple(sorted(set(items)))


def _written(section: model.Section | None) -> dict[str, Any]:
    return {name: value for name, value in section or () if value is not None}


def _path(text: str, workdir: str) -> str:
    if text.startswith("$"):
        raise PolicyError("variables are not expanded in paths", "write ~ or the path itself")
    expanded = os.path.expanduser(text)
    if expanded.startswith("~"):
        raise PolicyError(f"{text!r} names no user's home", "write ~/ or the path itself")
    return "/" + os.path.normpath(os.path.join(workdir, expanded)).lstrip("/")


def _entry(text: str, workdir: str) -> str:
    """A path that may be a pattern. The names of the project and of a home are never one."""
    homes = (os.path.expanduser(name) for name in ("~", text.partition("/")[0]) if name[:1] == "~")
    return sealed_entry(_path(text, workdir), workdir, *filter(os.path.isabs, homes))


def _filesystem(section: model.Filesystem, workdir: str) -> sealed.Filesystem:
    def paths(key: str, read: Callable[[str, str], str] = _entry) -> tuple[str, ...]:
        return _set(_each(("filesystem", key), read, getattr(section, key), workdir))

    def root(key: str, read: Callable[[str, str], str] = _path) -> str | None:
        text = getattr(section, key)
        return _at(("filesystem", key), read, text, workdir) if text else None

    if section.rootfs and section.image:
        raise PlacedError(("filesystem", "image"), "rootfs is set too", "keep one of the two")
    if section.home and not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}", section.home):
        raise PlacedError(
            ("filesystem", "home"),
            f"{section.home!r} is not a name for a private home",
            "use letters, digits, dots and dashes, as in `home: claude`; it is not a path",
        )
    write = paths("write")
    return sealed.Filesystem(
        read=tuple(path for path in paths("read") if path not in write),
        write=write,
        absent=paths("absent"),
        programs=paths("programs", lambda text, cwd: _path(text, cwd) if "/" in text else text),
        rootfs=root("rootfs"),
        image=root("image", _image),
        home=section.home,
        devices=paths("devices", _device),
        mounts=_mounts(section.mounts, workdir),
    )


def _image(text: str, workdir: str) -> str:
    """A run pulls a reference, and seals the policy again with its digest."""
    if not re.match(r"[\w-]+://", text):
        return _path(text, workdir)
    if len(text) > 1024 or not re.fullmatch(_REFERENCE, text, re.ASCII):
        raise PolicyError(
            f"{text!r} is not a reference to an image",
            "write docker://REGISTRY/NAME:TAG, or docker://REGISTRY/NAME@sha256:DIGEST",
        )
    return text


def _mounts(entries: list[model.Mount], workdir: str) -> tuple[sealed.Mount, ...]:
    found: dict[str, sealed.Mount] = {}

    def plain(text: str) -> str:
        if "*" in text or "?" in text:
            raise PolicyError(f"{text!r} is a pattern, and a mount is one path", "name it in full")
        return _path(text, workdir)

    def add(entry: model.Mount) -> None:
        source, at = _at(("from",), plain, entry.from_), _at(("at",), plain, entry.at)
        mount = sealed.Mount(source, at, entry.write)
        if found.setdefault(at, mount) != mount:
            raise PlacedError(("at",), f"two mounts are at {at}", "keep one")

    _each(("filesystem", "mounts"), add, entries)
    return _set(found.values())


def _device(text: str, workdir: str) -> str:
    path = _path(text, workdir)
    if not path.startswith("/dev/"):
        raise PolicyError(f"{text!r} is not under /dev", "write it like /dev/nvidia0")
    return path


def _network(section: model.Network, workdir: str) -> sealed.Network:
    shown: dict[int, int] = {}
    for index, (host, inside) in enumerate(section.publish):
        if host and shown.setdefault(host, inside) != inside:
            cause = f"port {host} of the host would show both {shown[host]} and {inside}"
            raise PlacedError(("network", "publish", index), cause, "give each its own, or 0")
    tunnels: dict[sealed.Endpoint, int] = {}
    for index, (at, most) in enumerate(_each(("network", "tunnels"), _tunnel, section.tunnels)):
        if tunnels.setdefault(at, most) != most:
            cause = f"the tunnel to {at.host}:{at.port} is listed twice, with different `send=`"
            raise PlacedError(("network", "tunnels", index), cause, "keep one")
    rules = _each(("network", "rules"), parse_rule, section.rules)
    locks = {name: index for index, rule in enumerate(rules) for name in rule.lock}
    locked = [_at(("network", "rules", n), _lock, name, workdir) for name, n in locks.items()]
    return sealed.Network(
        proxy="embedded" if section.proxy.lower() == "embedded" else section.proxy,
        rules=rules,
        locked=_set(row for rows in locked for row in rows),
        private=_set(_each(("network", "private"), _range, section.private)),
        tunnels=_set(tunnels),
        tunnel_send=_set((*at, most) for at, most in tunnels.items() if most),
        publish=_set(host for host, inside in section.publish if host == inside),
        mapped=_set((host, inside) for host, inside in section.publish if host != inside),
        credentials=_each(("network", "credentials"), _credential, section.credentials, workdir),
        limits=sealed.NetworkLimits(**_written(section.limits)),
        leaks=_at(("network", "leaks"), _leaks, section.leaks, workdir) if section.leaks else None,
    )


def _leaks(section: model.Leaks, workdir: str) -> sealed.Leaks:
    def canary(entry: model.Canary) -> sealed.KeySource:
        if bool(entry.env) == bool(entry.file):
            raise PolicyError("a canary needs one source", "write `{env: NAME}` or `{file: PATH}`")
        return _key(model.Key.model_construct(env=entry.env, file=entry.file), workdir)

    if not (section.find or section.canaries):
        raise PolicyError("this looks for nothing", "write `find: [hidden]`, or remove `leaks`")
    canaries = sorted(set(_each(("canaries",), canary, section.canaries)), key=str)
    return sealed.Leaks(_set(section.find), section.action, tuple(canaries))


def _lock(name: str, workdir: str) -> list[tuple[str, str, str]]:
    from sandbox_policy.load.locks import read_lock  # noqa: PLC0415

    return read_lock(name, _path(name, workdir))


def _range(text: str) -> str:
    try:
        return str(ip_network(text))
    except ValueError as error:
        raise PolicyError(str(error), "write a range like 10.1.0.0/16") from None


def _tunnel(text: str) -> tuple[sealed.Endpoint, int]:
    """With its `send=`, or 0."""
    fix = "write an exact host and port, like db.example.com:5432, and then send=1MiB if wanted"
    text, _, option = " ".join(text.split()).partition(" ")
    name, _, size = option.partition("=")
    if option and name.lower() != "send":
        raise PolicyError(f"{option!r} is not an option of a tunnel", fix)
    try:
        host, port = split_authority(text, 0)
    except UrlError as error:
        raise PolicyError(str(error), fix) from None
    if not port:
        raise PolicyError(f"the tunnel {text!r} has no port", fix)
    return sealed.Endpoint(host, port), parse_send(size) if option else 0


def _variable(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        # The text is not repeated: a secret pasted in place of its variable's name ends up here.
        raise PolicyError("this is not a variable's name", "write the name alone, like API_TOKEN")
    return name


def _key(
    key: model.Key, workdir: str, hosts: Sequence[str] = (), api: str | None = None
) -> sealed.KeySource:
    sources = sum(source is not None for source in (key.env, key.file, key.command))
    if sources > 1 or not (sources or key.cloud):
        raise PolicyError("a key needs one source", "set exactly one of env, file and command")
    try:
        command = shlex.split(key.command) if isinstance(key.command, str) else key.command
    except ValueError as error:
        raise PolicyError(f"the command cannot be split ({error})", "close its quotes") from None
    if command == []:
        raise PolicyError("the command is empty", "name a program that prints the key")
    source = sealed.KeySource(
        key.env and _variable(key.env), key.file and _path(key.file, workdir), tuple(command or ())
    )
    return source._replace(ttl=key.ttl or source.ttl, cloud=clouds.cloud(key, hosts, api))


def _credential(entry: model.Credential, workdir: str) -> sealed.Credential:
    env, header = _at(("env",), _variable, entry.env), entry.header.lower()
    if not _HEADER_NAME.fullmatch(header) or header in _FRAMING_HEADERS:
        raise PlacedError(
            ("header",), f"{entry.header!r} cannot carry a credential", "name one like X-Api-Key"
        )
    scopes = _each(("for",), _scope, entry.for_)
    hosts = [scope.host for scope in scopes]
    key = _at(("key",), _key, entry.key, workdir, hosts) if entry.key else sealed.KeySource(env)
    if key.cloud and key.cloud.vendor == "aws":
        if entry.user or entry.pass_own or header != "authorization":
            cause = "a signature has its own headers, and replaces any other"
            raise PlacedError(("key",), cause, "remove `header`, `user` and `pass-own`")
    return sealed.Credential(env, key, scopes, header, entry.user, entry.pass_own)


def _scope(text: str) -> Rule:
    if len(text.split()) != 1:
        raise PolicyError(f"{text!r} is not a scope", "write it like api.example.com/repos")
    scope = parse_rule(f"ANY,WS {text} -> allow")
    _check_private_wire(scope.scheme, scope.host)
    return scope


def _check_private_wire(scheme: str, host: str) -> None:
    if scheme != "https" and not is_loopback(host):
        raise PolicyError(
            f"a secret would go to {host} unencrypted", "use https://, or a server on localhost"
        )


def _process(section: model.Process) -> sealed.Process:
    variables: dict[str, str | None] = {}

    def add_variable(text: str) -> None:
        name, equals, value = text.partition("=")
        setting = value if equals else None
        if variables.setdefault(_variable(name), setting) != setting:
            raise PolicyError(f"{name} is given twice", "keep one")

    _each(("process", "env"), add_variable, section.env)
    syscalls = _written(section.syscalls)
    allow, deny = (
        _set(_each(("process", "syscalls", key), check, [n.lower() for n in syscalls.get(key, ())]))
        for key, check in (("allow", allowable), ("deny", deniable))
    )
    if both := set(allow) & set(deny):
        raise PlacedError(
            ("process", "syscalls"), f"{min(both)} is both allowed and denied", "keep one"
        )
    return sealed.Process(
        daemons=_set(section.daemons.allow if section.daemons else ()),
        env=_set(name for name, value in variables.items() if value is None),
        values=_set(item for item in variables.items() if item[1] is not None),
        allow_syscalls=allow,
        deny_syscalls=deny,
        limits=_limits(_written(section.limits)),
        any_daemon=isinstance(section.daemons, model.EveryDaemon),
        debug=section.debug,
        clipboard=section.clipboard,
        root=section.user == "root",
    )


def _check_root(policy: sealed.Policy) -> None:
    if policy.process.root and not (policy.filesystem.image or policy.filesystem.rootfs):
        raise PlacedError(
            ("process", "user"),
            "root is only for an image: the host's own programs are not its to change",
            "add filesystem.image or filesystem.rootfs, or remove this line",
        )
    if "chroot" in policy.process.allow_syscalls and not policy.process.root:
        raise PlacedError(
            ("process", "syscalls", "allow"),
            "chroot cannot be listed: only root can use it",
            "remove it from the list, or write `user: root` under process",
        )


def _limits(written: dict[str, Any]) -> sealed.Limits:
    limits = sealed.Limits(**written, written=_set(written))
    if limits.memory < _MIN_MEMORY:
        raise PlacedError(
            ("process", "limits", "memory"),
            f"nothing can run in {format_size(limits.memory)}",
            f"give at least {format_size(_MIN_MEMORY)}, with its unit",
        )
    if "disk" in written and limits.disk < _MIN_DISK:
        raise PlacedError(
            ("process", "limits", "disk"),
            f"no filesystem fits in {format_size(limits.disk)}",
            f"give at least {format_size(_MIN_DISK)}, with its unit",
        )
    if "scratch" not in written:
        return limits._replace(scratch=min(limits.scratch, limits.memory // 2))
    if limits.scratch >= limits.memory:
        raise PlacedError(
            ("process", "limits", "scratch"),
            f"scratch files live in memory, and memory is {format_size(limits.memory)}",
            "make scratch smaller than memory, or raise memory",
        )
    return limits


def _inference(section: model.Inference, workdir: str) -> sealed.Inference:
    backends = _each(("inference", "backends"), _backend, section.backends, workdir)
    return sealed.Inference(backends, sealed.Budget(**_written(section.budget)))


def _backend(entry: model.Backend, workdir: str) -> sealed.Backend:
    usual = (_PROVIDER_URLS | _CLOUD_URLS)[entry.api]
    fix = f"write it like {usual}"
    try:
        url = parse_url(entry.url or usual)
    except UrlError as error:
        raise PlacedError(("url",), str(error), fix) from None
    if url.query:
        raise PlacedError(("url",), "a base URL has no query", fix)
    if entry.key:
        _at(("url",), _check_private_wire, url.scheme, url.host)
    url = url._replace(path=url.path.rstrip("/"))
    if entry.api in _CLOUD_URLS:
        _at(("url",), clouds.check_url, entry.api, url.path if entry.url else None, usual)

    def feature(name: str) -> str:
        if name.lower() not in FEATURES[entry.api]:
            raise PolicyError(
                f"{name!r} is not a feature of the {entry.api} API",
                did_you_mean(name, FEATURES[entry.api]),
            )
        return name.lower()

    def route(text: str) -> Rule:
        words = text.split()
        if len(words) != 2 or not words[1].startswith("/"):
            raise PolicyError(f"{text!r} is not a route", "write it like `GET /v1/files`")
        return parse_rule(f"{words[0]} {url._replace(path='')}{words[1]} -> allow")

    return sealed.Backend(
        entry.api,
        str(url),
        *url[:4],
        key=_at(("key",), _key, entry.key, workdir, [url.host], entry.api) if entry.key else None,
        models=_set(entry.models),
        allow=_set(_each(("allow",), feature, entry.allow)),
        routes=_each(("routes",), route, entry.routes),
        headers=_set(_each(("headers",), _passed_header, entry.headers)),
    )


def _passed_header(text: str) -> str:
    name = text.lower()
    if not _HEADER_NAME.fullmatch(name):
        raise PolicyError("this is not a header's name", "write one whole name, like X-Session-Id")
    if name in _FRAMING_HEADERS:
        raise PolicyError(f"the gateway writes {text} itself", "remove it")
    if why := never_passes(name):
        raise PolicyError(f"{text} cannot pass, since it {why}", "remove it")
    return name


def _check_exits(policy: sealed.Policy) -> None:
    """No rule or tunnel may open what another part of the policy means to keep narrow."""
    network = policy.network
    pinned = {service(backend.host, backend.port) for backend in policy.inference.backends}
    first_allow: dict[tuple[str, int], int] = {}
    marks = {name for rule in network.rules for name in rule.marks}
    for index, rule in enumerate(network.rules):
        if rule.ask_after and (unset := sorted(set(rule.ask_after) - marks)):
            raise PlacedError(
                ("network", "rules", index),
                f"no rule has `marks={unset[0]}`, so this one would never ask",
                f"put marks={unset[0]} on each rule that reads untrusted content",
            )
        if rule.action == "allow":
            first_allow.setdefault((rule.host, rule.port), index)
    for (host, port), index in first_allow.items():
        if service(host, port) in pinned:
            raise PlacedError(
                ("network", "rules", index),
                f"a rule cannot open {host}, which is a pinned inference backend",
                "remove the rule; list further routes in the backend's `routes`",
            )
        if host[0] != "*" and cannot_be_named(host):
            raise PlacedError(
                ("network", "rules", index),
                f"a rule cannot open {host}, which is a model host",
                "remove the rule, and approve the host under inference.backends",
            )
    for tunnel in network.tunnels:
        name, port = service(*tunnel)
        if (name, port) in pinned or cannot_be_named(name):
            clash = "is an inference host"
        elif any(
            rule.port == port and covers_host(service(rule.host, port)[0], name)
            for rule in network.rules
        ):
            clash = "has an HTTP rule"
        else:
            continue
        raise PlacedError(
            ("network", "tunnels"),
            f"{tunnel.host}:{port} {clash}, which a tunnel would bypass unread",
            "remove the tunnel",
        )
    published = {port for pair in network.published for port in pair}
    if both := published.intersection(policy_ports(policy)[1] if published else ()):
        raise PlacedError(
            ("network", "publish"),
            f"port {min(both)} is also a port of the host that the sandbox may reach",
            "publish another port",
        )


def _check_secrets_stay_out(policy: sealed.Policy) -> None:
    secret = {name for key in policy.keys for name in secret_variables(key)}
    for name in policy.process.env:
        if name in secret:
            raise PlacedError(
                ("process", "env"),
                f"{name} holds a real key, and this would pass it into the sandbox",
                "remove it here; the sandbox gets a placeholder, and the gateway adds the key",
            )
