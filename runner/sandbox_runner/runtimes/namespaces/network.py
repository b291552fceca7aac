"""The veth between a sandbox and its edge namespace, which has no other link.

The supervisor configures both ends through netlink sockets that the keeper opened there. So
pyroute2 is imported once however many sandboxes a process makes, and never inside one.
"""

import errno
import os
import socket
import sys
from typing import Any

from pyroute2.netlink import NLM_F_ACK, NLM_F_CREATE, NLM_F_EXCL, NLM_F_REQUEST, rtnl
from pyroute2.netlink.rtnl.ifaddrmsg import ifaddrmsg
from pyroute2.netlink.rtnl.ifinfmsg import IFF_UP, ifinfmsg
from pyroute2.netlink.rtnl.ndmsg import NUD_PERMANENT, ndmsg
from pyroute2.netlink.rtnl.rtmsg import rtmsg

from sandbox_gateway.link.client import EDGE_ADDRESS, SANDBOX_ADDRESS
from sandbox_runner.errors import SandboxError

# The two indexes differ because the kernel then reports the carrier at once, not within a second.
_LOOPBACK, _EDGE, _AGENT = 1, 100, 101
_MAC = {_EDGE: "02:00:c6:12:00:01", _AGENT: "02:00:c6:12:00:02"}
_NEW = NLM_F_CREATE | NLM_F_EXCL
_MAIN_TABLE, _STATIC = 254, 4
_UNICAST, _LOCAL = 1, 2
_HOST_SCOPE = 254


def connect(edge: socket.socket, agent: socket.socket, agent_namespace: int) -> None:
    """`edge` and `agent` are netlink sockets in the two namespaces."""
    _make_veth(edge, agent_namespace)
    for netlink, index, address, peer, peer_address in (
        (edge, _EDGE, EDGE_ADDRESS, _AGENT, SANDBOX_ADDRESS),
        (agent, _AGENT, SANDBOX_ADDRESS, _EDGE, EDGE_ADDRESS),
    ):
        for each in (_LOOPBACK, index):
            up = _message(ifinfmsg, {}, index=each, flags=IFF_UP, change=IFF_UP)
            _request(netlink, rtnl.RTM_NEWLINK, 0, up)
        attributes = {"IFA_LOCAL": address, "IFA_ADDRESS": address}
        own = _message(ifaddrmsg, attributes, family=socket.AF_INET, prefixlen=30, index=index)
        _request(netlink, rtnl.RTM_NEWADDR, _NEW, own)
        # Learnt neighbours share one host-wide table, which a few hundred sandboxes would fill.
        attributes = {"NDA_DST": peer_address, "NDA_LLADDR": _MAC[peer]}
        fixed = _message(
            ndmsg, attributes, family=socket.AF_INET, ifindex=index, state=NUD_PERMANENT
        )
        _request(netlink, rtnl.RTM_NEWNEIGH, _NEW, fixed)
    # Every address is the edge's own, so a connection is accepted or reset, and never times out.
    _default_route(edge, {"RTA_OIF": _LOOPBACK}, type=_LOCAL, scope=_HOST_SCOPE)
    _default_route(agent, {"RTA_GATEWAY": EDGE_ADDRESS, "RTA_OIF": _AGENT}, type=_UNICAST)


def _make_veth(edge: socket.socket, agent_namespace: int) -> None:
    far = {"IFLA_IFNAME": "eth0", "IFLA_ADDRESS": _MAC[_AGENT], "IFLA_NET_NS_FD": agent_namespace}
    peer = {"index": _AGENT, **_nested(far)}
    kind = {"IFLA_INFO_KIND": "veth", "IFLA_INFO_DATA": _nested({"VETH_INFO_PEER": peer})}
    near = {"IFLA_IFNAME": "edge", "IFLA_ADDRESS": _MAC[_EDGE], "IFLA_LINKINFO": _nested(kind)}
    try:
        _request(edge, rtnl.RTM_NEWLINK, _NEW, _message(ifinfmsg, near, index=_EDGE))
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP:
            raise
        raise SandboxError(
            "cannot make the link to the gateway: this kernel has no veth module loaded",
            "run `sudo modprobe veth`, and list veth in /etc/modules-load.d/ to keep it",
        ) from None


def _default_route(netlink: socket.socket, attributes: dict[str, Any], **fields: int) -> None:
    route = _message(
        rtmsg, attributes, family=socket.AF_INET, table=_MAIN_TABLE, proto=_STATIC, **fields
    )
    _request(netlink, rtnl.RTM_NEWROUTE, _NEW, route)


def _nested(attributes: dict[str, Any]) -> dict[str, Any]:
    return {"attrs": [list(pair) for pair in attributes.items()]}


def _message(kind: Any, attributes: dict[str, Any], **fields: int) -> Any:
    message = kind()
    message.update({**fields, **_nested(attributes)})
    return message


def _request(netlink: socket.socket, kind: int, flags: int, message: Any) -> None:
    message["header"].update(type=kind, flags=NLM_F_REQUEST | NLM_F_ACK | flags)
    message.encode()
    netlink.send(message.data)
    # The acknowledgement is a 16-byte header, then a negated errno.
    if code := -int.from_bytes(netlink.recv(4096)[16:20], sys.byteorder, signed=True):
        raise OSError(code, os.strerror(code))
