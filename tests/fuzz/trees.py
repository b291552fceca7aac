"""The targets that make files from what a sandbox wrote: snapshots, and folders copied out."""

import hashlib
import json
import os
import struct
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from fuzz.targets import target
from sandbox_runner.api.folders import copy_out
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import rundir, store
from sandbox_runner.inside.transfer import DATA, FILE, FOLDER, LEFT_OUT, LINK, UP, encode
from sandbox_runner.workspace import saved
from sandbox_runner.workspace.contents import Contents

_FILE = Path(f"/proc/self/fd/{os.memfd_create('snapshot')}")


@contextmanager
def _only_place():
    """A free name in a folder of its own. Nothing beside it may change."""
    top = os.path.realpath(tempfile.mkdtemp(prefix="fuzz-"))
    try:
        (beside := Path(top, "beside")).touch()
        before = beside.stat()
        yield f"{top}/in"
        assert set(os.listdir(top)) <= {"in", "beside"}
        after = beside.stat()
        assert (after, after.st_ctime_ns) == (before, before.st_ctime_ns)
    finally:
        rundir.remove_tree(top)


def _paths(top):
    return [Path(at, name) for at, folders, files in os.walk(top) for name in folders + files]


class _Contents(Contents):
    """A header that asks for owners starts no namespace."""

    def with_rights(self, job, fds=()):
        return job()

    def first_id(self):
        return 0


def _line(value):
    return json.dumps(value, separators=(",", ":")).encode() + b"\n"


def _entry(depth, name, kind, target="", attributes=None):
    return _line([depth, name, kind, 0o4755, 0, 0, 1, target, attributes or {}])


def _snapshot(*entries, workspace=(), scratch=()):
    header = {"image": "", "image_id": "", "owners": False, "home": "/h"}
    header |= {"workspace": workspace, "scratch": scratch}
    return _line(header) + _entry(0, "", "dir") + b"".join(entries) + _line(None)


_DATA = struct.pack("!QI", 1, 2) + b"ab" + struct.pack("!QI", 9, 0)


@target(
    _snapshot(_entry(1, "a", "file", "0") + _DATA, _entry(1, "b", "same", "0"), workspace=["/w"]),
    _snapshot(
        _entry(1, "a", "link", "../../../beside"), _entry(1, "aa", "file") + _DATA, scratch=["~"]
    ),
    _snapshot(_entry(1, ".a", "dir", "", {"user.a": "00"}), _entry(2, "p", "pipe"), scratch=["~"]),
)
def snapshots(data):
    """The bytes are what stands between the first line and the checksum."""
    checksum = _line(hashlib.sha256(data).hexdigest())
    _FILE.write_bytes(b"sandbox-gateway snapshot 1\n" + data + checksum)
    with _only_place() as place:
        with patch.object(store, "new_layers", lambda: SimpleNamespace(path=place)):
            contents = _Contents(0, False)
        with (
            patch.object(saved.paths, "open_file", lambda _: os.open(_FILE, os.O_RDONLY)),
            suppress(SandboxError),
        ):
            saved.load(contents, "snapshot", 64 << 10)
        modes = [path.lstat().st_mode for path in _paths(place) if os.path.isfile(path)]
        assert contents.owners or not any(mode & 0o6000 for mode in modes)


def _stream(*records):
    return b"".join(encode((kind, 0o4755, 1, payload)) for kind, payload in records)


_TOP, _UP = (FOLDER, b"top"), (UP, b"")


@target(
    _stream((FILE, b"top"), (DATA, b"ab")),
    _stream(_TOP, (LINK, b"a\0../beside"), (FILE, b"a"), (DATA, b"x"), (LEFT_OUT, b"p"), _UP),
    _stream(_TOP, (FOLDER, b".d"), (LINK, b"u\0.."), _UP, (LINK, b"v\0.d/u/.."), _UP),
)
def copied_folders(data):
    """No link leads out, and no file is set-id."""
    with _only_place() as place:
        with suppress(OSError):
            copy_out("source", place, None, 32 << 10, lambda sink: sink.add(data))
        found = [path for path in [Path(place), *_paths(place)] if os.path.lexists(path)]
        assert all(Path(os.path.realpath(path)).is_relative_to(place) for path in found)
        assert not any(path.lstat().st_mode & 0o6000 for path in found)
