"""Layers as a stream of bytes, and back. Whoever wrote a stream may be hostile.

An entry is a line of JSON. It names no path, only a name and a depth, so its parent is always a
directory that the reader has just made: nothing can land outside, or go through a link. A regular
file's line is followed by its data in pieces, which leaves its holes out.
"""

import errno
import hashlib
import json
import os
import stat
import struct
from collections.abc import Callable, Sequence
from typing import Any, BinaryIO, NamedTuple

from sandbox_runner import linux
from sandbox_runner.host import paths, rundir
from sandbox_runner.workspace import stack

_PIECE = struct.Struct("!QI")  # Its offset and its length. The last has the file's size, and 0.
_MOST = 1 << 20  # Bytes in a line or a piece.
_BLOCK = 4096
_IDS = range(65536)
_SECONDS = range(-1 << 63, 1 << 63)
_KINDS = {stat.S_IFDIR: "dir", stat.S_IFREG: "file", stat.S_IFLNK: "link", stat.S_IFIFO: "pipe"}
_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL


class Item(NamedTuple):
    depth: int
    name: str
    kind: str  # One of `_KINDS`, "whiteout", or "same" for one more name of a file.
    mode: int
    uid: int
    gid: int
    mtime: int  # In nanoseconds.
    target: str  # Of a link. For a file with several names, the number that they share.
    attributes: dict[str, str]  # Their values are in hex.


_TYPES = [int, str, str, int, int, int, int, str, dict]


class Writer:
    def __init__(self, out: BinaryIO, inside: Callable[[int], int]) -> None:
        """`inside` turns an id on disk into the one that a sandbox sees."""
        self._out, self._inside, self._hash = out, inside, hashlib.sha256()
        self._numbers: dict[tuple[int, int], str] = {}

    def line(self, value: object) -> None:
        if len(data := json.dumps(value, separators=(",", ":")).encode()) >= _MOST:
            raise OSError(errno.E2BIG, "a file has too many extended attributes")
        self._write(data + b"\n")

    def layers(self, layers: Sequence[str]) -> None:
        self._numbers.clear()
        for entry in stack.entries(layers):
            self.line(item := self._item(entry))
            if item.kind == "file":
                self._data(entry.source, entry.status.st_size)
        self.line(None)

    def finish(self) -> None:
        self.line(self._hash.hexdigest())
        self._out.flush()

    def _item(self, entry: stack.Entry) -> Item:
        found, target = entry.status, ""
        kind = "whiteout" if entry.is_whiteout else _KINDS[stat.S_IFMT(found.st_mode)]
        if kind == "link":
            target = os.readlink(entry.source)
        elif kind == "file" and found.st_nlink > 1:
            kind = "same" if (inode := (found.st_dev, found.st_ino)) in self._numbers else kind
            target = self._numbers.setdefault(inode, str(len(self._numbers)))
        names = os.listxattr(entry.source) if kind in ("dir", "file") else ()
        attributes = {name: os.getxattr(entry.source, name).hex() for name in names if _kept(name)}
        attributes |= {stack.OPAQUE: b"y".hex()} if entry.opaque else {}
        place = entry.path.count("/"), entry.path.rpartition("/")[2]
        owner = self._inside(found.st_uid), self._inside(found.st_gid)
        mode = stat.S_IMODE(found.st_mode)
        return Item(*place, kind, mode, *owner, found.st_mtime_ns, target, attributes)

    def _data(self, source: str, size: int) -> None:
        with linux.closing(paths.open_file(source)) as fd:
            at = 0
            while (at := _next_data(fd, at, size)) < size:
                data = os.pread(fd, min(os.lseek(fd, at, os.SEEK_HOLE) - at, _MOST), at)
                self._write(_PIECE.pack(at, len(data)) + data)
                at += len(data)
        self._write(_PIECE.pack(size, 0))

    def _write(self, data: bytes) -> None:
        self._hash.update(data)
        self._out.write(data)


