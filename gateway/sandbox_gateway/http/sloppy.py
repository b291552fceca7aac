"""Rewrites a reply's head that breaks the rules, if it still has only one reading.

The result goes through the strict parser like any other head. llhttp's lenient switch for fields
will not do here: it takes no repeated length, and cannot say what it let by.
"""

import re

_FOLD = re.compile(rb"\n[ \t]+")
_CONTROLS = re.compile(rb"[\x01-\x08\x0b-\x1f\x7f]")
_STATUS_GAP = re.compile(rb"\A(HTTP/1\.[01])  +")
_NAME = re.compile(rb"[-!#$%&'*+.^_`|~0-9A-Za-z]+").fullmatch


def mend(head: bytes) -> tuple[bytes, list[str]]:
    """The strict head, and what was wrong. Raises ValueError if its framing is in doubt."""
    faults = ["a bare line feed"] if head.count(b"\n") > head.count(b"\r\n") else []
    text = head.replace(b"\r\n", b"\n")
    for fault, pattern, replacement in (
        ("a folded field", _FOLD, b" "),  # RFC 9112 section 5.2.
        ("a control character", _CONTROLS, b" "),  # RFC 9110 section 5.5.
        ("spaces before the status", _STATUS_GAP, rb"\1 "),
    ):
        text, count = pattern.subn(replacement, text)
        if count:
            faults.append(fault)
    first, *lines = text.rstrip(b"\n").split(b"\n")
    kept = [first]
    lengths: list[bytes] = []
    codings: list[bytes] = []
    framing = {b"content-length": lengths, b"transfer-encoding": codings}
    for line in lines:
        spelling, colon, value = line.partition(b":")
        name = spelling.rstrip()
        if (values := framing.get(name.lstrip().lower())) is not None:
            if not _NAME(spelling):  # Some clients would heed it and some would not.
                raise ValueError("there is a space around the name of a framing field")
            values += [item.strip() for item in value.lower().split(b",")]
        elif not (colon and _NAME(name)):
            faults.append("a line that is no field")
        else:
            kept.append(b"%b:%b" % (name, value))
            if name != spelling:  # RFC 9112 section 5.1.
                faults.append("a space before a colon")
    kept += _framing(first[9:12], lengths, codings, faults)
    return b"\r\n".join([*kept, b"", b""]), list(dict.fromkeys(faults))


def _framing(
    status: bytes, lengths: list[bytes], codings: list[bytes], faults: list[str]
) -> list[bytes]:
    """The one field that frames the body, if any (RFC 9112 section 6.3)."""
    if len(set(lengths)) > 1:
        raise ValueError("it has two different lengths")
    if not {b"chunked", b"identity"}.issuperset(codings):
        raise ValueError("it has a transfer coding other than chunked")
    if status == b"204" and (lengths or codings):
        faults.append("framing on a 204")
        return []
    if len(codings) > 1 or b"identity" in codings:
        faults.append("a needless transfer coding")
    if b"chunked" in codings:
        if codings[-1] != b"chunked":
            raise ValueError("chunked is not its last transfer coding")
        if lengths:
            faults.append("a length with chunks")
        return [b"Transfer-Encoding: chunked"]
    if len(lengths) > 1:
        faults.append("a repeated length")
    return [b"Content-Length: " + length for length in lengths[:1]]
