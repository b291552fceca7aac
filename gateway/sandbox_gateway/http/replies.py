"""Read the head of an HTTP/1 reply. Unlike a request it may be sloppy, and is then mended."""

import re
from typing import Final

from sandbox_gateway.http.framing import (
    END,
    LOWER,
    MOST_FIELDS,
    PHRASES,
    REPLY_SPECIAL,
    Heads,
    Reply,
    special_name,
    tokens,
    without,
)
from sandbox_gateway.http.messages import Failure

LARGEST_HEAD: Final = 256 * 1024  # Of a reply.
_STATUS_LINE: Final = re.compile(rb"HTTP/1\.[01] [1-9]\d\d(?: [\t -~\x80-\xff]*)?").fullmatch
_BLANK_LINE: Final = re.compile(rb"\n\r?\n").search
_STANDARD_LINES: Final = {b"HTTP/1.1 %d %b" % pair: pair[0] for pair in PHRASES.items()}


def read_reply(heads: Heads, data: bytes, to_head: bool) -> Reply | None:
    """The HTTP/1 reply that `data` begins, once its head is whole. `to_head`: it answers a HEAD."""
    head, blank, rest = data.partition(END)
    if blank and len(head) <= LARGEST_HEAD:
        try:
            return _read_strictly(heads, head + blank, rest, to_head)
        except ValueError:
            pass
    end = _BLANK_LINE(data, 0, LARGEST_HEAD)
    if not b"HTTP/".startswith(data[:5]) or (end is None and len(data) > LARGEST_HEAD):
        raise Failure("the upstream's reply is not valid HTTP/1, or its head is too large")
    if end is None:
        return None
    from sandbox_gateway.http.sloppy import mend  # noqa: PLC0415

    try:
        head, rest = data[: end.end()], data[end.end() :]
        if head.count(b"\n") > MOST_FIELDS + 2:
            raise ValueError(f"it has over {MOST_FIELDS} fields")
        head, faults = mend(head)
        reply = _read_strictly(heads, head, rest, to_head)
    except ValueError as error:
        raise Failure(f"the upstream's reply is malformed: {error}") from None
    reply.faults, reply.closes = tuple(faults or ["a malformed framing field"]), True
    return reply


def _read_strictly(heads: Heads, head: bytes, rest: bytes, to_head: bool) -> Reply:
    first, fields = heads.read(head)
    status = _STANDARD_LINES.get(first) or (int(first[9:12]) if _STATUS_LINE(first) else 0)
    if not status or len(fields) > MOST_FIELDS:
        raise ValueError("it is not valid HTTP/1")
    reply = Reply(status, None, None)
    reply.head, reply.rest, reply.verbatim = head, rest, head[7] == ord("1")
    reply.closes = not reply.verbatim
    named: list[bytes] = []
    for line in fields:
        if line == b"Connection: keep-alive":  # In most replies, and it says nothing.
            continue
        name = special_name(line)
        if not name or (name := name.translate(LOWER)) not in REPLY_SPECIAL:
            reply.kept.append(line)
            continue
        value = line[len(name) + 1 :].strip()
        if name == b"content-length":
            if not value.isdigit() or len(value) > 20:
                raise ValueError("its length is not a number")
            reply.length = int(value)
            reply.kept.append(line)
        elif name == b"transfer-encoding":
            if reply.chunked or value.lower() != b"chunked":
                raise ValueError("it has a transfer coding other than chunked")
            reply.chunked = True
        elif name != b"connection":
            reply.verbatim = False
        elif value != b"keep-alive":
            reply.verbatim = False
            named += tokens(value)
    if named:
        dropped = set(named) - {b"content-length"}
        reply.closes |= b"close" in dropped
        reply.kept = without(reply.kept, dropped)
    if status == 204 and (reply.length or reply.chunked):
        raise ValueError("a 204 has no body")
    if to_head or status < 200 or status == 204 or status == 304:
        reply.length, reply.chunked = 0, False
    elif reply.length is None and not reply.chunked:
        reply.closes, reply.verbatim = True, False
    elif rest and reply.length == len(rest):
        heads.skip(rest)
    return reply
