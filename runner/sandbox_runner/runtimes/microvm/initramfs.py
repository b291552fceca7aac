"""Write an initramfs: an uncompressed cpio archive in the "newc" format."""

import os
import stat
from collections.abc import Mapping
from typing import IO


def write_initramfs(output: IO[bytes], files: Mapping[str, bytes]) -> None:
    """`files` maps absolute paths to contents. Each file is executable, and gets its parents."""
    directories = set()
    for path in files:
        while (path := os.path.dirname(path)) != "/":
            directories.add(path)
    entries = [
        *((path, stat.S_IFDIR | 0o755, b"") for path in sorted(directories)),
        *((path, stat.S_IFREG | 0o755, data) for path, data in files.items()),
        ("TRAILER!!!", 0, b""),
    ]
    for inode, (path, mode, data) in enumerate(entries, 1):
        name = os.fsencode(path.lstrip("/")) + b"\0"
        fields = (inode, mode, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name), 0)
        for part in (b"070701" + b"%08x" * len(fields) % fields + name, data):
            output.write(part)
            output.write(bytes(-len(part) % 4))
    output.flush()
