"""The variables and the name-service files that a command finds."""

import posixpath
from collections.abc import Mapping
from typing import Protocol

from sandbox_gateway.link.client import EDGE_ADDRESS
from sandbox_policy.sealed import Policy
from sandbox_runner.plan.rights import Rights

_SYSTEM_PATH = ("/usr/local/bin", "/usr/bin", "/bin", "/usr/local/sbin", "/usr/sbin", "/sbin")


class Facts(Protocol):
    env: dict[str, str]  # What the sandbox's files call for: PATH, HOME and an image's own.
    host_env: dict[str, str]


def environment(policy: Policy, facts: Facts, gateway: Mapping[str, str]) -> dict[str, str]:
    """Later sources win. The gateway's beat the host's, so a stand-in is never the real key."""
    return {
        "USER": "sandbox",
        "LOGNAME": "sandbox",
        "LANG": "C.UTF-8",
        # Or merely running npm or pip would make a request, which may be a violation.
        "NPM_CONFIG_UPDATE_NOTIFIER": "false",
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        **facts.env,
        **{name: facts.host_env[name] for name in policy.process.env if name in facts.host_env},
        **gateway,
        **dict(policy.process.values),
    }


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
