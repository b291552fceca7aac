"""Read the events of an audit log. Their text came from a sandbox: show it with `printable`."""

import codecs
import gzip
import json
import os
import re
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import BinaryIO, cast

from sandbox_gateway.link.audit.writer import VERSION
from sandbox_gateway.link.events import Event
from sandbox_policy.errors import PolicyError, printable

MAX_LINE = 8 << 20
MOST_NAMED = 20  # Bad lines. A file that starts with as many is no log.

_HASH_AT_END = re.compile(rb',"hash":"[0-9a-f]{64}"}')
_START = b'{"v":1,"time":"'  # Never inside an event, where a quote is escaped.
_REQUIRED = ("time", "sandbox", "policy", "domain", "decision", "reason")
_FIX = "name a file that --audit-log wrote; `sandbox-gateway audit verify` checks one"

Lines = Iterator[tuple[int, bytes]]


def parse_event(line: bytes | str, file: str | None = None, number: int | None = None) -> Event:
    try:
        event = json.loads(line)
    except (ValueError, RecursionError):
        event = None
    if not isinstance(event, dict) or "v" not in event:
        raise PolicyError("this line is not an audit event", _FIX, file, number)
    if event["v"] != VERSION:
        cause = f"this event has version {event['v']!r}, and this build reads {VERSION}"
        raise PolicyError(cause, "upgrade sandbox-gateway", file, number)
    for field in _REQUIRED:
        if not isinstance(event.get(field), str):
            raise PolicyError(f"this event has no `{field}`", _FIX, file, number)
    if event["decision"] not in ("allow", "deny"):
        raise PolicyError("this event's `decision` is neither allow nor deny", _FIX, file, number)
    return cast(Event, event)


def is_unfinished(line: bytes) -> bool:
    """Whether a writer could be in the middle of this line."""
    return b'{"v":'.startswith(line[:5]) and not line.endswith(b"\n") and b"\r" not in line


def lines_of(file: BinaryIO) -> Lines:
    """Numbered lines as they were written, whatever a copy through a shell did to their ends."""
    number = 0
    while True:
        line = file.readline(MAX_LINE + 1)
        if len(line) > MAX_LINE:
            cause = f"this line is longer than {MAX_LINE >> 20} MiB, the limit for an audit event"
            raise PolicyError(cause, _FIX, str(file.name), number + 1)
        number += 1
        text, ended = line.rstrip(b"\r\n"), line.endswith(b"\n")
        if number == 1:
            text = text.removeprefix(codecs.BOM_UTF8)
        if (start := text.rfind(_START)) > 0 and b'{"v":'.startswith(text[: min(start, 5)]):
            # It was torn, and another writer went on after it.
            *torn, text = filter(None, text.replace(_START, b"\n" + _START).split(b"\n"))
            yield from ((number, part + b"\n") for part in torn)
        if text.strip():
            yield number, text + b"\n" if ended or _HASH_AT_END.match(text[-75:]) else text
        if not ended:
            return


def open_any(path: str | os.PathLike[str]) -> BinaryIO:
    return cast(BinaryIO, (gzip.open if os.fspath(path).endswith(".gz") else open)(path, "rb"))


def read_lines(path: str | os.PathLike[str]) -> Lines:
    try:
        with open_any(path) as file:
            yield from lines_of(file)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        fix = "copy it again; `zcat` gives what is left of it"
        raise PolicyError(f"this is no whole gzip file: {error}", fix, os.fspath(path)) from None


def in_order(paths: Sequence[str]) -> list[str]:
    """The files of a rotated log, the oldest first."""

    def began(path: str) -> bytes:
        return next((line for _, line in read_lines(path) if line.startswith(_START)), b"~")

    return sorted(paths, key=began) if len(paths) > 1 else list(paths)


def read_events(path: str | os.PathLike[str]) -> Iterator[Event]:
    return events_of(read_lines(path), os.fspath(path))


def events_of(lines: Iterable[tuple[int, bytes]], file: str) -> Iterator[Event]:
    """Each event in file order. A bad line is named on stderr, unless the file is no log at all."""
    early: list[PolicyError] | None = []  # The bad lines, until there is a good one.
    bad = 0
    for number, line in lines:
        try:
            event = parse_event(line, file, number)
        except PolicyError as error:
            bad += 1
            if is_unfinished(line):
                _say(f"{file}:{number}: this line is torn, or still being written; skipped")
            elif early is not None:
                early.append(error)
                if bad >= MOST_NAMED:
                    break
            elif bad <= MOST_NAMED:
                skip(error)
            continue
        for each in early or ():
            skip(each)
        early = None
        yield event
    if early:
        raise early[0]
    if bad > MOST_NAMED:
        _say(f"{file}: {bad} bad lines were skipped in all")


def skip(error: PolicyError) -> None:
    _say(f"{error.file}:{error.line}: {error.cause}; skipped")


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr)
