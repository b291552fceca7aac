"""The canonical form of hosts, paths and URLs: what is decided on is what is sent upstream."""

import re
from _socket import AF_INET6, inet_ntop, inet_pton  # `socket` itself is slow to import.
from typing import Final, NamedTuple

from sandbox_policy.errors import UrlError

DEFAULT_PORTS: Final = {"https": 443, "http": 80}
_SCHEMES: Final = {"https": "https", "http": "http", "wss": "https", "ws": "http"}
_UNRESERVED: Final = frozenset("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-._~")

_is_name = re.compile(r"(?:[a-z0-9_-]{1,63}\.)*(?![0-9]+$|0x[0-9a-f]*$)[a-z0-9_-]{1,63}").fullmatch
_is_ipv4 = re.compile(
    r"(?:(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])(?:\.(?!$)|$)){4}"
).fullmatch
_needs_work: Final = re.compile(r"[^!\"$&->@-~]").search
_ESCAPE: Final = re.compile(r"%[0-9A-Fa-f]{2}|[^!\"$&->@-~]")
_URL: Final = re.compile(r"([A-Za-z]+)://([^/?#]*)([^?#]*)(?:\?([^#]*))?(?:#.*)?", re.DOTALL)


class Url(NamedTuple):
    scheme: str
    host: str
    port: int
    path: str
    query: str = ""

    def __str__(self) -> str:
        authority = join_authority(self.host, self.port, DEFAULT_PORTS[self.scheme])
        return f"{self.scheme}://{authority}{self.path}{'?' if self.query else ''}{self.query}"


def canonical_host(text: str) -> str:
    """A lower-case name with no final dot, or an IP address in its usual spelling."""
    if not text.isascii():
        raise UrlError(f"the host {text!r} is not ASCII; write it in its xn-- form")
    if ":" in text:
        return _canonical_ipv6(text)
    host = text.lower().removesuffix(".")
    # Resolvers read 0x7f.1 and 2130706433 as addresses, so a name cannot end in a number.
    if len(host) <= 253 and (_is_name(host) or _is_ipv4(host)):
        return host
    raise UrlError(f"{text!r} is not a host name or a plainly written IP address")


def _canonical_ipv6(text: str) -> str:
    try:
        packed = inet_pton(AF_INET6, text[1:-1] if text[0] + text[-1] == "[]" else text)
    except (OSError, ValueError):
        raise UrlError(f"{text!r} is not an IPv6 address") from None
    if packed.startswith(bytes(10) + b"\xff\xff"):
        return ".".join(map(str, packed[12:]))
    return inet_ntop(AF_INET6, packed)


def is_address(host: str) -> bool:
    """Whether a canonical host is an IP address."""
    return ":" in host or _is_ipv4(host) is not None


def is_loopback(host: str) -> bool:
    """Whether a canonical host means this machine without any look-up."""
    return host in ("localhost", "::1") or (host.startswith("127.") and is_address(host))


def split_authority(text: str, default_port: int) -> tuple[str, int]:
    """The canonical host and the port of `host[:port]`."""
    if "@" in text:
        raise UrlError("a user name or password before the host is not accepted")
    host, colon, port = text.rpartition(":")
    if not colon or text.endswith("]"):
        host, port = text, ""
    elif not (port.isascii() and port.isdigit() and len(port) <= 5 and 0 < int(port) < 65536):
        raise UrlError(f"{port!r} is not a port from 1 to 65535")
    if ":" in host and not host.startswith("["):
        raise UrlError(f"the IPv6 address in {text!r} needs brackets")
    return canonical_host(host), int(port) if port else default_port


def join_authority(host: str, port: int, default_port: int = 0) -> str:
    """The inverse of `split_authority`."""
    name = f"[{host}]" if ":" in host else host
    return name if port == default_port else f"{name}:{port}"


def canonical_path(path: str) -> str:
    """Decode unreserved escapes and resolve dot segments (RFC 3986, 6.2.2).

    `path` holds one character for each byte on the wire, as Latin-1 gives them.
    """
    if path[:1] != "/":
        raise UrlError("the path does not start with /")
    return resolve_dots(_ESCAPE.sub(_canonical_escape, path) if _needs_work(path) else path)


def _canonical_escape(match: re.Match[str]) -> str:
    text = match[0]
    if len(text) == 3:
        if text == "%00":
            raise UrlError("the path holds %00, where some servers end it")
        char = chr(int(text[1:], 16))
        return char if char in _UNRESERVED else text
    if "\x80" <= text <= "\xff":
        return f"%{ord(text):02X}"
    # A lone % is refused because decoding its neighbours could make a new escape of it.
    raise UrlError(f"the path holds {text!r}, which must be percent-encoded")


def resolve_dots(path: str) -> str:
    """Remove `.` and `..` segments (RFC 3986, 5.2.4)."""
    if "/." not in path:
        return path
    segments = path.split("/")[1:]
    kept: list[str] = []
    for segment in segments:
        if segment == "..":
            del kept[-1:]
        elif segment != ".":
            kept.append(segment)
    if segments[-1] in (".", ".."):
        kept.append("")
    return "/" + "/".join(kept)


def as_sent(text: str) -> str:
    """Typed text as `canonical_path` takes it: one character for each UTF-8 byte."""
    return text if text.isascii() else text.encode(errors="surrogatepass").decode("latin-1")


def parse_url(text: str) -> Url:
    """The canonical form of an absolute URL as a person types it."""
    match = _URL.fullmatch(text)
    scheme = _SCHEMES.get(match[1].lower()) if match else None
    if match is None or scheme is None:
        raise UrlError("the URL does not start with https:// or http://")
    host, port = split_authority(match[2], DEFAULT_PORTS[scheme])
    return Url(scheme, host, port, canonical_path(as_sent(match[3] or "/")), match[4] or "")
