"""The variables and the name-service files that a command finds."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from sandbox_gateway.link import EDGE_ADDRESS
from sandbox_runner.process import daemons

if TYPE_CHECKING:
    from sandbox_policy.sealed import Policy
    from sandbox_runner.filesystem import Tree


def environment(policy: Policy, tree: Tree, gateway: Mapping[str, str]) -> dict[str, str]:
    """Later sources win. The gateway's beat the host's, so a stand-in is never the real key."""
    return {
        "USER": "sandbox",
        "LOGNAME": "sandbox",
        "LANG": "C.UTF-8",
        **daemons.ENV,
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
