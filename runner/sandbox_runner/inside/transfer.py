"""Reading and writing files and folders for the host, as a process in the sandbox.

These run under every control, so a link planted by a command leads only where it could go itself,
and they need no program in the sandbox's root.

Only the Python API uses them, and init can import nothing once it serves. So the API's keepers
import this module, as does a guest's boot.

A folder travels as records, depth first. A name is one component, which `lay` opens from its
parent's descriptor, so no record can say where else to write. (tarfile is not among init's modules,
and its filters are missing from Debian 12's Python.)
"""

import errno
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress

Record = tuple[int, int, int, bytes]  # Kind, mode, time of change in nanoseconds, payload.
FOLDER, UP, FILE, DATA, LINK, LEFT_OUT = range(6)

_CHUNK = 1 << 16
_HEADER = 15  # Bytes: 1 of kind, 2 of mode, 8 of time and 4 of the payload's length.
_MAX_DEPTH = 128
_MAX_NAME = 255
_TOP = b"top"  # The receiver names it.


def read(path: str) -> None:
    _copy(_open(path, os.O_RDONLY), 1)


def write(path: str) -> None:
    try:
        fd = _open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        fd = _open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    _copy(0, fd)
    os.close(fd)


def pack(path: str) -> None:
    with open(1, "wb") as out:
        out.writelines(map(encode, walk(path)))


def unpack(path: str) -> None:
    with open(0, "rb") as source:
        lay(decode(source.read), os.path.realpath(path), 0)


JOBS = {"read": read, "write": write, "pack": pack, "unpack": unpack}


def walk(path: str) -> Iterator[Record]:
    """A file, or a folder with all in it. No link is followed, except in `path` itself."""
    return _walk(None, os.fsencode(os.path.realpath(path)), _TOP, 0)


def _walk(parent: int | None, path: bytes, name: bytes, depth: int) -> Iterator[Record]:
    found = os.stat(path, dir_fd=parent, follow_symlinks=False)
    if stat.S_ISLNK(found.st_mode):
        yield LINK, 0, 0, name + b"\0" + os.readlink(path, dir_fd=parent)
        return
    if not (stat.S_ISREG(found.st_mode) or stat.S_ISDIR(found.st_mode)):
        if not depth:
            raise _error(errno.EINVAL)
        yield LEFT_OUT, 0, 0, name
        return
    if depth > _MAX_DEPTH:
        raise _error(errno.ENAMETOOLONG)
    mode, time = found.st_mode & 0o1777, min(max(found.st_mtime_ns, 0), (1 << 63) - 1)
    fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=parent)
    try:
        if stat.S_ISREG(found.st_mode):
            yield FILE, mode, time, name
            while data := os.read(fd, _CHUNK):
                yield DATA, 0, 0, data
            return
        yield FOLDER, mode, time, name
        for child in sorted(map(os.fsencode, os.listdir(fd))):
            with suppress(FileNotFoundError):  # A background job has just removed it.
                yield from _walk(fd, child, child, depth + 1)
        yield UP, mode, time, b""
    finally:
        os.close(fd)


def encode(record: Record) -> bytes:
    kind, mode, time, payload = record
    return bytes([kind]) + mode.to_bytes(2) + time.to_bytes(8) + len(payload).to_bytes(4) + payload


def decode(take: Callable[[int], bytes]) -> Iterator[Record]:
    """Raise EBADMSG unless the records are those of one whole file or folder."""
    depth, last = 0, None
    while header := take(_HEADER):
        kind, size = header[0], int.from_bytes(header[11:])
        payload = take(min(size, _CHUNK))
        if kind == DATA:
            in_place = last in (FILE, DATA)
        elif kind == UP:
            in_place = depth > 0
        else:
            name = payload.partition(b"\0")[0] if kind == LINK else payload
            first = last is None and kind in (FOLDER, FILE)
            in_place = kind <= LEFT_OUT and _is_name(name) and (first or depth > 0)
        depth, last = depth + (kind == FOLDER) - (kind == UP), kind
        if not in_place or (len(header), len(payload)) != (_HEADER, size) or depth > _MAX_DEPTH + 1:
            raise _error(errno.EBADMSG)
        yield kind, int.from_bytes(header[1:3]) & 0o1777, int.from_bytes(header[3:11]), payload
    if depth or last is None:
        raise _error(errno.EBADMSG)


def _is_name(name: bytes) -> bool:
    plain = name not in (b"", b".", b"..") and b"/" not in name and b"\0" not in name
    return plain and len(name) <= _MAX_NAME


def lay(records: Iterable[Record], path: str, flags: int) -> None:
    """Make what was decoded at `path`, among what is there. Folders are opened with `flags`."""
    above, top = os.path.split(os.fsencode(path))
    os.makedirs(above, exist_ok=True)
    folders = [(os.open(above, os.O_PATH | os.O_DIRECTORY), False)]  # And whether we made each.
    try:
        with ExitStack() as file:
            for kind, mode, time, payload in records:
                if kind != DATA:
                    file.close()
                parent = folders[-1][0]
                name = payload if len(folders) > 1 else top or b"."
                if kind == FOLDER:
                    folders.append(_enter(parent, name, flags))
                elif kind == UP:
                    _leave(*folders.pop(), mode, time)
                elif kind == FILE:
                    _make_way(parent, name)
                    fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent)
                    file.callback(_leave, fd, True, mode, time)
                elif kind == DATA:
                    _write_all(fd, payload)
                elif kind == LINK:
                    name, _, destination = payload.partition(b"\0")
                    _make_way(parent, name)
                    os.symlink(destination, name, dir_fd=parent)
    finally:
        for fd, _ in folders:
            os.close(fd)


def _enter(parent: int, name: bytes, flags: int) -> tuple[int, bool]:
    made = False
    with suppress(FileExistsError):
        os.mkdir(name, 0o700, dir_fd=parent)
        made = True
    return os.open(name, os.O_RDONLY | os.O_DIRECTORY | flags, dir_fd=parent), made


def _leave(fd: int, made: bool, mode: int, time: int) -> None:
    try:
        if made:
            os.fchmod(fd, mode)
            os.utime(fd, ns=(time, time))
    finally:
        os.close(fd)


def _make_way(parent: int, name: bytes) -> None:
    """Writing into an old file would also write through its other names."""
    with suppress(FileNotFoundError):
        mode = os.stat(name, dir_fd=parent, follow_symlinks=False).st_mode
        if not (stat.S_ISREG(mode) or stat.S_ISLNK(mode)):
            raise _error(errno.EISDIR if stat.S_ISDIR(mode) else errno.EEXIST)
        os.unlink(name, dir_fd=parent)


def _open(path: str, flags: int) -> int:
    # A FIFO left at the path would otherwise hold the caller for ever.
    fd = os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY, 0o666)
    mode = os.fstat(fd).st_mode
    if not stat.S_ISREG(mode):
        raise _error(errno.EISDIR if stat.S_ISDIR(mode) else errno.EINVAL)
    return fd


def _copy(source: int, target: int) -> None:
    while data := os.read(source, _CHUNK):
        _write_all(target, data)


def _write_all(fd: int, data: bytes) -> None:
    while data:
        data = data[os.write(fd, data) :]


def _error(code: int) -> OSError:
    return OSError(code, os.strerror(code))
