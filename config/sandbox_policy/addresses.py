"""Which addresses are on the public internet."""

from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

Address = IPv4Address | IPv6Address

_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
_NOT_PUBLIC = (
    ip_network("192.0.0.0/24"),  # Older Pythons call most of it global.
    ip_network("192.88.99.0/24"),  # 6to4 relays.
    ip_network("168.63.129.16/32"),  # Azure's host agent, which has a public-looking address.
    ip_network("2002::/16"),  # 6to4, which wraps any IPv4 address.
)


def destination(text: str) -> Address:
    """The address that a packet for `text` ends up at: IPv4, where IPv6 only wraps it."""
    address = ip_address(text.partition("%")[0])
    if isinstance(address, IPv6Address):
        if address in _NAT64:
            return IPv4Address(address.packed[12:])
        return address.ipv4_mapped or address
    return address


def non_public_kind(address: Address) -> str | None:
    """ "loopback", "link-local" or "private"; None for a public address."""
    if address.is_loopback or address.is_unspecified:  # Dialling 0.0.0.0 reaches this machine.
        return "loopback"
    if address.is_link_local:
        return "link-local"
    if (
        not address.is_global
        or address.is_multicast
        or (address.version == 6 and address not in _GLOBAL_UNICAST)
        or any(address in network for network in _NOT_PUBLIC)
    ):
        return "private"
    return None
