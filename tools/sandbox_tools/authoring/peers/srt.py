"""sandbox-runtime's settings. There, all is readable unless denied, and any network deny wins."""

import ipaddress
import os
import re
from typing import Literal

from pydantic import ConfigDict, Field
from pydantic.alias_generators import to_camel

from sandbox_policy.errors import PolicyError
from sandbox_policy.paths import Pattern, sealed_entry
from sandbox_policy.protected import is_protected
from sandbox_tools.authoring.peers.draft import Draft, Section

# What sandbox-runtime keeps read-only in every writable folder.
_PROTECTED = (
    ".bashrc .bash_profile .zshrc .zprofile .profile .gitconfig .gitmodules .ripgreprc .mcp.json"
    " .vscode .idea .claude/commands .claude/agents .git/hooks .git/config"
).split()
_GLOB = re.compile(r"[*?\[]")


class _Camel(Section):
    model_config = ConfigDict(alias_generator=to_camel)


class _Filter(_Camel):
    domains: list[str] = []


class _Network(_Camel):
    allowed_domains: list[str] = []
    denied_domains: list[str] = []
    denied_resolved_addresses: list[str] = []
    strict_allowlist: bool = True
    mitm_proxy: _Filter | None = None
    http_proxy_port: int | None = None


class _Filesystem(_Camel):
    deny_read: list[str] = []
    allow_read: list[str] = []
    allow_write: list[str] = []
    deny_write: list[str] = []


class _Secret(_Camel):
    name: str = ""
    path: str = ""
    mode: Literal["deny", "mask"]
    inject_hosts: list[str] | None = None


class _Credentials(_Camel):
    env_vars: list[_Secret] = []
    files: list[_Secret] = []


class Settings(_Camel):
    network: _Network
    filesystem: _Filesystem
    credentials: _Credentials = Field(default_factory=_Credentials)


def carry(settings: Settings, *, strict: bool) -> Draft:
    draft = Draft()
    hidden = [secret.path for secret in settings.credentials.files]
    _paths(draft, settings.filesystem, hidden, strict)
    _hosts(draft, settings.network)
    _secrets(draft, settings)
    draft.leave_others(settings)
    return draft


def _paths(draft: Draft, rights: _Filesystem, secret_files: list[str], strict: bool) -> None:
    denied = [_path(path) for path in rights.deny_read + secret_files]
    reopened = [_path(path) for path in rights.allow_read if not _GLOB.search(_path(path))]
    frozen = [_path(path) for path in rights.deny_write]

    def readable(path: str) -> bool:
        return all(
            any(_within(path, r) and _within(r, d) for r in reopened)
            for d in denied
            if _within(path, d)
        )

    writes = []
    for path in map(_path, rights.allow_write):
        if _GLOB.search(path):
            draft.leave(f"allowWrite {path}", "sandbox-runtime skips write patterns on Linux")
        elif path == "/tmp":
            draft.leave("allowWrite /tmp", "the sandbox has a private /tmp")
        elif not readable(path) or any(_within(path, f) for f in frozen):
            draft.leave(f"allowWrite {path}", "denyRead or denyWrite covers it")
        else:
            writes.append(path)
    kept = [path for path in frozen if any(_within(path, w) for w in writes)]
    if strict:
        for path in writes:
            draft.leave(f"allowWrite {path}", "it would let a denyWrite name be created")
        reopened, writes = reopened + writes, []
    if writes:
        draft.warnings.append(
            "denyWrite, and the shell and editor files that sandbox-runtime always guards, are"
            " read-only here if they exist at the start; a missing one can be created."
            " --strict carries no write grant"
        )
    guarded = [f"**/{name}" for name in _PROTECTED if not is_protected(f"/{name}", "/")]
    if not any(_within(".", path) for path in writes):
        guarded = []

    system = draft.policy["filesystem"]["read"]
    system[:] = filter(readable, system)
    reads = [path for path in [".", *reopened] if readable(path) and path not in writes]
    for path in reads:
        # A deeper `read` entry would take away the right to write.
        if not any(_within(path, w) for w in writes):
            draft.add("filesystem", "read", path)
    for path in [*filter(readable, kept), *guarded] if writes else []:
        draft.add("filesystem", "read", path)
    for path in writes:
        draft.add("filesystem", "write", path)
    for path in denied:
        inner = [grant for grant in reads + writes if _within(grant, path)]
        # What no grant shows need not be hidden, which lets the grants inside it stand.
        shown = any(_within(path, grant) for grant in system + reads + writes)
        if shown or _GLOB.search(path) or not inner:
            draft.add("filesystem", "absent", path)
            for grant in inner:
                draft.leave(f"allowRead {grant}", f"nothing reopens a part of the absent {path}")
    for path in rights.allow_read:
        if _GLOB.search(_path(path)):
            draft.leave(f"allowRead {path}", "a pattern cannot reopen an absent path")
    draft.leave("reading all other files", "list what the command needs under filesystem.read")


