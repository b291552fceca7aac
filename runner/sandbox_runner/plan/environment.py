"""The variables and the name-service files that a command finds."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from sandbox_gateway.link.client import EDGE_ADDRESS

if TYPE_CHECKING:
    from sandbox_policy.sealed import Policy
    from sandbox_runner.workspace.tree import Tree

_SYSTEM_PATH = ("/usr/local/bin", "/usr/bin", "/bin", "/usr/local/sbin", "/usr/sbin", "/sbin")


def environment(policy: Policy, tree: Tree, gateway: Mapping[str, str]) -> dict[str, str]:
    """Later sources win. The gateway's beat the host's, so a stand-in is never the real key."""
    return {
        "PATH": _search_path(tree),
        "HOME": tree.home,
        "USER": "sandbox",
        "LOGNAME": "sandbox",
        "LANG": "C.UTF-8",
        # Or merely running npm or pip would make a request, which may be a violation.
        "NPM_CONFIG_UPDATE_NOTIFIER": "false",
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        **tree.env,
        **{name: os.environ[name] for name in policy.process.env if name in os.environ},
        **gateway,
        **dict(policy.process.values),
    }


def name_files() -> dict[str, bytes]:
    return {
        "/etc/hosts": b"127.0.0.1 localhost sandbox\n::1 localhost ip6-localhost ip6-loopback\n",
        "/etc/resolv.conf": f"nameserver {EDGE_ADDRESS}\n".encode(),
    }


def _search_path(tree: Tree) -> str:
    """The host's PATH as far as the sandbox can see it, so that an active venv stays active."""
    holding_a_grant = set(map(os.path.dirname, (*tree.grants.rights, *tree.grants.links)))
    visible = [
        entry
        for entry in filter(os.path.isabs, os.get_exec_path())
        if (real := os.path.realpath(entry)) in holding_a_grant or tree.grants.covers(real)
    ]
    return ":".join(dict.fromkeys((*visible, *_SYSTEM_PATH)))
