"""The veth between a sandbox and its edge namespace, which has no other link.

The supervisor configures both ends through netlink sockets that the keeper opened there. So
pyroute2 is imported once however many sandboxes a process makes, and never inside one.
"""

import errno
import socket
from typing import Any

from pyroute2.netlink import NLM_F_CREATE, NLM_F_EXCL, rtnl
from pyroute2.netlink.rtnl.ifaddrmsg import ifaddrmsg
from pyroute2.netlink.rtnl.ifinfmsg import IFF_UP, ifinfmsg
from pyroute2.netlink.rtnl.ndmsg import NUD_PERMANENT, ndmsg
from pyroute2.netlink.rtnl.rtmsg import rtmsg

from sandbox_gateway.link.client import EDGE_ADDRESS, SANDBOX_ADDRESS
from sandbox_runner.errors import SandboxError
from sandbox_runner.runtimes.namespaces.pyroute import build, nested, request

# The two indexes differ because the kernel then reports the carrier at once, not within a second.
_LOOPBACK, _EDGE, _INNER = 1, 100, 101
_MAC = {_EDGE: "02:00:c6:12:00:01", _INNER: "02:00:c6:12:00:02"}
_NEW = NLM_F_CREATE | NLM_F_EXCL
_MAIN_TABLE, _STATIC = 254, 4
_UNICAST, _LOCAL = 1, 2
_HOST_SCOPE = 254


def connect(edge: socket.socket, inner: socket.socket, inner_namespace: int) -> None:
    """`edge` and `inner` are netlink sockets in the two namespaces."""
    _make_veth(edge, inner_namespace)
    for netlink, index, address, peer, peer_address in (
        (edge, _EDGE, EDGE_ADDRESS, _INNER, SANDBOX_ADDRESS),
        (inner, _INNER, SANDBOX_ADDRESS, _EDGE, EDGE_ADDRESS),
    ):
        for each in (_LOOPBACK, index):
            up = build(ifinfmsg, {}, index=each, flags=IFF_UP, change=IFF_UP)
            request(netlink, rtnl.RTM_NEWLINK, 0, up)
        attributes = {"IFA_LOCAL": address, "IFA_ADDRESS": address}
        own = build(ifaddrmsg, attributes, family=socket.AF_INET, prefixlen=30, index=index)
        request(netlink, rtnl.RTM_NEWADDR, _NEW, own)
        # Learnt neighbours share one host-wide table, which a few hundred sandboxes would fill.
        attributes = {"NDA_DST": peer_address, "NDA_LLADDR": _MAC[peer]}
        fixed = build(ndmsg, attributes, family=socket.AF_INET, ifindex=index, state=NUD_PERMANENT)
        request(netlink, rtnl.RTM_NEWNEIGH, _NEW, fixed)
    # Every address is the edge's own, so a connection is accepted or reset, and never times out.
    _default_route(edge, {"RTA_OIF": _LOOPBACK}, type=_LOCAL, scope=_HOST_SCOPE)
    _default_route(inner, {"RTA_GATEWAY": EDGE_ADDRESS, "RTA_OIF": _INNER}, type=_UNICAST)


def _make_veth(edge: socket.socket, inner_namespace: int) -> None:
    far = {"IFLA_IFNAME": "eth0", "IFLA_ADDRESS": _MAC[_INNER], "IFLA_NET_NS_FD": inner_namespace}
    peer = {"index": _INNER, **nested(far)}
    kind = {"IFLA_INFO_KIND": "veth", "IFLA_INFO_DATA": nested({"VETH_INFO_PEER": peer})}
    near = {"IFLA_IFNAME": "edge", "IFLA_ADDRESS": _MAC[_EDGE], "IFLA_LINKINFO": nested(kind)}
    try:
        request(edge, rtnl.RTM_NEWLINK, _NEW, build(ifinfmsg, near, index=_EDGE))
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP:
            raise
        raise SandboxError(
            "cannot make the link to the gateway: this kernel has no veth module loaded",
            "run `sudo modprobe veth`, and list veth in /etc/modules-load.d/ to keep it",
        ) from None


def _default_route(netlink: socket.socket, attributes: dict[str, Any], **fields: int) -> None:
    route = build(
        rtmsg, attributes, family=socket.AF_INET, table=_MAIN_TABLE, proto=_STATIC, **fields
    )
    request(netlink, rtnl.RTM_NEWROUTE, _NEW, route)