def _path(path: str) -> str:
    if not path:
        raise PolicyError("a path is empty", "remove it")
    # A class such as [ab] becomes `?`, which matches no less.
    return os.path.normpath(re.sub(r"\[[^\]/]+\]", "?", path.removesuffix("/**") or "/"))


def _within(path: str, folder: str) -> bool:
    path, folder, *plain = (
        os.path.abspath(os.path.expanduser(p)) for p in (path, folder, ".", "~")
    )
    return Pattern(sealed_entry(folder, *plain)).covers(path)


def _hosts(draft: Draft, network: _Network) -> None:
    denied = [_split(entry) for entry in network.denied_domains]
    if network.mitm_proxy:
        draft.leave("network.mitmProxy", "its filter cannot be read, so its domains are denied")
        denied += [_split(entry) for entry in network.mitm_proxy.domains]
    if network.http_proxy_port:
        draft.leave(
            "network.httpProxyPort", "that proxy's filter cannot be read: no host is allowed"
        )
        denied.append(("*", None))
    for text in network.denied_resolved_addresses:
        try:
            block = ipaddress.ip_network(text, strict=False)
        except ValueError as error:
            raise PolicyError(str(error), "correct network.deniedResolvedAddresses") from None
        if block.num_addresses == 1:
            denied.append((f"[{block[0]}]" if block.version == 6 else str(block[0]), None))
        elif block.is_global:
            draft.leave(
                f"deniedResolvedAddresses {text}", "no rule denies a range: no host is allowed"
            )
            denied.append(("*", None))
    if not network.strict_allowlist:
        draft.leave(
            "network.strictAllowlist: false", "nobody is asked about a host that is not listed"
        )
    allowed, closed = [], {port for host, port in denied if host == "*"}
    for entry in network.allowed_domains:
        host, port = _split(entry)
        if closed & {None, port or 443}:
            draft.leave(f"allowedDomains {entry}", "a deny of every host covers it")
        else:
            allowed.append((host, port or 443))
    ports = sorted({port for _, port in allowed})
    for host, only in denied:
        for port in ports:
            if host != "*" and only in (None, port):
                draft.deny("ANY", host, port, "/")
    for host, port in allowed:
        draft.allow("ANY", host, port, "/")
    if allowed:
        draft.leave("other ports and protocols", "add WS rules, or `tunnels` for plain TCP")
        draft.leave("private addresses", "list the ranges that you need under network.private")


def _split(entry: str) -> tuple[str, int | None]:
    host, colon, port = entry.rpartition(":")
    return (host, int(port)) if colon and port.isdecimal() else (entry, None)


def _secrets(draft: Draft, settings: Settings) -> None:
    for secret in settings.credentials.files:
        if secret.mode == "mask":
            draft.leave(f"the mask on {secret.path}", "the file is absent instead")
    for secret in settings.credentials.env_vars:
        passed = draft.policy["process"]["env"]
        passed[:] = [name for name in passed if name != secret.name]
        if secret.mode == "deny":
            continue
        if secret.others():
            draft.leave(f"credential {secret.name}", f"{secret.others()[0]} has no counterpart")
            continue
        hosts = secret.inject_hosts
        scopes = [f"{h}/" for h in (settings.network.allowed_domains if hosts is None else hosts)]
        draft.add("network", "credentials", {"env": secret.name, "for": scopes})
