"""A snapshot as a file: a line that names the format, a header, its layers, and a checksum."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, BinaryIO

from sandbox_policy.errors import printable
from sandbox_policy.paths import outermost
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import paths, ranges
from sandbox_runner.workspace.archive import Reader, Writer
from sandbox_runner.workspace.contents import Contents

VERSION = 1
_NAME = b"sandbox-gateway snapshot "
_HEADER = {"image": str, "image_id": str, "owners": bool, "home": str}
_HEADER |= {"workspace": list, "scratch": list}
_PRIVATE = ("~", "/tmp", "/var/tmp", "/dev/shm")
_MOST_GRANTS = 1000


def save(contents: Contents, path: str) -> None:
    """The file appears whole or not at all, and only its owner can read it."""
    spare = f"{path}.{os.urandom(4).hex()}.partial"
    try:
        with open(os.open(spare, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as out:
            write(contents, out)
            os.fsync(out.fileno())
        os.rename(spare, path)
    except OSError as error:
        raise SandboxError(
            f"cannot save the snapshot as {path}: {printable(str(error))}",
            "name a file in a folder that you can write, on a disk with room",
        ) from None
    finally:
        with suppress(OSError):
            os.unlink(spare)


def write(contents: Contents, out: BinaryIO) -> None:
    inside = seen_inside(contents)
    header = {name: getattr(contents, name) for name in _HEADER}
    header |= {part: list(header[part]) for part in ("workspace", "scratch")}
    stacks = [contents.above] if contents.image_id else []
    stacks += [*contents.workspace.values(), *contents.scratch.values()]

    def job() -> None:
        out.write(b"%s%d\n" % (_NAME, VERSION))
        writer = Writer(out, inside)
        writer.line(header)
        for layers in stacks:
            writer.layers(layers)
        writer.finish()

    contents.with_rights(job, [out.fileno()])


def seen_inside(contents: Contents) -> Callable[[int], int]:
    """From an id on disk to the sandbox's. What root makes in a copy is stored as the user's."""
    first, count = contents.first_id(), ranges.COUNT if contents.owners else 0
    return lambda stored: stored - first if 0 <= stored - first < count else 0


def load(contents: Contents, path: str, room: int) -> None:
    """Fill the empty `contents`."""
    fix = "save the snapshot again, and copy the whole file"
    try:
        with open(paths.open_file(os.path.realpath(path)), "rb") as source:
            read(contents, source, room)
    except (ValueError, FileExistsError) as error:
        why = "a name is used twice" if isinstance(error, OSError) else error
        raise SandboxError(f"{path} is not a sound snapshot: {printable(str(why))}", fix) from None
    except OSError as error:
        raise SandboxError(
            f"cannot load the snapshot {path}: {error.strerror}",
            "check the file, max_bytes, and the room in the state directory",
        ) from None


def read(contents: Contents, source: BinaryIO, room: int) -> None:
    if not (found := re.fullmatch(_NAME + rb"(\d+)\n", source.readline(64))):
        raise ValueError("it does not start as one that Snapshot.save wrote")
    if int(found[1]) != VERSION:
        raise SandboxError(
            f"the snapshot has version {int(found[1])}, and this build reads {VERSION}",
            "load it with the release of sandbox-gateway that saved it",
        )
    reader = Reader(source, room)
    header = _checked(reader.line())
    contents.image, contents.image_id = printable(header["image"]), header["image_id"]
    contents.owners, contents.home = header["owners"], header["home"]
    contents.above = (contents.place("image"),) if contents.image_id else ()
    contents.workspace = {at: (contents.place("workspace", at),) for at in header["workspace"]}
    for name in header["scratch"]:
        contents.scratch[name] = (
            contents.place("scratch", contents.home if name == "~" else name),
        )
    first = contents.first_id()
    on_disk = (lambda seen: first + seen) if contents.owners else None

    def job() -> str:
        try:
            for stack in (contents.above, *contents.workspace.values(), *contents.scratch.values()):
                for top in stack:
                    reader.layer(top, f"{contents.leases[0].path}/links", on_disk)
            reader.finish()
        except ValueError as error:
            return str(error)
        return ""

    if fault := contents.with_rights(job, [source.fileno()]):
        raise ValueError(fault)


def _checked(header: Any) -> Any:
    """No layer may lie in another, where a link could lead it astray."""
    if not isinstance(header, dict) or {k: type(v) for k, v in header.items()} != _HEADER:
        raise ValueError("its header has the wrong fields")
    if not re.fullmatch(r"(sha256:[0-9a-f]{64})?", header["image_id"]):
        raise ValueError("its header names no image by a digest")
    if len(header["workspace"]) > _MOST_GRANTS or any(n not in _PRIVATE for n in header["scratch"]):
        raise ValueError("its header lists places that no sandbox has")
    private = [header["home"] if name == "~" else name for name in header["scratch"]]
    for tops in (header["workspace"], private):
        if not all(map(_is_plain, tops)) or len(outermost(set(tops))) != len(tops):
            raise ValueError("its header has a path that is not plain, or that lies in another")
    return header


def _is_plain(path: object) -> bool:
    if not (isinstance(path, str) and path.startswith("/") and len(path) < paths.LONGEST):
        return False
    return {"", ".", ".."}.isdisjoint(names := path.split("/")[1:]) and len(names) < 256
