"""Append hash-chained events to a log. Standard library only: the runner writes with it too."""

import contextlib
import errno
import fcntl
import json
import os
import select
import stat
import time
from collections.abc import Callable
from functools import lru_cache
from hashlib import sha256
from typing import Final, cast

from sandbox_gateway.link.events import Event

VERSION = 1
BATCH: Final = 256  # Records that may wait in memory before a write is forced.
_STANDARD = {"/dev/stdout": 1, "/dev/stderr": 2}


# ASCII only, so that no text from a sandbox can end a line or steer a terminal.
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=str).encode
_quote: Final = json.encoder.encode_basestring_ascii


def open_log(path: str | os.PathLike[str]) -> int:
    """Open a log for appending, private to this user if it is new."""
    if (standard := _STANDARD.get(os.fspath(path))) and not os.path.isfile(path):
        return os.dup(standard)  # A socket, or another user's pipe, cannot be opened again.
    # An earlier run may have left a link here, to make us write where it cannot.
    follow = 0 if os.fspath(path).startswith("/dev/") else os.O_NOFOLLOW
    # A confined gateway cannot open the file again to see how it ends.
    reads = not os.path.exists(path) or (os.path.isfile(path) and os.access(path, os.R_OK))
    mode = os.O_RDWR if reads else os.O_WRONLY
    fd = os.open(path, mode | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK | follow, 0o600)
    os.set_blocking(fd, True)
    for _ in range(10):  # This keeps `release_room` away. One that is at work takes a moment.
        try:
            fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return fd
        except OSError:
            time.sleep(0.01)
    return fd


def release_room(fd: int, path: str) -> None:
    """Free what `room` set aside, unless the log is open elsewhere. Write no more after this."""
    if not path.startswith("/dev/"):  # Whatever else writes to a stream takes no lock.
        with contextlib.suppress(OSError):
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.ftruncate(fd, os.fstat(fd).st_size)
            fcntl.flock(fd, fcntl.LOCK_UN)


def label(sandbox: str, policy: str) -> str:
    """The fields that say whose event it is, encoded once."""
    return _encode({"sandbox": sandbox, "policy": policy})[1:-1]


class AuditWriter:
    """One chain. The caller owns `fd`, and uses the writer from one thread at a time.

    Without `schedule`, each record is written at once. With it, records wait: `schedule` is
    called when the first one does, and must see that `flush` follows.

    A failed write never raises. It sets `error` and keeps the lines for the next `flush`.
    """

    def __init__(
        self, fd: int, sandbox: str, policy: str, schedule: Callable[[], object] | None = None
    ) -> None:
        self.fd = fd
        self.id = os.urandom(6).hex()
        self.hash = ""
        self.error: OSError | None = None
        self.must_stay = False  # If set, a log that has been deleted counts as not written.
        self._label = label(sandbox, policy)
        self._schedule = schedule
        self._seq = 0
        self._waiting: list[tuple[float, str, Event]] = []
        self.unwritten = b""  # What failed writes have left, in whole lines.
        self._begun = 0  # How much of the first of them is in the file.
        self._end = 0  # The file's size after our last write, unless another came between.

    def record(self, event: Event, whose: str | None = None, moment: float = 0.0) -> None:
        """Add `event`, which has `domain`, `decision` and `reason`, and must not change later.

        The writer adds `v`, `time`, `sandbox` and `policy`; `whose` is a `label` for the last two.
        """
        waiting = self._waiting
        waiting.append((moment or time.time(), whose or self._label, event))
        if self._schedule is None or len(waiting) >= BATCH:
            self.flush()
        elif len(waiting) == 1:
            self._schedule()

    def flush(self) -> bool:
        """Write all that waits, in one append, and say whether that worked."""
        try:
            status = os.fstat(self.fd)
            if self._waiting:
                self.unwritten += self._chain(status.st_size + len(self.unwritten) - self._begun)
            if self.must_stay and not status.st_nlink:
                raise OSError(errno.ENOENT, "it was deleted")
            if self.unwritten:
                self._write(stat.S_ISREG(status.st_mode), status.st_size)
        except OSError as error:
            self.error = error
            return False
        self.error = None
        return True

    def close(self, *chains: str, sign: Callable[[str, list[str]], str] | None = None) -> str:
        """End the chain and return its last hash. `chains` are closing hashes that it vouches for.

        Raises OSError if the log is left incomplete.
        """
        event: Event = {"domain": "audit", "decision": "allow", "reason": "log closed"}
        event["kind"] = "close"
        if any(chains):
            event["chains"] = [chain for chain in chains if chain]
        if sign is not None:
            self.flush()
            event["signature"] = sign(self.hash, event.get("chains", []))
        self._waiting.append((time.time(), self._label, event))
        self.flush()
        if self.error:
            raise self.error
        return self.hash

    def _write(self, is_file: bool, size: int) -> None:
        if is_file and size != self._end:
            self._begun = 0  # A line of ours that was torn can no longer be finished in place.
            if size and _ends_torn(self.fd, size):
                size += os.write(self.fd, b"\n")
            self._end = size
        while data := self.unwritten[self._begun :]:
            if not is_file:  # A longer write can mix with another's.
                data = data[: data.rfind(b"\n", 0, select.PIPE_BUF) + 1 or data.find(b"\n") + 1]
            count = os.write(self.fd, data)
            self._end += count
            done = self._begun + count
            whole = self.unwritten.rfind(b"\n", 0, done) + 1
            self.unwritten, self._begun = self.unwritten[whole:], done - whole

    def _chain(self, offset: int) -> bytes:
        lines: list[str] = []
        last, seq, writer = self.hash, self._seq, f',"writer":"{self.id}","seq":'
        until, head = 0.0, ""
        known: dict[str, _Field] = {}
        for moment, whose, event in self._waiting:
            if moment >= until:
                millis = int(moment * 1000)
                until = (millis + 1) / 1000
                stamp = _second(millis // 1000)
                head = f'{{"v":{VERSION},"time":"{stamp}.{millis % 1000:03}Z",'
            parts = [last, head, whose]
            for name, value in cast("dict[str, object]", event).items():
                field = known.get(name)
                if field is None:
                    field = known[name] = _Field(name)
                parts.append(field.text(value))
            parts.append(f'{writer}{seq},"at":{offset}')
            text = "".join(parts)
            body, last = text[len(last) :], sha256(text.encode()).hexdigest()
            lines.append(f'{body},"hash":"{last}"}}\n')
            offset += len(lines[-1])
            seq += 1
        self.hash, self._seq = last, seq
        self._waiting.clear()
        return "".join(lines).encode()


def _ends_torn(fd: int, size: int) -> bool:
    again = os.dup(fd) if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_RDWR else f"/proc/self/fd/{fd}"
    with contextlib.suppress(OSError), open(again, "rb", buffering=0) as file:
        if os.pread(file.fileno(), 1, size - 1) != b"\n":
            # The size grows page by page during another's write. This waits for that to end.
            file.seek(0, os.SEEK_DATA)
            return os.fstat(fd).st_size == size
    return False


@lru_cache(1)
def _second(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))


class _Field:
    """One field's JSON, event after event. Most values are the very same as the one before."""

    def __init__(self, name: str) -> None:
        self._name = self._text = f",{_quote(name)}:"
        self._value: object = self

    def text(self, value: object) -> str:
        if value is not self._value:
            if isinstance(value, str):
                self._text = self._name + _quote(value)
            else:
                self._text = self._name + (str(value) if type(value) is int else _encode(value))
            self._value = value
        return self._text
