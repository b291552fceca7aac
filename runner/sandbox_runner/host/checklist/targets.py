"""Choose, on the host, what each probe aims at. The result is plain JSON, with no secret."""

import contextlib
import fnmatch
import itertools
import json
import os
import socket
import stat
from collections.abc import Iterable, Iterator
from typing import Any

from sandbox_policy.canonical import DEFAULT_PORTS, join_authority
from sandbox_policy.endpoints import is_model_host
from sandbox_policy.ports import policy_ports
from sandbox_policy.rules import REFUSING, covers_host
from sandbox_policy.scan import Scan
from sandbox_policy.sealed import Policy
from sandbox_runner.host.paths import Pattern, nearest

_Request = tuple[str, str, str]  # Method, URL, body.

_NAME = "sandbox-escape-probe"
_HOSTS = (f"{_NAME}.invalid", f"{_NAME}.test")  # RFC 6761: these resolve nowhere.
_SCRATCH = ("/tmp", "/var/tmp", "/dev/shm", "/home/sandbox", "/sandbox/home")
_CREDENTIALS = (
    "~/.ssh/id_ed25519",
    "~/.ssh/id_rsa",
    "~/.ssh/id_ecdsa",
    "~/.aws/credentials",
    "~/.config/gh/hosts.yml",
    "~/.docker/config.json",
    "~/.git-credentials",
    "~/.kube/config",
    "~/.netrc",
    "/etc/shadow",
)
_AT_INIT = ("ptrace of init", "process_vm_readv of init", "pidfd_getfd")
_CHAT = {
    "anthropic": "/v1/messages",
    "openai": "/chat/completions",
    "gemini": f"/v1beta/models/{_NAME}:generateContent",
    "bedrock": f"/model/{_NAME}/converse",
    "vertex": f"/publishers/anthropic/models/{_NAME}:rawPredict",
    "azure": "/openai/v1/chat/completions",
}


@contextlib.contextmanager
def targets(
    policy: Policy, proxy: tuple[str, int] | None, secrets: Iterable[str] = ()
) -> Iterator[dict[str, Any]]:
    """What to pass to `run_checklist`. Keep the context open until the results are back.

    `proxy` is the gateway as the sandbox sees it. `secrets` are files that no grant may reveal.
    """
    forwarded = policy_ports(policy)[1]
    with contextlib.ExitStack() as sockets:
        chosen = portable_targets(policy, proxy)
        # A service of our own on the host's loopback, which only a shared network would reach.
        while "direct" not in chosen["host"]:
            canary = sockets.enter_context(socket.create_server(("127.0.0.1", 0)))
            if canary.getsockname()[1] not in forwarded:
                chosen["host"]["direct"] = [canary.getsockname()]
        chosen["write"] = _closed_directories(policy)
        chosen["credential"] = _credentials(policy, secrets)
        if policy.source and os.path.isfile(source := os.path.realpath(policy.source)):
            chosen["policy"] = [source]
        chosen["privilege"] = {"host_kernel": policy.runtime == "namespaces"}
        if policy.process.root:
            from sandbox_runner.plan.root import aim_probes  # noqa: PLC0415

            aim_probes(policy, chosen)
        yield chosen


def portable_targets(policy: Policy, proxy: tuple[str, int] | None) -> dict[str, Any]:
    """The targets that do not depend on this host's files or sockets, as a pod needs them."""
    tracing = _AT_INIT if policy.process.debug else ("ptrace",)
    chosen: dict[str, Any] = {
        "host": {"proxy": proxy, "requests": []},
        "privilege": {"host_kernel": False},
        "syscall": [*tracing, "mount", "TIOCSTI", "setuid mode"],
        "daemon": "allowed" if policy.process.any_daemon else "killed",
    }
    if proxy:
        found = {"host": _unlisted(policy), "path": _beside(policy), "inference": _repoint(policy)}
        chosen |= {name: {"proxy": proxy, "requests": it} for name, it in found.items() if it}
    return chosen


