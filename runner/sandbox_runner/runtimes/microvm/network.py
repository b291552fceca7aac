"""The guest's one network device, and the way from it to the gateway.

    guest eth0 ── tap ── the outer sandbox, which only forwards ── veth ── edge

The guest takes over the address that the veth had. Plain ioctls do it all, because the guest has
no room for a netlink library.
"""

import contextlib
import ctypes
import fcntl
import os
import socket
import struct

from sandbox_runner import linux

TAP = "tap0"
OUTER_ADDRESS, PORT = "198.18.0.5", 1024  # Where the boot module finds the outer sandbox.
GUEST_MAC = "02:00:c6:12:00:06"

_SET_FLAGS, _SET_ADDRESS, _SET_NETMASK = 0x8914, 0x8916, 0x891C
_ADD_ROUTE, _GET_ARP, _SET_ARP = 0x890B, 0x8954, 0x8955
_TUN_ATTACH, _TUN_PERSIST, _TUN_OWNER = 0x400454CA, 0x400454CB, 0x400454CC
_TAP_FLAGS = 0x0002 | 0x1000 | 0x4000  # IFF_TAP, IFF_NO_PI and IFF_VNET_HDR.
_UP, _GATEWAY = 1, 2
_ANY, _ALL = "0.0.0.0", "255.255.255.255"


def make_tap(device: str, guest: str, edge: str) -> None:
    """In the outer sandbox: route through a tap that the VMM can open with no capability."""
    with open(device, "r+b", buffering=0) as tun:
        fcntl.ioctl(tun, _TUN_ATTACH, struct.pack("16sH22x", TAP.encode(), _TAP_FLAGS))
        fcntl.ioctl(tun, _TUN_OWNER, os.getuid())
        fcntl.ioctl(tun, _TUN_PERSIST, 1)
    # The veth loses its fixed neighbour and its routes together with its address.
    neighbour = _ioctl(_GET_ARP, struct.pack("16s36x16s", _sockaddr(edge), b"eth0"))
    _ioctl(_SET_ADDRESS, struct.pack("16s24s", b"eth0", _sockaddr(_ANY)))
    _route(edge, _ALL, _ANY, "eth0")
    _route(_ANY, _ANY, edge, "eth0")
    _ioctl(_SET_ARP, neighbour)
    _configure(TAP, OUTER_ADDRESS)
    _route(guest, _ALL, _ANY, TAP)
    linux.write("/proc/sys/net/ipv4/ip_forward", 1)


def join(guest: str) -> None:
    """In the guest."""
    with contextlib.suppress(FileNotFoundError):
        linux.write("/proc/sys/net/ipv6/conf/eth0/disable_ipv6", 1)
    _ioctl(_SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    _configure("eth0", guest)
    _route(OUTER_ADDRESS, _ALL, _ANY, "eth0")
    _route(_ANY, _ANY, OUTER_ADDRESS, "eth0")


def _configure(name: str, address: str) -> None:
    for request, value in ((_SET_ADDRESS, address), (_SET_NETMASK, _ALL)):
        _ioctl(request, struct.pack("16s24s", name.encode(), _sockaddr(value)))
    _ioctl(_SET_FLAGS, struct.pack("16sH22x", name.encode(), _UP))


def _route(target: str, mask: str, via: str, name: str) -> None:
    device = ctypes.create_string_buffer(name.encode(), 16)
    flags = _UP if via == _ANY else _UP | _GATEWAY
    addresses = map(_sockaddr, (target, via, mask))
    entry = struct.pack("8x16s16s16sH30xP24x", *addresses, flags, ctypes.addressof(device))
    _ioctl(_ADD_ROUTE, entry)


def _sockaddr(address: str) -> bytes:
    return struct.pack("H2x4s8x", socket.AF_INET, socket.inet_aton(address))


def _ioctl(request: int, argument: bytes) -> bytes:
    with socket.socket() as sock:
        return fcntl.ioctl(sock, request, argument)
