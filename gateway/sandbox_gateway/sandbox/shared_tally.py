"""A tally in a memory file, which outlives a worker and which several processes may have.

A run holds its own from first build to last, so neither a new link nor a rebuild clears it. The
file is a list of records, each a key and its count, and an empty one has counted nothing.
"""

import fcntl
import os
import struct

_RECORD = struct.Struct("16sq")


class FileTally:
    def __init__(self, fd: int) -> None:
        """The caller owns `fd`."""
        self._fd = fd
        self._places: dict[bytes, int] = {}

    def count(self, key: str, more: int, most: int) -> int:
        name = key.encode()
        fcntl.lockf(self._fd, fcntl.LOCK_EX)  # The kernel drops a dead worker's lock.
        try:
            place = self._find(name)
            record = os.pread(self._fd, _RECORD.size, place)
            before: int = _RECORD.unpack(record)[1] if record else 0
            if more and before + more <= most:
                os.pwrite(self._fd, _RECORD.pack(name, before + more), place)
            return before
        finally:
            fcntl.lockf(self._fd, fcntl.LOCK_UN)

    def _find(self, name: bytes) -> int:
        """Where its record is, or else the end of the file."""
        places = self._places
        while name not in places:
            end = len(places) * _RECORD.size
            if not (record := os.pread(self._fd, _RECORD.size, end)):
                return end
            places[_RECORD.unpack(record)[0]] = end
        return places[name]