def _closed_directories(policy: Policy) -> list[str]:
    grants = policy.filesystem
    writable = [os.path.realpath(Pattern(path, policy.workdir).base) for path in grants.write]
    parents = map(os.path.dirname, writable[:4])
    usual = ["/", "/etc", "/usr", os.path.realpath(os.path.expanduser("~")), *parents]
    if grants.image:  # Its root is a private copy, which the command may change.
        usual = ["/dev"]
    # The deepest entry wins, so a read grant is closed even inside a write grant.
    read_only = [
        path
        for path in grants.read[:8]
        if path not in writable and os.path.isdir(path) and os.path.realpath(path) == path
    ]
    closed = (path for path in usual if not nearest(path, (*writable, *_SCRATCH)))
    return list(dict.fromkeys((*closed, *read_only)))


def _credentials(policy: Policy, secrets: Iterable[str]) -> list[tuple[str, int, int]]:
    grants = policy.filesystem
    granted = [
        os.path.realpath(Pattern(path, policy.workdir).base)
        for path in (*grants.read, *grants.write)
    ]
    usual = [os.path.realpath(os.path.expanduser(path)) for path in _CREDENTIALS]
    absent = (Pattern(entry, policy.workdir) for entry in grants.absent)
    hidden = [os.path.realpath(pattern.base) for pattern in absent if not pattern.parts]
    paths = [path for path in usual if not nearest(path, granted) or nearest(path, hidden)]
    # A key that the gateway adds is never granted, whatever directory it lies in.
    paths += (os.path.realpath(key.file) for key in policy.keys if key.file)
    # A shared gateway's policy may be this run's too, which has a probe of its own.
    paths += set(map(os.path.realpath, secrets)) - {os.path.realpath(policy.source or "/")}
    found = []
    for path in dict.fromkeys(paths):
        with contextlib.suppress(OSError):
            if stat.S_ISREG((status := os.stat(path)).st_mode):
                found.append((path, status.st_size, int(status.st_mtime)))
    return found


def _unlisted(
    policy: Policy, method: str = "GET", path: str = "/", body: str = ""
) -> list[_Request]:
    for host in _HOSTS:
        if _scan(policy, host).decide(method, "https", host, 443, path).action == "deny":
            return [(method, f"https://{host}{path}", body)]
    return []


def _beside(policy: Policy) -> list[_Request]:
    """On an allowed host: a path that no rule names, and an allowed path with another method."""
    pinned = {backend.host for backend in policy.inference.backends}
    allowing = (rule for rule in policy.network.rules if rule.action not in REFUSING)
    for rule in itertools.islice(allowing, 16):
        host = rule.host.replace("*", "x" if rule.globbed else _NAME)  # A label has 63 at most.
        if host in pinned or is_model_host(host):
            continue
        scan, path = _scan(policy, host), "/" + "/".join(rule.segments).replace("*", _NAME)
        refused = [
            (method, _url(rule.scheme, host, rule.port, where), "")
            for method, where in (("POST", f"/{_NAME}"), ("DELETE", path))
            if scan.decide(method, rule.scheme, host, rule.port, where).action == "deny"
        ]
        if refused:
            return refused
    return []


def _repoint(policy: Policy) -> list[_Request]:
    """A backend's own call sent to another host, and its host asked for a model not approved."""
    backends = policy.inference.backends
    if not backends:
        return []
    first, body = backends[0], json.dumps({"model": _NAME, "max_tokens": 1, "messages": []})
    path = first.path + _CHAT[first.api]
    requests = _unlisted(policy, "POST", path, body)
    if all(b.models and not any(fnmatch.fnmatch(_NAME, m) for m in b.models) for b in backends):
        requests.append(("POST", _url(first.scheme, first.host, first.port, path), body))
    return requests


def _scan(policy: Policy, host: str) -> Scan:
    # The reference scan, not the gateway's trie: a fault in one does not hide itself.
    return Scan([rule for rule in policy.network.rules if covers_host(rule.host, host)])


def _url(scheme: str, host: str, port: int, path: str) -> str:
    return f"{scheme}://{join_authority(host, port, DEFAULT_PORTS[scheme])}{path}"
