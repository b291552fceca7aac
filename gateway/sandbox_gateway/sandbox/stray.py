"""Log the packets that no listener takes. The kernel has refused them already."""

import array
import socket
import struct
from collections.abc import Callable
from typing import Any

from sandbox_gateway.link.client import DNS_PORT, EDGE_ADDRESS
from sandbox_gateway.proxy.session import Session
from sandbox_gateway.sandbox.datagrams import Datagrams

_ICMP, _TCP, _UDP = socket.IPPROTO_ICMP, socket.IPPROTO_TCP, socket.IPPROTO_UDP
_NAMES: dict[int, str] = {_ICMP: "icmp", _TCP: "tcp", _UDP: "udp"}
_SO_ATTACH_FILTER = 26
_SYN, _ACK = 0x02, 0x10
_ICMP_UNREACHABLE = 3

# Classic BPF (linux/filter.h). X holds the length of the IP header.
_LOAD_BYTE, _LOAD_HALF, _LOAD_X, _LOAD_BYTE_PAST_X = 0x30, 0x28, 0xB1, 0x50
_AND, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x54, 0x15, 0x45, 0x06

# The socket sees every packet on the link. Of TCP, only an opening SYN is worth waking for.
_FILTER = (
    (_LOAD_HALF, 0, 0, 6),
    (_IF_ANY_BIT, 7, 0, 0x1FFF),  # A later fragment.
    (_LOAD_BYTE, 0, 0, 9),
    (_IF_EQUAL, 0, 4, _TCP),
    (_LOAD_X, 0, 0, 0),
    (_LOAD_BYTE_PAST_X, 0, 0, 13),
    (_AND, 0, 0, _SYN | _ACK),
    (_IF_EQUAL, 0, 1, _SYN),
    (_RETURN, 0, 0, 80),
    (_RETURN, 0, 0, 0),
)


class StrayWatcher(Datagrams):
    kind = "stray"

    def __init__(
        self, sock: socket.socket, session: Session, wait: Callable[[], float], ports: list[int]
    ) -> None:
        program = array.array("B", b"".join(struct.pack("HBBI", *step) for step in _FILTER))
        pointer = struct.pack("HP", len(_FILTER), program.buffer_info()[0])
        sock.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, pointer)
        super().__init__(sock, session, wait)
        self._ports = frozenset(ports)

    def received(self, data: bytes, sender: Any) -> None:
        start = (data[0] & 0x0F) * 4 if data else 0
        if start < 20 or len(data) < start + 4:
            return
        protocol, address = data[9], socket.inet_ntoa(data[16:20])
        port = int.from_bytes(data[start + 2 : start + 4]) if protocol in (_TCP, _UDP) else None
        if (
            (protocol == _TCP and port in self._ports)
            or (protocol, address, port) == (_UDP, EDGE_ADDRESS, DNS_PORT)
            or (protocol == _ICMP and data[start] == _ICMP_UNREACHABLE)  # To a late DNS answer.
        ):
            return
        host = self.session.names.host_at(address)
        name = _NAMES.get(protocol, f"protocol {protocol}")
        fields: dict[str, Any] = {
            "protocol": name,
            "host": host,
            **({"port": port} if port else {}),
        }
        if data[16] >= 224:
            reason = "broadcast and multicast do not leave the sandbox"
            fields |= {"violation": False, "quiet": True}
        elif protocol == _UDP and port == 443 and host != address:
            reason = "QUIC does not leave the sandbox; clients fall back to TCP"
            fields |= {"violation": False, "quiet": True}
        elif protocol != _TCP:
            reason = f"{name.upper()} does not leave the sandbox"
        else:
            target = f"{host}:{port}"
            reason = f"no rule or tunnel names {target}"
            if port == 22:
                reason = f"SSH cannot be inspected: use https://{host}/ instead, or add a tunnel"
            fields["hint"] = f"tunnels: [{target}]"
        self.refuse(reason, **fields)
