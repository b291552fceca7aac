"""How a request may spell a value: expressions for its end, and ways to read the rest back.

A matcher is slower the more of an expression a text has, and a command can time that. So only a
value's end is in any expression. Nothing here that reads a text knows a value. All ignores case.
"""

import base64
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

LONGEST = 96  # Of a longer value, the end is sought: its start is often the same in every key.
WINDOW = 1024  # Bytes in which that fits, in any spelling.
END = 8  # Characters in an expression, and never over half of a value.

# Tools wrap hex and base64 at 60 columns or more.
LINE = rb"[\w+/%\\-]{56}"
WRAPPED = LINE + rb"(?:\r?\n|\\n|%0a) {0,16}[\w+/%\\-]"
_BREAKS = [
    (before, re.compile(re.escape(mark) + b" {0,16}"))
    for before, mark in ((b"\r", b"\n"), (b"\\r", b"\\n"), (b"%0d", b"%0a"))
]
_SIGNS = {b"+": (b" ", b"-", b"%2b", b"%20", b"\\u002b"), b"/": (b"_", b"%2f", b"\\/")}
_ESCAPES = re.compile(rb"[%+\\]").search
_JSON = re.compile(rb'(?:\\u[0-9a-f]{4})+|\\["\\/t]')
_WIDEST = 14  # A character's bytes, as a pair of JSON's escapes that is escaped again.

Readings = Callable[[bytes, int, int], set[bytes]]


class Spelling(NamedTuple):
    """Where `expression` ends, one of the `readings` of the text so far must end with `whole`."""

    expression: bytes
    readings: Readings
    whole: bytes


def spellings(value: bytes) -> Iterator[Spelling]:
    text = value.decode(errors="surrogateescape")[-LONGEST:]
    value, end = _raw(text), text[-min(END, len(text) // 2) :]
    for each in (b"".join(map(_character, end)), _percent(end, b"%"), _unicode(end, rb"\\u")):
        yield Spelling(each, _as_text, value.lower())
    shown = min(END, len(_raw(end)))
    yield Spelling(value[-shown:].hex().encode(), _as_coded, value.hex().encode())
    # Base64 depends on where the value starts. Its first and last signs depend on the neighbours.
    for before, shared in enumerate((0, 2, 3)):
        size = before + len(value)
        coded = base64.b64encode(bytes(before) + value)[: size * 8 // 6].lower()
        signs = coded[((size - shown) * 8 + 5) // 6 :]
        yield Spelling(b"".join(map(_sign, signs)), _as_coded, coded[shared:])


def unwrapped(text: bytes) -> bytes:
    text = text.lower()
    for before, line_break in _BREAKS:
        text = line_break.sub(b"", text.replace(before, b""))
    return text


def _as_text(text: bytes, end: int, size: int) -> set[bytes]:
    """What `size` bytes that stop at `end` may have been, before they were escaped up to twice."""
    found = {text[max(0, end - size * _WIDEST) : end].lower()}
    if _ESCAPES(text, max(0, end - size - _WIDEST), end):
        for _ in range(2):
            found |= {plain.lower() for each in found for plain in _unescaped(each)}
    return found


def _unescaped(text: bytes) -> Iterator[bytes]:
    yield unquote_to_bytes(text)
    if b"+" in text:
        yield unquote_to_bytes(text.replace(b"+", b" "))
    yield _JSON.sub(_from_json, text)


def _from_json(escape: re.Match[bytes]) -> bytes:
    if len(escape[0]) == 2:
        return escape[0][1:].replace(b"t", b"\t")
    units = bytes.fromhex(escape[0].replace(b"\\u", b"").decode())
    text = units.decode("utf-16-be", "surrogatepass")
    return _raw(re.sub("[\ud800-\udc7f\udd00-\udfff]", "?", text))  # Halves that are no byte.


def _as_coded(text: bytes, end: int, size: int) -> set[bytes]:
    text = text[max(0, end - size * len(b"\\u002b")) : end].lower()
    for sign, others in _SIGNS.items():
        for other in others:
            text = text.replace(other, sign)
    return {text}


def _sign(byte: int) -> bytes:
    sign = bytes([byte])
    if sign not in _SIGNS:
        return sign
    return b"(?:%b)" % b"|".join(map(re.escape, (sign, *_SIGNS[sign])))


def _character(character: str) -> bytes:
    """Encoders differ on which signs they escape, and a text may be escaped twice."""
    if character.isascii() and character.isalnum():
        return character.encode()
    itself = b"".join(rb"\x%02x" % byte for byte in _raw(character))
    ways = [itself, _percent(character, b"%(?:25)?"), _unicode(character, rb"\\{1,2}u")]
    ways += {" ": [rb"\+"], "\t": [rb"\\{1,2}t"]}.get(character, [])
    if character in '"\\/':
        ways.append(rb"\\{1,3}" + itself)
    return b"(?:%b)" % b"|".join(ways)


def _raw(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _percent(text: str, mark: bytes) -> bytes:
    return b"".join(b"%b%02x" % (mark, byte) for byte in _raw(text))


def _unicode(text: str, mark: bytes) -> bytes:
    units = text.encode("utf-16-be", "surrogatepass").hex(" ", 2).encode().split()
    return b"".join(mark + unit for unit in units)
