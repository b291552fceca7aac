"""The expressions that find one value, however a request spells it. All ignore case."""

import base64
import re
from collections.abc import Iterator
from typing import NamedTuple

LONGEST = 96  # Of a longer value, the end is sought: its start is often the same in every key.
WINDOW = 1024  # Bytes in which that fits, in any spelling.

_BREAK = rb"(?:(?:\r?\n|(?:\\r)?\\n|(?:%0d)?%0a) {0,16})?"
_SIGNS = {ord("+"): rb"(?:[+ -]|%2b|%20|\\u002b)", ord("/"): rb"(?:[/_]|%2f|\\/)"}
_LINE = 56  # Tools wrap hex and base64 at 60 columns or more, so this many have one break at most.
_ANCHOR = 12


class Spelling(NamedTuple):
    """Where there is a `whole`, it must match too. It would be slow to seek, and to compile."""

    expression: bytes
    whole: bytes = b""


def spellings(value: bytes) -> Iterator[Spelling]:
    text = value.decode(errors="surrogateescape")[-LONGEST:]
    value = _raw(text)
    yield Spelling(b"".join(map(_character, text)))
    yield Spelling(_percent(text, b"%"))
    yield Spelling(_unicode(text, rb"\\u"))
    yield from _wrapped(value.hex().encode())
    # Base64 depends on where the value starts. Its first and last signs depend on the neighbours.
    for before, shared in enumerate((0, 2, 3)):
        coded = base64.b64encode(bytes(before) + value)
        yield from _wrapped(coded[shared : (before + len(value)) * 8 // 6])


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


def _wrapped(coded: bytes) -> Iterator[Spelling]:
    """A line may end anywhere in it, so two pieces are sought, of which one is unbroken."""
    signs = [_SIGNS.get(byte, bytes([byte])) for byte in coded]
    last = coded[-_LINE:]
    for half in (last[: len(last) // 2], last[len(last) // 2 :]):
        anchor = max(re.split(rb"[+/]", half), key=len)[-_ANCHOR:]
        yield Spelling(anchor or _SIGNS[half[0]], _BREAK.join(signs))
