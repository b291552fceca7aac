"""The refs that a git push names, for the log. It decides nothing: `inspect/git` does that."""

import re

from sandbox_gateway.link.events import Event

_READ = 16 << 10
_LOGGED = 1024  # Characters, so that a record stays within the room that is kept for it.
_LENGTH = re.compile(rb"[0-9a-f]{4}").fullmatch
_COMMAND = re.compile(rb"[0-9a-f]{40,64} [0-9a-f]{40,64} ([^\0\n]+)").match


class Push:
    def __init__(self) -> None:
        self._start = b""

    def add(self, data: bytes) -> None:
        if len(self._start) < _READ:
            self._start += data[:_READ]

    def event(self) -> Event:
        """See gitprotocol-pack(5): lines that begin with their length, up to one of length 0."""
        data, at, room = self._start, 0, _LOGGED
        refs: list[str] = []
        while _LENGTH(data[at : at + 4]) and 4 < (size := int(data[at : at + 4], 16)):
            if at + size > len(data):
                break
            if command := _COMMAND(data, at + 4, at + size):
                if (room := room - len(ascii(command[1]))) < 0:
                    break
                refs.append(command[1].decode(errors="backslashreplace"))
            at += size
        event: Event = {"refs": refs} if refs else {}
        if data and data[at : at + 4] != b"0000":  # There were more, or it cannot be read.
            event["truncated"] = True
        return event
