"""The host's side of `copy_in` and `copy_out`. `inside.transfer` has the format.

What comes out is hostile. All of it is received and checked before any of it is written.
"""

import errno
import mmap
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import IO

from sandbox_policy.sealed import Policy
from sandbox_runner.api.capture import Sink
from sandbox_runner.inside import transfer
from sandbox_runner.inside.transfer import Record
from sandbox_runner.run.outputs import refuse_planted_links

_ENTRY_BYTES = 4096  # What a name counts for, so that `max_bytes` bounds inodes too.


def copy_in(source: str, policy: Policy, send: Callable[[memoryview], None]) -> list[str]:
    refuse_planted_links(source, policy)
    with tempfile.TemporaryFile() as spool:
        spool.writelines(map(transfer.encode, transfer.walk(source)))
        spool.flush()
        left_out = _check(_records(spool), source, None)
        send(memoryview(mmap.mmap(spool.fileno(), 0, access=mmap.ACCESS_READ)))
    return left_out


def copy_out(
    source: str, target: str, policy: Policy, max_bytes: int, receive: Callable[[Sink], None]
) -> list[str]:
    with tempfile.TemporaryFile() as spool:

        def keep(data: bytes) -> None:
            spool.write(data)
            if spool.tell() > 2 * max_bytes + 2 * _ENTRY_BYTES:  # The framing is less than this.
                raise _too_large(source, max_bytes)

        receive(Sink(0, keep))
        left_out = _check(_confined(_records(spool)), source, max_bytes)
        refuse_planted_links(target, policy)
        transfer.lay(_confined(_records(spool)), os.path.realpath(target), os.O_NOFOLLOW)
    return left_out


def _records(spool: IO[bytes]) -> Iterator[Record]:
    spool.seek(0)
    return transfer.decode(spool.read)


def _confined(records: Iterable[Record]) -> Iterator[Record]:
    """Leave out each link that could lead the host's programs beyond the target."""
    depth = 0
    for kind, mode, time, payload in records:
        depth += (kind == transfer.FOLDER) - (kind == transfer.UP)
        name, _, destination = payload.partition(b"\0") if kind == transfer.LINK else (b"",) * 3
        if kind == transfer.LINK and not _stays_within(destination, depth - 1):
            yield transfer.LEFT_OUT, 0, 0, name
        else:
            yield kind, mode, time, payload


def _stays_within(destination: bytes, depth: int) -> bool:
    """`..` may only lead: after a name, which may be a link, it could climb from anywhere."""
    parts = destination.split(b"/")
    climbs = parts.count(b"..")
    leading = parts[:climbs] == [b".."] * climbs
    return bool(parts[0]) and b"\0" not in destination and leading and climbs <= depth


def _check(records: Iterable[Record], source: str, max_bytes: int | None) -> list[str]:
    """Return the paths of what is left out."""
    left_out, size = [], -_ENTRY_BYTES
    folders: list[bytes] = []
    for kind, _, _, payload in records:
        if kind == transfer.UP:
            folders.pop()
            continue
        size += len(payload) if kind == transfer.DATA else _ENTRY_BYTES
        if kind == transfer.FOLDER:
            folders.append(payload)
        elif kind == transfer.LEFT_OUT:
            path = b"/".join([*folders, payload][1:]) or b"."
            size += max(0, len(path) - _ENTRY_BYTES)  # We keep it in memory.
            left_out.append(os.fsdecode(path))
        if max_bytes is not None and size > max_bytes:
            raise _too_large(source, max_bytes)
    return left_out


def _too_large(source: str, max_bytes: int) -> OSError:
    return OSError(errno.EFBIG, f"larger than {max_bytes} bytes", source)
