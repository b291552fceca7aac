"""The veth between a sandbox and its edge namespace, which has no other link.

The requests are the same for every sandbox, and no reply is parsed, so they are packed here as
rtnetlink(7) lays them out. A library for that took longer to import than the kernel takes to build
a sandbox. A test holds each request to pyroute2's reading of it.
"""

import errno
import os
import socket
import struct

from sandbox_gateway.link.client import EDGE_ADDRESS, SANDBOX_ADDRESS
from sandbox_runner.errors import SandboxError

# The two indexes differ because the kernel then reports the carrier at once, not within a second.
_LOOPBACK, _EDGE, _INNER = 1, 100, 101
_MAC = {_EDGE: bytes.fromhex("0200c6120001"), _INNER: bytes.fromhex("0200c6120002")}
_IP = {_EDGE: socket.inet_aton(EDGE_ADDRESS), _INNER: socket.inet_aton(SANDBOX_ADDRESS)}

_NEWLINK, _NEWADDR, _NEWROUTE, _NEWNEIGH = 16, 20, 24, 28
_REQUEST_AND_ACK, _CREATE = 0x5, 0x600
_IFLA_ADDRESS, _IFLA_IFNAME, _IFLA_LINKINFO, _IFLA_NET_NS_FD = 1, 3, 18, 28
_INFO_KIND, _INFO_DATA, _VETH_PEER = 1, 2, 1
_IFA_ADDRESS, _IFA_LOCAL, _NDA_DST, _NDA_LLADDR, _RTA_OIF, _RTA_GATEWAY = 1, 2, 1, 2, 4, 5
_UP, _PERMANENT, _MAIN_TABLE, _STATIC = 1, 0x80, 254, 4
_UNICAST, _LOCAL, _UNIVERSE, _HOST = 1, 2, 0, 254


def connect(edge: socket.socket, inner: socket.socket, inner_namespace: int) -> None:
    """`edge` and `inner` are netlink sockets in the two namespaces."""
    _make_veth(edge, inner_namespace)
    for netlink, index, peer in ((edge, _EDGE, _INNER), (inner, _INNER, _EDGE)):
        for each in (_LOOPBACK, index):
            _request(netlink, _NEWLINK, _link(each, _UP), flags=0)
        own = _attributes({_IFA_LOCAL: _IP[index], _IFA_ADDRESS: _IP[index]})
        _request(netlink, _NEWADDR, struct.pack("BB2xI", socket.AF_INET, 30, index) + own)
        # Learnt neighbours share one host-wide table, which a few hundred sandboxes would fill.
        fixed = struct.pack("B3xiH2x", socket.AF_INET, index, _PERMANENT)
        fixed += _attributes({_NDA_DST: _IP[peer], _NDA_LLADDR: _MAC[peer]})
        _request(netlink, _NEWNEIGH, fixed)
    # Every address is the edge's own, so a connection is accepted or reset, and never times out.
    _default_route(edge, _HOST, _LOCAL, {_RTA_OIF: _LOOPBACK})
    _default_route(inner, _UNIVERSE, _UNICAST, {_RTA_GATEWAY: _IP[_EDGE], _RTA_OIF: _INNER})


def _make_veth(edge: socket.socket, inner_namespace: int) -> None:
    far = _link(_INNER) + _attributes(
        {_IFLA_IFNAME: b"eth0\0", _IFLA_ADDRESS: _MAC[_INNER], _IFLA_NET_NS_FD: inner_namespace}
    )
    kind = _attributes({_INFO_KIND: b"veth\0", _INFO_DATA: _attributes({_VETH_PEER: far})})
    near = _attributes({_IFLA_IFNAME: b"edge\0", _IFLA_ADDRESS: _MAC[_EDGE], _IFLA_LINKINFO: kind})
    try:
        _request(edge, _NEWLINK, _link(_EDGE) + near)
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP:
            raise
        raise SandboxError(
            "cannot make the link to the gateway: this kernel has no veth module loaded",
            "run `sudo modprobe veth`, and list veth in /etc/modules-load.d/ to keep it",
        ) from None


def _link(index: int, flags: int = 0) -> bytes:
    return struct.pack("4xiII", index, flags, flags)


def _default_route(
    netlink: socket.socket, scope: int, kind: int, way: dict[int, bytes | int]
) -> None:
    route = struct.pack("B3xBBBB4x", socket.AF_INET, _MAIN_TABLE, _STATIC, scope, kind)
    _request(netlink, _NEWROUTE, route + _attributes(way))


def _attributes(values: dict[int, bytes | int]) -> bytes:
    packed = b""
    for kind, value in values.items():
        data = struct.pack("I", value) if isinstance(value, int) else value
        packed += struct.pack("HH", 4 + len(data), kind) + data + bytes(-len(data) % 4)
    return packed


def _request(netlink: socket.socket, kind: int, body: bytes, flags: int = _CREATE) -> None:
    netlink.send(struct.pack("IHH8x", 16 + len(body), kind, _REQUEST_AND_ACK | flags) + body)
    # The acknowledgement is a 16-byte header, then a negated errno.
    if code := -struct.unpack_from("i", netlink.recv(4096), 16)[0]:
        raise OSError(code, os.strerror(code))
