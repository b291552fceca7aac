"""Read the events of an audit log. Their text came from a sandbox: show it with `printable`."""

import codecs
import json
import os
import re
from collections.abc import Iterator
from typing import cast

from sandbox_gateway.link.audit.writer import VERSION
from sandbox_gateway.link.events import Event
from sandbox_policy.errors import PolicyError

_HASH_AT_END = re.compile(rb',"hash":"[0-9a-f]{64}"}')
_REQUIRED = ("time", "sandbox", "policy", "domain", "decision", "reason")


def parse_event(line: bytes | str, file: str | None = None, number: int | None = None) -> Event:
    fix = "name a file that --audit-log wrote; `sandbox-gateway audit verify` checks one"
    try:
        event = json.loads(line)
    except (ValueError, RecursionError):
        event = None
    if not isinstance(event, dict) or "v" not in event:
        raise PolicyError("this line is not an audit event", fix, file, number)
    if event["v"] != VERSION:
        cause = f"this event has version {event['v']!r}, and this build reads {VERSION}"
        raise PolicyError(cause, "upgrade sandbox-gateway", file, number)
    for field in _REQUIRED:
        if not isinstance(event.get(field), str):
            raise PolicyError(f"this event has no `{field}`", fix, file, number)
    if event["decision"] not in ("allow", "deny"):
        raise PolicyError("this event's `decision` is neither allow nor deny", fix, file, number)
    return cast(Event, event)


def is_unfinished(line: bytes) -> bool:
    """Whether a writer could be in the middle of this line."""
    return b'{"v":'.startswith(line[:5]) and not line.endswith(b"\n") and b"\r" not in line


def read_lines(path: str | os.PathLike[str]) -> Iterator[tuple[int, bytes]]:
    """Numbered lines as they were written, whatever a copy through a shell did to their ends."""
    with open(path, "rb") as file:
        for number, line in enumerate(file, 1):
            text = line.rstrip(b"\r\n")
            if number == 1:
                text = text.removeprefix(codecs.BOM_UTF8)
            if text.strip():
                ended = line.endswith(b"\n") or _HASH_AT_END.match(text[-75:])
                yield number, text + b"\n" if ended else text


def read_events(path: str | os.PathLike[str]) -> Iterator[Event]:
    """Each event in file order. An unfinished last line, which is being written, is left out."""
    for number, line in read_lines(path):
        try:
            yield parse_event(line, os.fspath(path), number)
        except PolicyError:
            if not is_unfinished(line):
                raise
