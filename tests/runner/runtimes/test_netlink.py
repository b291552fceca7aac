"""The requests that make the veth, as an independent library reads them."""

import errno
import struct

import pytest
from pyroute2.netlink.rtnl.marshal import MarshalRtnl

from sandbox_runner.errors import SandboxError
from sandbox_runner.runtimes.namespaces import network

EDGE, INNER = "02:00:c6:12:00:01", "02:00:c6:12:00:02"


class Kernel:
    def __init__(self, code=0):
        self.code, self.requests = code, []

    def send(self, data):
        self.requests += MarshalRtnl().parse(data)

    def recv(self, _):
        return bytes(16) + struct.pack("i", -self.code)


def holds(message, **fields):
    assert {name: message.get(name) for name in fields} == fields


def test_each_request_says_what_it_is_meant_to():
    edge, inner = Kernel(), Kernel()
    network.connect(edge, inner, 7)
    veth = edge.requests.pop(0)
    holds(veth, event="RTM_NEWLINK", index=100, IFLA_IFNAME="edge", IFLA_ADDRESS=EDGE)
    assert veth.get(("IFLA_LINKINFO", "IFLA_INFO_KIND")) == "veth"
    peer = veth.get(("IFLA_LINKINFO", "IFLA_INFO_DATA", "VETH_INFO_PEER"))
    holds(peer, index=101, IFLA_IFNAME="eth0", IFLA_ADDRESS=INNER, IFLA_NET_NS_FD=7)
    for side, index, own, other, mac in (
        (edge, 100, "198.18.0.1", "198.18.0.2", INNER),
        (inner, 101, "198.18.0.2", "198.18.0.1", EDGE),
    ):
        loopback, link, address, neighbour, route = side.requests
        holds(loopback, event="RTM_NEWLINK", index=1, flags=1, change=1)
        holds(link, event="RTM_NEWLINK", index=index, flags=1, change=1)
        holds(address, event="RTM_NEWADDR", index=index, prefixlen=30, IFA_LOCAL=own)
        holds(neighbour, ifindex=index, state=0x80, NDA_DST=other, NDA_LLADDR=mac)
        holds(route, event="RTM_NEWROUTE", dst_len=0, table=254)
    holds(edge.requests[-1], type=2, scope=254, RTA_OIF=1)
    holds(inner.requests[-1], type=1, scope=0, RTA_OIF=101, RTA_GATEWAY="198.18.0.1")


def test_a_refusal_is_an_error():
    with pytest.raises(PermissionError):
        network.connect(Kernel(), Kernel(errno.EPERM), 7)
    with pytest.raises(SandboxError, match="no veth module"):
        network.connect(Kernel(errno.EOPNOTSUPP), Kernel(), 7)
