"""The variables and the name-service files that a command finds."""

import posixpath
from collections.abc import Mapping
from typing import Protocol

from sandbox_gateway.link.client import EDGE_ADDRESS
from sandbox_policy.sealed import Policy
from sandbox_runner.plan.rights import Rights

_SYSTEM_PATH = ("/usr/local/bin", "/usr/bin", "/bin", "/usr/local/sbin", "/usr/sbin", "/sbin")
_JAVA = "JAVA_TOOL_OPTIONS"
_DEFAULTS = {
    "USER": "sandbox",
    "LOGNAME": "sandbox",
    "LANG": "C.UTF-8",
    # Or merely running npm or pip would make a request, which may be a violation.
    "NPM_CONFIG_UPDATE_NOTIFIER": "false",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    # A chown to an unmapped user fails with EINVAL, and fakeroot forgives only EPERM.
    "FAKEROOTDONTTRYCHOWN": "1",
}


class Facts(Protocol):
    env: dict[str, str]  # What the sandbox's files call for: PATH, HOME and an image's own.
    host_env: dict[str, str]


def environment(policy: Policy, facts: Facts, gateway: Mapping[str, str]) -> dict[str, str]:
    """Later sources win. The gateway's beat the host's, so a stand-in is never the real key."""
    passed = {name: facts.host_env[name] for name in policy.process.env if name in facts.host_env}
    sources = (_DEFAULTS, facts.env, passed, gateway, dict(policy.process.values))
    env = {name: value for source in sources for name, value in source.items()}
    # A list of flags, of which the last wins. Without the gateway's, a JVM would not trust it.
    if flags := [source[_JAVA] for source in sources if _JAVA in source]:
        env[_JAVA] = " ".join(flags)
    return env


def name_files() -> dict[str, bytes]:
    return {
        "/etc/hosts": b"127.0.0.1 localhost sandbox\n::1 localhost ip6-localhost ip6-loopback\n",
        "/etc/resolv.conf": f"nameserver {EDGE_ADDRESS}\n".encode(),
    }


def search_path(grants: Rights, host_path: Mapping[str, str]) -> str:
    """The host's PATH as far as the sandbox can see it, so that an active venv stays active.

    `host_path` gives the real path of each of its folders.
    """
    parents = set(map(posixpath.dirname, (*grants.rights, *grants.links)))
    visible = [entry for entry, real in host_path.items() if real in parents or grants.covers(real)]
    return ":".join(dict.fromkeys((*visible, *_SYSTEM_PATH)))
