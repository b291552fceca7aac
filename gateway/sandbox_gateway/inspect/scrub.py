"""Masks echoes of real keys in replies. A mask is as long as what it hides, so framing survives."""

import base64
import re
import string
from collections.abc import Iterable, Iterator
from functools import lru_cache

from sandbox_gateway.http.messages import Headers

_ENTITIES = {'"': "&quot;", "&": "&amp;", "'": "&apos;", "<": "&lt;", ">": "&gt;"}
_LONGEST_ESCAPE = len("&#x00ff;")
_ALPHABET = (string.ascii_letters + string.digits + "+/=-_.%\\&#;").encode()


class Patterns:
    """Each key as it is, in base64 and hex, and with any characters percent-, JSON- or
    HTML-escaped."""

    def __init__(self, secrets: Iterable[bytes]) -> None:
        secrets = set(secrets)
        self._literals = {form for secret in secrets for form in (secret, *_encodings(secret))}
        self._escaped = [re.compile(_escaped(secret)) for secret in secrets]
        self.longest = _LONGEST_ESCAPE * max(map(len, secrets))
        self.alphabet = _ALPHABET + b"".join(secrets)
        # Each form is one word of that alphabet, and most text has no word so long.
        self._in_word = bytes(code in self.alphabet for code in range(256))
        self._long_word = b"\1" * min(map(len, self._literals))

    def mask(self, data: bytes) -> bytes:
        words = data.translate(self._in_word)
        if (start := words.find(self._long_word)) < 0:
            return data
        end = words.rfind(self._long_word) + len(self._long_word)
        return data[:start] + self._mask_words(data[start:end]) + data[end:]

    def _mask_words(self, data: bytes) -> bytes:
        spans = [span for form in self._literals for span in _find(form, data)]
        if b"%" in data or b"\\" in data or b"&" in data or b"+" in data:
            spans += [match.span() for pattern in self._escaped for match in pattern.finditer(data)]
        if not spans:
            return data
        masked = bytearray(data)
        for start, end in spans:
            masked[start:end] = b"*" * (end - start)
        return bytes(masked)

    def mask_headers(self, headers: Headers) -> None:
        text = b"\n".join(name + b"\n" + value for name, value in headers)
        if self.mask(text) != text:
            headers[:] = [(self.mask(name), self.mask(value)) for name, value in headers]


patterns_for = lru_cache(64)(Patterns)


class Scrubber:
    """Masks one body across its pieces.

    It keeps back a piece's last word, which may be the start of a key. Keeping back only true
    prefixes would tell the sandbox, byte by byte, whether a guess was right. An event or a line
    ends in a newline, so it is never delayed; nor is a whole gRPC message, if `framed`.
    """

    def __init__(self, patterns: Patterns, framed: bool = False) -> None:
        self.patterns, self._framed = patterns, framed
        self._kept = b""
        self._frame_head, self._frame_left = b"", 0

    def feed(self, data: bytes) -> bytes:
        at_boundary = self._framed and self._ends_a_frame(data)
        data = self.patterns.mask(self._kept + data)
        if not data or data[-1] not in self.patterns.alphabet:
            self._kept = b""
            return data
        tail = b"" if at_boundary else data[-self.patterns.longest :]
        cut = len(data) - len(tail) + len(tail.rstrip(self.patterns.alphabet))
        self._kept = data[cut:]
        return data[:cut]

    def end(self) -> bytes:
        kept, self._kept = self._kept, b""  # A WebSocket has another message after this one.
        return kept

    def _ends_a_frame(self, data: bytes) -> bool:
        at = self._frame_left
        while at < len(data):
            missing = 5 - len(self._frame_head)  # A flag, then the message's length.
            self._frame_head += data[at : at + missing]
            if len(self._frame_head) < 5:
                self._frame_left = 0
                return False
            at += missing + int.from_bytes(self._frame_head[1:])
            self._frame_head = b""
        self._frame_left = at - len(data)
        return not self._frame_left and not self._frame_head


def _find(form: bytes, data: bytes) -> Iterator[tuple[int, int]]:
    at = data.find(form)
    while at >= 0:
        yield at, at + len(form)
        at = data.find(form, at + len(form))


def _encodings(secret: bytes) -> Iterator[bytes]:
    yield secret.hex().encode()
    yield secret.hex().upper().encode()
    # At each alignment, the characters that depend on the secret alone, as in basic auth.
    for shift, skipped in enumerate((0, 2, 3)):
        form = base64.b64encode(bytes(shift) + secret)[skipped : (shift + len(secret)) * 4 // 3]
        yield form
        yield form.replace(b"+", b"-").replace(b"/", b"_")
        yield form.replace(b"/", b"\\/")
        yield form.replace(b"+", b"%2B").replace(b"/", b"%2F")


def _escaped(secret: bytes) -> bytes:
    parts = []
    for code in secret:
        char = chr(code)
        digits = "".join(f"[{d}{d.upper()}]" for d in f"{code:02x}")
        forms = [f"%(?:25)?{digits}", rf"\\u00{digits}", rf"\\x{digits}"]
        forms += [f"&#0?0?{code};", f"&#[xX]0?0?{digits};"]
        if not char.isalnum():
            forms.append(re.escape("\\" + char))
        if char in _ENTITIES:
            forms.append(_ENTITIES[char])
        if char == " ":
            forms.append(r"\+")
        parts.append(f"(?:{'|'.join(forms)}|{re.escape(char)})")
    return "".join(parts).encode()