class Reader:
    """What is wrong with the stream is a ValueError."""

    def __init__(self, source: BinaryIO, room: int) -> None:
        """It takes at most `room` bytes of disk."""
        self._source, self._room, self._hash = source, room, hashlib.sha256()

    def line(self) -> Any:
        if not (data := self._source.readline(_MOST)).endswith(b"\n"):
            raise ValueError("it is cut short" if len(data) < _MOST else "a line is too long")
        self._hash.update(data)
        try:
            return json.loads(data)
        except (RecursionError, ValueError):
            raise ValueError("a line is not JSON") from None

    def layer(self, top: str, spare: str, on_disk: Callable[[int], int] | None) -> None:
        """Make `top`. `spare` is a free name beside it. With no `on_disk`, all is the user's."""
        os.mkdir(spare, 0o700)  # A name for each linked file, in a folder that stays open to us.
        above: list[tuple[str, Item]] = []  # The directories that are still being filled.
        first = True
        while (fields := self.line()) is not None:
            item = _checked(fields)
            if not (item.depth == 0 if first else 0 < item.depth <= len(above)):
                raise ValueError("an entry is in no directory")
            while len(above) > item.depth:
                _settle(*above.pop(), on_disk)
            path, first = f"{above[-1][0]}/{item.name}" if above else top, False
            if len(os.fsencode(path)) > paths.LONGEST:
                raise ValueError("a path is too long")
            self._make(path, item, spare)
            if item.kind == "dir":
                above.append((path, item))
            elif item.kind not in ("same", "whiteout"):
                _settle(path, item, on_disk)
        if first:
            raise ValueError("a layer is missing")
        while above:
            _settle(*above.pop(), on_disk)
        rundir.remove_tree(spare)

    def finish(self) -> None:
        digest = self._hash.hexdigest()
        if self.line() != digest or self._source.read(1):
            raise ValueError("it does not match its checksum")

    def _make(self, path: str, item: Item, spare: str) -> None:
        """Each of these fails if the name is taken."""
        self._take(_BLOCK + sum(map(len, item.attributes.values())) // 2)
        if item.kind == "dir":
            os.mkdir(path, 0o700)
        elif item.kind == "link":
            os.symlink(item.target, path)
        elif item.kind == "pipe":
            os.mkfifo(path, 0o600)
        elif item.kind == "whiteout":
            os.mknod(path, stat.S_IFCHR, 0)
        elif item.kind == "same":
            os.link(f"{spare}/{item.target}", path)
        else:
            with open(os.open(path, _NEW_FILE, 0o600), "wb") as file:
                self._data(file)
            if item.target:
                os.link(path, f"{spare}/{item.target}")

    def _data(self, file: BinaryIO) -> None:
        while True:
            at, length = _PIECE.unpack(self._read(_PIECE.size))
            if not file.tell() <= at < 1 << 62 or length > _MOST:
                raise ValueError("a file's pieces are out of order, or too large")
            if not length:
                file.truncate(at)
                return
            self._take(((at + length - 1) // _BLOCK - at // _BLOCK + 1) * _BLOCK)
            file.seek(at)
            file.write(self._read(length))

    def _read(self, count: int) -> bytes:
        if len(data := self._source.read(count)) < count:
            raise ValueError("it is cut short")
        self._hash.update(data)
        return data

    def _take(self, count: int) -> None:
        self._room -= count
        if self._room < 0:
            raise OSError(errno.EFBIG, "it takes more disk than max_bytes")


def _checked(fields: Any) -> Item:
    if not isinstance(fields, list) or list(map(type, fields)) != _TYPES:
        raise ValueError("an entry has the wrong fields")
    item = Item(*fields)
    kinds = (*_KINDS.values(), "whiteout", "same") if item.depth else ("dir", "file")
    if item.depth and (item.name in ("", ".", "..") or "/" in item.name):
        raise ValueError("an entry's name is a path")
    if item.kind not in kinds:
        raise ValueError("an entry is of a kind that cannot be there")
    if item.kind == "same" or (item.kind == "file" and item.target):
        if not item.target.isdecimal():
            raise ValueError("a hard link has no number")
    if not (item.mode in range(0o10000) and item.uid in _IDS and item.gid in _IDS):
        raise ValueError("an entry's mode or owner is out of range")
    if item.mtime // 10**9 not in _SECONDS:
        raise ValueError("an entry's time is out of range")
    for name, value in item.attributes.items():
        known = _kept(name) or (name, value) == (stack.OPAQUE, b"y".hex())
        if not (known and isinstance(value, str) and item.kind in ("dir", "file")):
            raise ValueError("an entry has an attribute that no snapshot keeps")
    return item


def _settle(path: str, item: Item, on_disk: Callable[[int], int] | None) -> None:
    for name, value in item.attributes.items():
        os.setxattr(path, name, bytes.fromhex(value), follow_symlinks=False)
    if on_disk:
        os.lchown(path, on_disk(item.uid), on_disk(item.gid))
    if item.kind != "link":
        # Without owners no command can set these bits, and the file would be the host user's.
        os.chmod(path, item.mode if on_disk or item.kind == "dir" else item.mode & ~0o6000)
    os.utime(path, ns=(item.mtime, item.mtime), follow_symlinks=False)


def _kept(name: str) -> bool:
    """An overlay's own attributes could send a lookup elsewhere."""
    return name.startswith("user.") and not name.startswith("user.overlay.")


def _next_data(fd: int, at: int, size: int) -> int:
    try:
        return os.lseek(fd, at, os.SEEK_DATA)
    except OSError as error:
        if error.errno != errno.ENXIO:
            raise
        return size
