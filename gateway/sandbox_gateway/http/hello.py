"""Read the server name from a TLS ClientHello (RFC 8446 section 4.1.2, RFC 6066 section 3).

The TLS library has no way to report it on the transport in use. OpenSSL still parses the same
bytes for the handshake, and the name that goes upstream is the decided one, never this.
"""

from sandbox_gateway.http.framing import LARGEST_HELLO as LARGEST


class Unfinished(Exception):
    """More of the hello must arrive."""


def server_name(data: bytes) -> bytes | None:
    """The name, or None if the hello has none. Raises ValueError if this is no ClientHello."""
    hello = _message(data)
    at = 34  # Past the version and the random.
    for width in (1, 2, 1):  # The session id, the cipher suites and the compression methods.
        _, at = _vector(hello, at, width)
    if at == len(hello):
        return None
    extensions, _ = _vector(hello, at, 2)
    at, name = 0, None
    while at < len(extensions):
        body, after = _vector(extensions, at + 2, 2)
        if extensions[at] == 0 == extensions[at + 1]:
            names, _ = _vector(body, 0, 2)
            repeated = name is not None
            name, end = _vector(names, 1, 2)
            if repeated or names[0] != 0 or end != len(names):
                raise ValueError("the hello has more than one server name")
        at = after
    return name


def _message(data: bytes) -> bytes:
    """The first handshake message, which may span records."""
    message, at = b"", 0
    while len(message) < 4 or len(message) < 4 + int.from_bytes(message[1:4]):
        size = int.from_bytes(data[at + 3 : at + 5])
        if data[at : at + 1] not in (b"", b"\x16") or message[:1] not in (b"", b"\x01"):
            raise ValueError("this is not a ClientHello")
        if at + 5 + size > LARGEST:
            raise ValueError("the hello is too large")
        if at + 5 + size > len(data):
            raise Unfinished
        message += data[at + 5 : at + 5 + size]
        at += 5 + size
    if message[0] != 1:
        raise ValueError("this is not a ClientHello")
    return message[4 : 4 + int.from_bytes(message[1:4])]


def _vector(data: bytes, at: int, width: int) -> tuple[bytes, int]:
    start = at + width
    end = start + int.from_bytes(data[at:start])
    if end > len(data):
        raise ValueError("a length in the hello overruns it")
    return data[start:end], end
