"""One large file as a binary patch of git's, written piece by piece. git would hold it whole."""

import base64
import hashlib
import os
import stat
import string
import zlib
from collections.abc import Iterator

from sandbox_runner.workspace.changes import Change, content

_LENGTHS = (string.ascii_uppercase + string.ascii_lowercase).encode()  # A line's, from 1 up.
_LINE = len(_LENGTHS)
_CHUNK = 1 << 16


def literal(step: Change, name: str) -> Iterator[bytes]:
    old = "" if step.action == "add" else step.path
    quoted = "".join(
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:03o}"
        for byte in os.fsencode(name)
    )
    head = [f'diff --git "a/{quoted}" "b/{quoted}"']
    index = f"index {_blob(old)}..{_blob(step.source)}"
    if not (old and step.source):
        head += [f"{'deleted' if old else 'new'} file mode {_mode(old or step.source)}", index]
    elif _mode(old) != _mode(step.source):
        head += [f"old mode {_mode(old)}", f"new mode {_mode(step.source)}", index]
    else:
        head += [f"{index} {_mode(old)}"]
    yield "\n".join([*head, "GIT binary patch\n"]).encode()
    yield from _hunk(step.source)
    yield from _hunk(old)  # For `git apply --reverse`.


def _hunk(path: str) -> Iterator[bytes]:
    yield b"literal %d\n" % (os.lstat(path).st_size if path else 0)
    packer, packed = zlib.compressobj(1), b""
    for chunk in _chunks(path):
        packed += packer.compress(chunk)
        whole = len(packed) - len(packed) % _LINE
        yield _lines(packed[:whole])
        packed = packed[whole:]
    yield _lines(packed + packer.flush()) + b"\n"


def _lines(data: bytes) -> bytes:
    pieces = (data[start : start + _LINE] for start in range(0, len(data), _LINE))
    return b"".join(b"%c%s\n" % (_LENGTHS[len(p) - 1], base64.b85encode(p, True)) for p in pieces)


def _blob(path: str) -> str:
    if not path:
        return "0" * 40
    digest = hashlib.sha1(b"blob %d\0" % os.lstat(path).st_size, usedforsecurity=False)
    for chunk in _chunks(path):
        digest.update(chunk)
    return digest.hexdigest()


def _chunks(path: str) -> Iterator[bytes]:
    if path:
        with content(path) as file:
            yield from iter(lambda: file.read(_CHUNK), b"")


def _mode(path: str) -> str:
    return "100755" if os.lstat(path).st_mode & stat.S_IXUSR else "100644"
